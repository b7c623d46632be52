"""The defaults and shape validation of `fold` and `fold_into`."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from tests.support.reference import assert_trees_close

PARAMS, STATE = jaxbn.init(3)


def test_default_epsilon_matches_batch_norm():
    state, identity = STATE._replace(var=jnp.zeros(3)), jnp.eye(3)
    expected, _ = jaxbn.batch_norm(PARAMS, state, identity, training=False)
    assert_trees_close(jaxbn.fold(PARAMS, state)[0], np.diag(expected))
    assert_trees_close(jaxbn.fold_into(identity, None, PARAMS, state)[0], expected)


def test_fold_rejects_params_and_state_of_different_shapes():
    with pytest.raises(ValueError, match="params and state must have one shape"):
        jaxbn.fold(PARAMS, jaxbn.init(1)[1])


def test_fold_into_rejects_bias_that_would_broadcast():
    with pytest.raises(ValueError, match=r"bias has shape \(1,\), but must have \(3,\)"):
        jaxbn.fold_into(jnp.eye(3), jnp.ones(1), PARAMS, STATE)
