"""Converts a data loader's batches to pytrees of arrays."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from jaxbn._utils.tensors import convert_tensor


def iterate_batches(batches: Iterable[object]) -> Iterator[Any]:
    """Yields each batch as a pytree of arrays. A long run shows a progress bar."""
    if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be an iterable of batches, got {type(batches).__name__}. "
            "Pass [batch] for a single batch."
        )
    if isinstance(stacked := convert_tensor(batches), Array | np.ndarray):
        raise TypeError(
            f"batches must be an iterable of batches, got one array of shape {stacked.shape}. "
            "Pass [x] for a single batch. Split a shuffled data set with np.array_split(x, count)."
        )
    if isinstance(batches, tuple) and _is_labelled_data(*map(convert_tensor, batches)):
        raise TypeError(
            "batches must be an iterable of batches, got a pair that looks like (x, y). "
            "Omit the labels, and split the shuffled inputs with np.array_split(x, count)."
        )
    is_empty = True
    for batch in tqdm(batches, unit="batch", delay=2, mininterval=1, leave=False):
        is_empty = False
        yield _convert_to_arrays(batch)
    if is_empty:
        raise ValueError("batches is empty. If it is an iterator, it may be exhausted.")


def _is_labelled_data(*arrays: Any) -> bool:
    """Whether these are two arrays of one length and of different ranks."""
    if len(arrays) != 2 or not all(isinstance(array, Array | np.ndarray) for array in arrays):
        return False
    x, y = arrays
    return x.shape[:1] == y.shape[:1] and x.ndim != y.ndim


def _convert_to_arrays(batch: object) -> object:
    def convert_leaf(leaf: Any) -> object:
        if isinstance(leaf, Array | bool | int | float | complex):
            return leaf
        if isinstance(leaf, Mapping):  # One that is not a pytree, as tokenizers return.
            return _convert_to_arrays(dict(leaf))
        array = np.asarray(convert_tensor(leaf))
        return _NotAnArray(type(leaf).__name__) if array.dtype.kind in "OSUMmT" else array

    return jax.tree.map(convert_leaf, batch)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class _NotAnArray:
    """A placeholder for a leaf such as a file name, which a compiled model cannot take."""

    type_name: str = dataclasses.field(metadata={"static": True})

    def _raise_type_error(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"the model reads a {self.type_name} in a batch, but a jitted model gets only arrays. "
            "Turn that into an array in the loader, or pass it as a keyword."
        )

    __eq__ = __hash__ = __bool__ = __str__ = __getitem__ = __array__ = _raise_type_error  # pyright: ignore
