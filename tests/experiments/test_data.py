"""Loading the experiments' inputs, in the formats and encodings that users have."""

import argparse
import functools
import gzip
import hashlib
import http.server
import socket
import threading

import numpy as np
import pooch
import pytest
from PIL import Image

from experiments import InputError, _images, _text, pretrained

RNG = np.random.default_rng(0)
ARRAYS = [
    RNG.integers(0, upper_bound, shape, np.uint8)
    for upper_bound, shape in [(256, (9, 4, 4)), (3, 9), (256, (5, 4, 4)), (3, 5)]
]
IDX_CONTENTS = {
    name: bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    for name, array in zip(_images.FILE_NAMES, ARRAYS, strict=True)
}


def write_idx_files(directory, rename_fn=str, encode_fn=bytes):
    for name, content in IDX_CONTENTS.items():
        path = directory / rename_fn(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_fn(content))


def load_dataset(data_dir=None, dataset=None):
    return _images.load_dataset(
        argparse.Namespace(data_dir=data_dir, dataset=dataset, default_dataset="mnist")
    )


def assert_loaded(images):
    np.testing.assert_allclose(images.train.x[..., 0], ARRAYS[0] / 255, rtol=1e-6)
    np.testing.assert_array_equal(images.test.y, ARRAYS[3])


@pytest.mark.parametrize(
    ("rename_fn", "encode_fn"),
    [
        (str, bytes),
        ("{}.gz".format, gzip.compress),
        ("{}.gz".format, bytes),
        (lambda name: name.replace("-idx", ".idx"), bytes),
        ("MNIST/raw/{}".format, bytes),
        ("{0}/{0}".format, bytes),
    ],
)
def test_loads_idx_file_layouts(tmp_path, rename_fn, encode_fn):
    write_idx_files(tmp_path, rename_fn, encode_fn)
    assert_loaded(load_dataset(tmp_path))


@pytest.mark.parametrize(
    "encode_fn",
    [
        lambda content: content[:-1],
        lambda content: gzip.compress(content)[:-9],
        lambda content: b"",
        lambda content: b"<html>",
        lambda content: content[:6],
    ],
)
def test_rejects_corrupt_idx_files(tmp_path, encode_fn):
    write_idx_files(tmp_path, encode_fn=encode_fn)
    with pytest.raises(InputError, match=r"^[^\n]*truncated or damaged.*Download it again.$"):
        load_dataset(tmp_path)


def test_rejects_missing_mismatched_and_ambiguous_files(tmp_path):
    with pytest.raises(InputError, match="there is no train-images"):
        load_dataset(tmp_path / "typo")
    write_idx_files(tmp_path / "a")
    with pytest.raises(InputError, match="are not the fashion-mnist"):
        load_dataset(tmp_path, "fashion-mnist")
    write_idx_files(tmp_path / "b")
    (tmp_path / "b" / _images.FILE_NAMES[1]).write_bytes(IDX_CONTENTS[_images.FILE_NAMES[3]])
    with pytest.raises(InputError, match="do not match"):
        load_dataset(tmp_path / "b")
    with pytest.raises(InputError, match="differ"):
        load_dataset(tmp_path)


@pytest.fixture
def server_directory(tmp_path, monkeypatch):
    """The directory of a loopback HTTP server that replaces MNIST's host."""
    directory = tmp_path / "served"
    write_idx_files(directory, "{}.gz".format, gzip.compress)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setitem(_images.URLS, "mnist", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setitem(
            _images.MD5,
            "mnist",
            [hashlib.md5(content).hexdigest() for content in IDX_CONTENTS.values()],
        )
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        yield directory
        server.shutdown()


def test_download_is_cached(server_directory):
    assert_loaded(load_dataset())
    for path in server_directory.iterdir():
        path.unlink()
    assert_loaded(load_dataset())


@pytest.mark.parametrize(
    "corrupt_fn",
    [
        lambda content: content[:20],
        lambda content: gzip.compress(IDX_CONTENTS[_images.FILE_NAMES[2]]),
    ],
)
def test_corrupt_download_is_not_cached(server_directory, corrupt_fn):
    path = server_directory / f"{_images.FILE_NAMES[0]}.gz"
    valid_content = path.read_bytes()
    path.write_bytes(corrupt_fn(valid_content))
    with pytest.raises(InputError, match="failed its checksum"):
        load_dataset()
    path.write_bytes(valid_content)
    assert_loaded(load_dataset())


def test_connection_failure_suggests_offline_dataset(server_directory, monkeypatch):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        monkeypatch.setitem(
            _images.URLS, "mnist", f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}/"
        )
        with pytest.raises(InputError, match=r"^cannot download [^\n]*--dataset digits.$"):
            load_dataset()


NAMES = [
    "zoë",
    "ana",
    "liam",
    "noah",
    "emma",
    "olivia",
    "ava",
    "mia",
    "léa",
    "ethan",
    "luca",
    "ivy",
]


@pytest.mark.parametrize(
    "content",
    [
        "\r\n".join(NAMES).encode("utf-8-sig"),
        "\r\n".join(NAMES).encode("utf-16"),
        "\r\n".join(NAMES).encode("cp1252"),
        ("\n\n" + " \n\t\n".join(NAMES + NAMES[:4]) + "\n\n").encode(),
        "\r".join(NAMES).replace("ë", "e\u0308").encode(),
    ],
)
def test_text_ignores_encoding_and_line_endings(tmp_path, content):
    (tmp_path / "clean").write_bytes("\n".join(NAMES).encode())
    (tmp_path / "saved").write_bytes(content)
    np.testing.assert_equal(
        _text.load_text_dataset(tmp_path / "saved"), _text.load_text_dataset(tmp_path / "clean")
    )


def test_text_is_split_without_duplicates_into_next_character_pairs(tmp_path):
    (tmp_path / "text").write_bytes("\n".join(NAMES * 3).encode())
    train, held_out, _ = _text.load_text_dataset(tmp_path / "text")
    assert (len(train.y), len(held_out.y)) == (11, 1)
    y = np.concatenate([train.y, held_out.y]).tolist()
    assert [1, 2, 3, 0, -1, -1, -1] in y
    assert train.x[y.index([1, 2, 3, 0, -1, -1, -1])].tolist()[:4] == [0, 1, 2, 3]
    (tmp_path / "text").write_text("one\n" * 50)
    with pytest.raises(InputError, match="10 or more different lines, got 1"):
        _text.load_text_dataset(tmp_path / "text")


def test_reads_rotated_16_bit_rgba_and_cmyk_images(tmp_path):
    grey = RNG.integers(0, 256, (6, 9), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate by 90°.
    Image.fromarray(np.rot90(grey)).save(tmp_path / "rotated.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "16-bit.png")
    Image.fromarray(grey).convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(grey).convert("CMYK").save(tmp_path / "cmyk.tiff")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(pretrained.read_image(path), np.dstack([grey] * 3))


def test_rejects_idx_file_of_rank_zero(tmp_path):
    write_idx_files(tmp_path, encode_fn=lambda _: bytes([0, 0, 8, 0, 7]))
    with pytest.raises(InputError, match=r"^[^\n]*truncated or damaged"):
        load_dataset(tmp_path)


def test_interrupted_download_suggests_retry(server_directory, monkeypatch):
    def write_partial_file(_, source, destination):
        destination.write(source.read()[:20])

    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "copyfile", write_partial_file)
    with pytest.raises(InputError, match=r"^[^\n]*Try again[^\n]*$"):
        load_dataset()
