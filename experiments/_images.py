"""Image data sets: MNIST, Fashion-MNIST, a directory of IDX files, or scikit-learn's digits."""

import argparse
import gzip
import hashlib
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pooch

from . import InputError
from ._training import Examples

FILE_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
URLS = {
    "mnist": "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "fashion-mnist": "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
}
# Checksums of the decompressed bytes, because mirrors use different compression settings.
MD5 = {
    "mnist": (
        "6bbc9ace898e44ae57da46a324031adb",
        "a25bea736e30d166cdddb491f175f624",
        "2646ac647ad5339dbf082846283269ea",
        "27ae3e4e09519cfbb04c329615203637",
    ),
    "fashion-mnist": (
        "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        "9018921c3c673c538a1fc5bad174d6f9",
        "8181f5470baa50b63fa0f6fddb340f0a",
        "15d484375f8d13e6eb1aabb0c3f46965",
    ),
}


class ImageDataset(NamedTuple):
    """`x` has shape `(examples, height, width, 1)` and values in [0, 1]. `y` is the class index."""

    name: str
    train: Examples
    test: Examples

    @property
    def class_count(self) -> int:
        return int(max(self.train.y.max(), self.test.y.max())) + 1


def add_arguments(parser: argparse.ArgumentParser, default_dataset: str) -> None:
    parser.set_defaults(default_dataset=default_dataset)
    parser.add_argument(
        "--dataset",
        choices=["digits", *URLS],
        help=f"default: {default_dataset}. digits is in scikit-learn; the others are downloaded",
    )
    parser.add_argument(
        "--data-dir", type=Path, help="directory that contains the four IDX files, at any depth"
    )


def load_dataset(args: argparse.Namespace) -> ImageDataset:
    """Loads the data set that `--dataset` and `--data-dir` select."""
    name = args.dataset or args.default_dataset
    if args.data_dir:
        contents = [_find_idx_file(args.data_dir, file_name) for file_name in FILE_NAMES]
        checksums = tuple(hashlib.md5(content).hexdigest() for content in contents)
        name = next((candidate for candidate in MD5 if MD5[candidate] == checksums), "idx")
        if args.dataset not in (None, name):
            raise InputError(
                f"the files in {args.data_dir} are not the {args.dataset} data set. "
                "Omit --dataset to use them anyway."
            )
    elif name == "digits":
        return _load_digits()
    else:
        contents = [
            _download_idx_file(name, file_name, md5)
            for file_name, md5 in zip(FILE_NAMES, MD5[name], strict=True)
        ]
    train_x, train_y, test_x, test_y = map(_parse_idx, contents)
    shapes = [array.shape for array in (train_x, train_y, test_x, test_y)]
    image_shape = train_x.shape[1:]
    if len(image_shape) != 2 or shapes != [
        (len(train_y), *image_shape),
        (len(train_y),),
        (len(test_y), *image_shape),
        (len(test_y),),
    ]:
        raise InputError(f"the images and labels in {args.data_dir} do not match: shapes {shapes}")
    return ImageDataset(
        name, _make_examples(train_x, train_y, 255), _make_examples(test_x, test_y, 255)
    )


def _make_examples(images: np.ndarray, labels: np.ndarray, max_intensity: int) -> Examples:
    return Examples(images[..., None].astype(np.float32) / max_intensity, labels.astype(np.int32))


def _load_digits() -> ImageDataset:
    from sklearn.datasets import load_digits  # Slow to import.

    digits: Any = load_digits()
    is_test_example = np.arange(len(digits.target)) % 4 == 0
    splits = (
        _make_examples(digits.images[mask], digits.target[mask], 16)
        for mask in (~is_test_example, is_test_example)
    )
    return ImageDataset("digits", *splits)


def _find_idx_file(directory: Path, file_name: str) -> bytes:
    """Returns the contents of the shallowest match, since archives unpack into subdirectories."""
    paths = [
        path
        for path in directory.expanduser().rglob("*ubyte*")
        if path.is_file() and path.name.removesuffix(".gz").replace(".", "-") == file_name
    ]
    if not paths:
        raise InputError(
            f"there is no {file_name} or {file_name}.gz in {directory}. "
            "Check --data-dir, or omit it."
        )
    paths = [path for path in paths if len(path.parts) == min(len(p.parts) for p in paths)]
    contents = set(map(_read_idx_file, paths))
    if len(contents) > 1:
        raise InputError(
            f"{' and '.join(map(str, paths))} differ. Point --data-dir at one data set."
        )
    return contents.pop()


def _download_idx_file(name: str, file_name: str, md5: str) -> bytes:
    """Returns the contents of the cached or downloaded file, after verifying its checksum."""
    url, cache_directory = f"{URLS[name]}{file_name}.gz", pooch.os_cache("jaxbn") / name
    hint = "Try again, or use --data-dir or --dataset digits."
    try:
        path = Path(pooch.retrieve(url, None, f"{file_name}.gz", cache_directory, progressbar=True))
    except OSError as error:
        raise InputError(f"cannot download {url} ({type(error).__name__}). {hint}") from None
    try:
        content = _read_idx_file(path)
    except InputError:
        content = b""
    if hashlib.md5(content).hexdigest() != md5:
        path.unlink()
        raise InputError(f"the copy of {url} failed its checksum, and was removed. {hint}")
    return content


def _read_idx_file(path: Path) -> bytes:
    """Returns the decompressed contents of an IDX file, after validating them."""
    content = path.read_bytes()
    try:
        # Browsers may decompress a download and keep its `.gz` suffix.
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        _parse_idx(content)
    except (EOFError, OSError, ValueError, zlib.error) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Download it again.") from None
    return content


def _parse_idx(content: bytes) -> np.ndarray:
    if len(content) < 4 or content[:3] != b"\0\0\x08" or content[3] == 0:
        raise ValueError("no IDX header")
    shape = np.frombuffer(content, ">u4", content[3], offset=4).tolist()
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
    if len(values) != math.prod(shape) or not len(values):
        raise ValueError(f"{len(values)} values for shape {shape}")
    return values.reshape(shape)
