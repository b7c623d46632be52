"""`from_torch` on state dicts of NumPy arrays, which need no PyTorch."""

import numpy as np
import pytest

import jaxbn
from tests.support.reference import assert_trees_close, assert_trees_equal

STATE_DICT = {
    f"bn.{name}": np.ones(2) for name in ("weight", "bias", "running_mean", "running_var")
}


def test_loads_arrays_and_reports_missing_keys():
    names = "weight", "bias", "running_mean", "running_var"
    state_dict = {f"layer1.0.bn1.{name}": np.full(2, i, np.float16) for i, name in enumerate(names)}
    assert_trees_equal(
        jaxbn.from_torch(state_dict, "layer1.0.bn1"), [np.full(2, i, np.float32) for i in range(4)]
    )
    with pytest.raises(
        ValueError, match=r"no 'layer1.bn1.running_mean'.*'layer1.0.bn1.running_mean'"
    ):
        jaxbn.from_torch(state_dict, "layer1.bn1")
    del state_dict["layer1.0.bn1.bias"]
    with pytest.raises(ValueError, match="use_bias=False"):
        jaxbn.from_torch(state_dict, "layer1.0.bn1")
    assert jaxbn.from_torch(state_dict, "layer1.0.bn1.", use_bias=False)[0].bias is None


@pytest.mark.parametrize(
    ("name", "value"), [("running_var", -1), ("running_var", np.nan), ("running_mean", np.inf)]
)
def test_invalid_statistics_require_allow_damaged(name, value):
    invalid_state_dict = STATE_DICT | {f"bn.{name}": np.array([1, value])}
    with pytest.raises(ValueError, match=rf"'bn.{name}' is .* 1 of 2.*allow_damaged=True"):
        jaxbn.from_torch(invalid_state_dict, "bn")
    state = jaxbn.from_torch(invalid_state_dict, "bn", allow_damaged=True)[1]
    assert_trees_equal(getattr(state, name.removeprefix("running_")), np.float32([1, value]))


def test_loads_layer_without_running_statistics():
    state_dict = {"bn.weight": np.full(2, 3.0), "bn.bias": np.ones(2), "fc.weight": np.ones((2, 2))}
    y, _ = jaxbn.batch_norm(
        *jaxbn.from_torch(state_dict, "bn", track_running_stats=False),
        np.eye(2),
        training=False,
        adapt=1,
    )
    assert_trees_close(y, [[4, -2], [-2, 4]] * np.ones(1), 1e-4)
    for prefix, extra_entries in (("fc", {}), ("bn", {"bn.num_batches_tracked": np.ones(())})):
        with pytest.raises(ValueError, match="running_mean"):
            jaxbn.from_torch(state_dict | extra_entries, prefix)
        with pytest.raises(ValueError, match="track_running_stats=False requires"):
            jaxbn.from_torch(state_dict | extra_entries, prefix, track_running_stats=False)


@pytest.mark.parametrize("names", [("weight", "bias"), ("weight",)], ids=["LayerNorm", "PReLU"])
def test_missing_running_statistics_raise_by_default(names):
    state_dict = STATE_DICT | {f"other.{name}": np.ones(2) for name in names}
    with pytest.raises(ValueError, match=r"no 'other.running_mean'.*track_running_stats=False"):
        jaxbn.from_torch(state_dict, "other", use_bias="bias" in names)


def test_track_running_stats_false_does_not_discard_statistics():
    with pytest.raises(ValueError, match=r"prefix='bn'.*'running_mean'.*omit track_running_stats"):
        jaxbn.from_torch(STATE_DICT, "bn", track_running_stats=False)


def test_rejects_non_finite_params_and_unknown_keys():
    with pytest.raises(ValueError, match=r"'bn.weight' is nan.*diverged"):
        jaxbn.from_torch(STATE_DICT | {"bn.weight": np.full(2, np.nan)}, "bn", allow_damaged=True)
    pruned = {key.replace("weight", "weight_orig"): value for key, value in STATE_DICT.items()}
    with pytest.raises(ValueError, match=r"'bn.weight_mask', 'bn.weight_orig'.*prune.remove"):
        jaxbn.from_torch(pruned | {"bn.weight_mask": np.ones(2)}, "bn")
