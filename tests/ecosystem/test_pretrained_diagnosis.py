"""`diagnose` on timm's pretrained ResNet-18, which is downloaded from Hugging Face."""

import numpy as np
import safetensors.numpy
import skimage

import jaxbn
from experiments import _resnet, pretrained


def test_a_pretrained_resnet_with_dead_channels_is_healthy_after_reestimate():
    path = pretrained.download_file("timm/resnet18.a1_in1k", "model.safetensors")
    model = _resnet.from_torch(safetensors.numpy.load_file(path))
    rng, photos = np.random.default_rng(0), [skimage.data.chelsea(), skimage.data.coffee()]
    crops = [
        photos[index][top : top + 64, left : left + 64]
        for index, top, left in rng.integers((2, 200, 300), size=(64, 3))
    ]
    x = np.float32((np.stack(crops) / 255 - pretrained.MEAN) / pretrained.STD)
    batches = np.split(x, 2)
    jaxbn.nnx.reestimate(model, batches)
    report = jaxbn.nnx.diagnose(model, batches)
    assert report.healthy
    assert report.first.flags == ("dead channels",)
    assert 0 < report.first.dead_channels <= 8
