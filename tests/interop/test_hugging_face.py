"""Hugging Face's Flax models are not modules. They store a linen module in `model.module`."""

from types import SimpleNamespace

import flax.linen as nn
import pytest

import jaxbn


def test_convert_error_suggests_model_module():
    with pytest.raises(TypeError, match=r"pass model\.module"):
        jaxbn.linen.convert(SimpleNamespace(module=nn.BatchNorm(True)))


def test_convert_error_omits_hint_if_module_is_not_linen():
    with pytest.raises(TypeError, match=r"got SimpleNamespace") as error:
        jaxbn.linen.convert(SimpleNamespace(module="resnet"))
    assert "model.module" not in str(error.value)
