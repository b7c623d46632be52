"""Invalid arguments raise an error that names the parameter and the value received."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn

PARAMS, STATE = jaxbn.init(3)
VALID_ARGUMENTS = {
    "params": PARAMS,
    "state": STATE,
    "x": np.ones((4, 3), np.float32),
    "training": True,
}
BFLOAT16_STATE = jax.tree.map(jnp.bfloat16, STATE)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"params": STATE, "state": PARAMS}, TypeError, "params must be.*got State.*order"),
        ({"state": {"mean": 0}}, TypeError, "state must be a jaxbn.State, got dict"),
        ({"state": BFLOAT16_STATE}, TypeError, "at least float32 to train, got bfloat16"),
        ({"state": STATE._replace(var=jnp.ones(4))}, ValueError, r"state.var has shape \(4,\)"),
        ({"state": STATE._replace(var=None)}, TypeError, "state.var must be numeric"),
        ({"x": np.ones((4, 3), np.uint8)}, TypeError, "x must hold floating.*uint8.*astype"),
        ({"x": "text"}, TypeError, "x must be numeric, got str"),
        ({"x": np.ones((4, 3, 5))}, ValueError, r"\(3,\).*needs \(5,\). Did you mean axis=1"),
        ({"x": np.ones((1, 3))}, ValueError, "one value per channel.*training=False"),
        ({"x": np.ones(3)}, ValueError, "one value per channel"),
        ({"x": np.ones((4, 3)) * 1j, "dtype": jnp.float32}, TypeError, "must be complex"),
        ({"axis": 2}, ValueError, "axis=2 is out of range.*2 dimensions"),
        ({"axis": 1.0}, TypeError, "axis must be an int"),
        ({"training": "no"}, TypeError, "training must be True or False, got 'no'"),
        ({"training": None}, TypeError, "training must be True or False"),
        ({"momentum": 1.5}, ValueError, "momentum must be between 0 and 1, got 1.5"),
        ({"momentum": jnp.array(np.nan)}, ValueError, "momentum must be between"),
        ({"momentum": np.ones(3)}, TypeError, "momentum must be one real number"),
        ({"momentum": None}, TypeError, "momentum must be numeric"),
        ({"epsilon": -2}, ValueError, "epsilon must be at least 0, got -2"),
        ({"epsilon": np.inf}, ValueError, "epsilon must be finite"),
        ({"dtype": jnp.int32}, TypeError, "dtype must be a floating"),
        ({"mask": np.ones(5, bool)}, ValueError, r"mask has shape \(5,\).*\(4, 3\).*\(4,\)"),
        ({"adapt": 1.5}, ValueError, "adapt must be between 0 and 1"),
        ({"x": np.ones((1, 3)), "training": False, "adapt": 1}, ValueError, "adapt below 1"),
        (
            {"x": np.ones((3, 3, 3)), "mask": np.ones((3, 3), bool)},
            ValueError,
            r"ambiguous.*\(1, 3, 3\).*\(3, 3, 1\)",
        ),
        ({"axis_name": "data"}, ValueError, "axis_name='data' is not an axis"),
        ({"axis_index_groups": [[0]]}, ValueError, "needs an axis_name"),
        ({"ghost_size": 3}, ValueError, "ghost_size=3 does not divide the batch of 4"),
        ({"ghost_size": 1}, ValueError, "ghost_size=1 leaves one value"),
        ({"ghost_size": 0}, ValueError, "ghost_size must be at least 1"),
        ({"ghost_size": 2.0}, TypeError, "ghost_size must be a Python int"),
        (
            {"x": np.ones((3, 4)), "axis": 0, "ghost_size": 3},
            ValueError,
            "ghost_size=3 splits axis 0",
        ),
        ({"x": np.ones((4, 3)) * 1j, "renorm": jaxbn.Renorm()}, TypeError, "renorm clips real"),
        ({"renorm": True}, TypeError, "renorm must be a jaxbn.Renorm"),
        ({"renorm": jaxbn.Renorm(0.5, 1)}, ValueError, "r_max must be at least 1"),
        ({"renorm": jaxbn.Renorm(2, -1)}, ValueError, "d_max must be at least 0"),
        ({"activation": "gelu"}, ValueError, "activation must be.*got 'gelu'"),
        ({"residual": np.ones((4, 2))}, ValueError, r"residual has shape \(4, 2\)"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be.*got 'cudnn'"),
    ],
)
def test_batch_norm_rejects_invalid_argument(overrides, error, message):
    with pytest.raises(error, match=message):
        jaxbn.batch_norm(**VALID_ARGUMENTS | overrides)


def test_batch_norm_rejects_traced_training_flag():
    with pytest.raises(TypeError, match="static_argnames='training'"):
        jax.jit(jaxbn.batch_norm)(**VALID_ARGUMENTS)


@pytest.mark.parametrize(
    ("num_features", "error"), [(0, ValueError), (2.5, TypeError), ("3", TypeError)]
)
def test_init_rejects_invalid_num_features(num_features, error):
    with pytest.raises(error, match="num_features"):
        jaxbn.init(num_features)
