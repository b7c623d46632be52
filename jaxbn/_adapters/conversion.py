"""What each library's `convert` does alike: selecting layers, reporting, and replacing a class."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from jaxbn._adapters.options import validate_options
from jaxbn._utils import paths
from jaxbn._utils.cache_keys import HashablePytree

# Why a layer may stay unconverted in each library, and what the user can do about it.
_LIMITS = {
    "Flax": (
        "its own arithmetic, or one inside nnx.bridge",
        "Subclass jaxbn's BatchNorm, convert the layer before it is bridged",
    ),
    "Keras": ("its own arithmetic", "Subclass jaxbn.keras.BatchNormalization and call its call"),
    "Equinox": ("its own __call__", "Subclass jaxbn.equinox.BatchNorm"),
    "Haiku": ("its own arithmetic or moving averages", "Subclass jaxbn.haiku.BatchNorm"),
}


class Conversion(HashablePytree[Any]):
    """The validated arguments of one `convert` call. It can be part of a cache key."""

    def __init__(
        self, where: paths.Where, options: dict[str, Any], excluded: Sequence[str] = ()
    ) -> None:
        validate_options(options, excluded)
        super().__init__((where, options))
        self.where, self.options = where, options

    def __reduce__(self) -> tuple[Any, ...]:
        return Conversion, self.value

    def get_options(self, path: str) -> dict[str, Any]:
        """Returns the options for the layer at `path`, or `{}` if `where` does not select it."""
        return self.options if paths.is_selected(self.where, path) else {}

    def check_layers(self, library: str, layers: Sequence[str], unconverted: Sequence[str]) -> None:
        """Raises if `where` selects none of these paths, and reports the `unconverted` ones."""
        paths.require_selection("where", self.where, list(dict.fromkeys([*layers, *unconverted])))
        report_unconverted(library, {path: self.get_options(path) for path in unconverted})


def report_unconverted(library: str, options_by_path: Mapping[str, object]) -> None:
    """Raises if any of these layers has options, which cannot take effect. Otherwise warns."""
    limit, fix = _LIMITS[library]
    message = (
        f"jaxbn does not run {paths.format_paths(list(options_by_path))}. "
        f"convert supports {library}'s batch norm layer, but not a layer with {limit}."
    )
    if names := paths.format_paths([path for path, options in options_by_path.items() if options]):
        raise ValueError(
            f"{message} The options cannot take effect in {names}. "
            f"{fix}, or exclude it with where=."
        )
    if options_by_path:
        warnings.warn(message, stacklevel=4)


@functools.cache
def make_converted_class(base: type, jaxbn_class: type) -> type:
    """Returns a class with the fields and methods of `base`, and with jaxbn's `__call__`."""
    if issubclass(base, jaxbn_class):
        return base
    if base is jaxbn_class.__base__:
        return jaxbn_class

    def reduce_for_pickle(self: object, _: int) -> tuple[object, ...]:
        return allocate_converted, (base, jaxbn_class), self.__getstate__()

    return type(base)(base.__name__, (base, jaxbn_class), {"__reduce_ex__": reduce_for_pickle})


def allocate_converted(base: type, jaxbn_class: type) -> Any:
    """Returns an empty instance. `pickle` calls this, as it cannot import such a class by name."""
    return object.__new__(make_converted_class(base, jaxbn_class))
