"""Classify images with PyTorch's ResNet weights in Flax, before and after folding.

The weights come from Hugging Face. If PyTorch is installed, the logits are checked against it.
"""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
import safetensors.numpy
import skimage
from PIL import Image, ImageOps

import jaxbn

from . import InputError, _report, _resnet
from .benchmark import _timing

MODELS = ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k")
CLASS_NAMES_REPOSITORY = "microsoft/resnet-50"  # Its configuration lists ImageNet's classes.
# timm's preprocessing for both models.
CROP_SIZE, RESIZE_SIZE, MEAN, STD = 224, 235, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TOLERANCE = 1e-3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="*", type=Path, help="default: two from scikit-image")
    parser.add_argument("--model", choices=MODELS, default=MODELS[0], help="default: ResNet-18")


def read_image(path: Path) -> Image.Image:
    """Returns the image as RGB, with its EXIF orientation applied, on a white background."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):  # Pillow would clip 16-bit values to 255.
        image = Image.fromarray(skimage.img_as_ubyte(np.asarray(image)))
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def resize_and_crop(image: Image.Image) -> np.ndarray:
    """Returns the central `CROP_SIZE` square of the resized image, with values in [0, 1]."""
    image = ImageOps.cover(image, (RESIZE_SIZE, RESIZE_SIZE), Image.Resampling.BICUBIC)
    left, top = ((side - CROP_SIZE) // 2 for side in image.size)
    return np.asarray(image.crop((left, top, left + CROP_SIZE, top + CROP_SIZE))) / 255


def download_file(repository: str, file_name: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file_name))
    except OSError as error:
        raise InputError(
            f"cannot download {file_name} of {repository} from Hugging Face "
            f"({type(error).__name__}). Check the network, or set HF_HOME to a cache that holds it."
        ) from None


def run_command(args: argparse.Namespace) -> _report.ExperimentOutput:
    images = [(path.name, read_image(path)) for path in args.images] or [
        (name, Image.fromarray(getattr(skimage.data, name)())) for name in ("chelsea", "coffee")
    ]
    pixels = np.stack([resize_and_crop(image) for _, image in images])
    x = ((pixels - MEAN) / STD).astype(np.float32)
    weights = safetensors.numpy.load_file(download_file(args.model, "model.safetensors"))
    labels = json.loads(download_file(CLASS_NAMES_REPOSITORY, "config.json").read_bytes())[
        "id2label"
    ]

    model = _resnet.from_torch(weights)
    logits, timers = {}, {}
    for name, network in {"With batch norm": model, "Folded": jaxbn.fuse(model)}.items():
        forward = jax.jit(lambda x, network=network: network(x))
        with jax.default_matmul_precision("highest"):
            logits[name] = np.concatenate([forward(example[None]) for example in x])
            timers[name] = _timing.make_timer(forward.lower(x[:1]).compile(), jax.device_put(x[:1]))
    latency = _timing.compare_timers(timers, seconds=2)

    differences = {}
    if importlib.util.find_spec("torch"):
        from . import _torch_resnet

        expected = _torch_resnet.compute_logits(weights, x)
        differences = {name: float(abs(actual - expected).max()) for name, actual in logits.items()}

    predictions: list[dict[str, Any]] = []
    for (name, _), row in zip(images, logits["Folded"], strict=True):
        class_index, probability = int(row.argmax()), float(jax.nn.softmax(row).max())
        label = labels[str(class_index)].split(",")[0]
        predictions.append(
            {"image": name, "class": class_index, "label": label, "probability": probability}
        )
        print(f"{name}: class {class_index}, {label} ({probability:.0%})")
    rows = [
        [name, f"{latency[name]:.1f}", f"{differences[name]:.1e}" if differences else "no PyTorch"]
        for name in logits
    ]
    _report.print_table([args.model, "Latency, ms", "Logits against PyTorch"], rows)
    if not all(difference <= TOLERANCE for difference in differences.values()):
        raise SystemExit(f"error: the logits differ from PyTorch's by more than {TOLERANCE}")

    titles = (
        "{image}: {label} ({probability:.0%})".format(**prediction) for prediction in predictions
    )
    figure, subplots = _report.create_subplots(args.model, *titles, width=3.2)
    for axes, image in zip(subplots, pixels, strict=True):
        axes.imshow(image)
        axes.set_axis_off()
    results = {
        "model": args.model,
        "predictions": predictions,
        "latency_ms": latency,
        "difference_from_pytorch": differences,
    }
    return _report.ExperimentOutput("pretrained", results, figure)
