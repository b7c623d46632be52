"""`from_torch` on real PyTorch layers."""

import numpy as np
import pytest
import torch

import jaxbn
from tests.support.reference import assert_trees_close, assert_trees_equal, sample_normal


@pytest.mark.parametrize(("affine", "momentum"), [(True, 0.1), (False, None)])
def test_training_matches_pytorch_over_200_steps(affine, momentum):
    torch_layer = torch.nn.BatchNorm2d(3, momentum=momentum, affine=affine)
    for parameter in torch_layer.parameters():
        parameter.data = torch.tensor([-1.5, 0.0, 2.0])
    params, state = initial_variables = jaxbn.from_torch(torch_layer.state_dict(keep_vars=True))
    for step in range(200):
        x = sample_normal((4, 3, 2, 2), step, step / 10, 2)
        jaxbn_momentum = 1 - momentum if momentum else jaxbn.cumulative_momentum(step)
        y, state = jaxbn.batch_norm(
            params, state, x, training=True, axis=1, momentum=jaxbn_momentum, unbiased=True
        )
        assert_trees_close(y, torch_layer(torch.tensor(np.array(x))).detach().numpy())
    assert_trees_close(state, jaxbn.from_torch(torch_layer.state_dict())[1])
    assert_trees_equal(initial_variables[1], jaxbn.init(3)[1])  # It does not alias the tensors.
    assert_trees_close(jaxbn.from_torch(torch_layer.bfloat16().state_dict())[1], state, 1e-2)


@pytest.mark.parametrize(
    "layer", [torch.nn.LayerNorm(4), torch.nn.GroupNorm(2, 4), torch.nn.PReLU(4)], ids=str
)
def test_rejects_other_layer_types(layer):
    with pytest.raises(ValueError, match="check prefix"):
        jaxbn.from_torch(layer.state_dict(), use_bias=False)


def test_layer_without_running_statistics_matches_pytorch_inference():
    torch_layer = torch.nn.BatchNorm1d(3, track_running_stats=False).eval()
    for parameter in torch_layer.parameters():
        parameter.data = torch.tensor([-1.5, 0.5, 2.0])
    params, state = jaxbn.from_torch(torch_layer.state_dict(), track_running_stats=False)
    x = sample_normal((8, 3), 0, 3, 2)
    y, _ = jaxbn.batch_norm(params, state, x, training=False, adapt=1)
    assert_trees_close(y, torch_layer(torch.tensor(np.array(x))).detach().numpy())
