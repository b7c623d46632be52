"""Whole-model logic that linen and NNX share: describing variables, and setting mode flags."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxbn._statistics.model import PARAMS_PREFIX, Leaf, Mode, Role
from jaxbn._utils import paths

# The arguments and attributes by which a module conventionally selects its mode.
_TRAINING_FLAGS = {"train", "training", "is_training"}
_INFERENCE_FLAGS = {"deterministic", "use_running_average"}
# The `FlagSetter` that is looking for flags. Unlike an attribute, it is part of `jit`'s cache key.
ACTIVE_SETTER = jax.make_user_context(None)


def require_model(model: object, module_class: type, api_name: str) -> None:
    """Raises `TypeError` unless `model` is a `module_class`, from `flax.<api_name>`."""
    if isinstance(model, type):
        raise TypeError(f"model must be a Module, got a class. Pass {model.__name__}(...).")
    if not isinstance(model, module_class):
        other_api = "nnx" if api_name == "linen" else "linen"
        hint = (
            f"For flax.{other_api}, use jaxbn.{other_api}. For other libraries, use jaxbn.keras, "
            "jaxbn.equinox, jaxbn.haiku or jaxbn.reestimate."
        )
        if isinstance(getattr(model, "module", None), module_class):
            hint = "For a Hugging Face model, pass model.module, with model.params for variables."
        raise TypeError(
            f"model must be a flax.{api_name} Module, got {type(model).__name__}. {hint}"
        )


def describe_variable(path: str, value: object, is_parameter: bool, in_batch_stats: bool) -> Leaf:
    """Tells by its name, rank and collection whether a variable may be a norm's statistic."""
    if is_parameter:
        return Leaf(f"{PARAMS_PREFIX}/{path}", Role.PARAMETER)
    is_spectral_norm = re.search(r"\b(u|sigma)\W*$", path)
    is_candidate = any(map(np.ndim, jax.tree.leaves(value))) and (
        paths.is_statistic_name(path.rpartition("/")[-1])
        or (in_batch_stats and not is_spectral_norm)
    )
    return Leaf(path, Role.POSSIBLE_STATISTIC if is_candidate else Role.STATE, in_batch_stats)


def find_layer_paths(leaves: Iterable[Leaf]) -> list[str]:
    """Returns the paths of the modules whose variables look like a norm's statistics."""
    statistics = (leaf.path for leaf in leaves if leaf.role is Role.POSSIBLE_STATISTIC)
    return list(dict.fromkeys(map(paths.get_parent_path, statistics)))


def find_mode_flags(module: object, function: Any, keywords: Iterable[str]) -> set[str]:
    """Looks among the attributes, the parameters of `function` and `__call__`, and `keywords`."""
    names = {name for name, value in vars(module).items() if isinstance(value, bool)}
    functions = filter(callable, (function, callable(module) and type(module).__call__))
    names.update(keywords, *(inspect.signature(each).parameters for each in functions))
    return names & (_TRAINING_FLAGS | _INFERENCE_FLAGS)


class FlagSetter:
    """Sets the mode flags of one call of a model for training, while it is the `ACTIVE_SETTER`.

    It sets those of the outermost calls that have any. Calls nested in those keep their arguments.
    """

    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        self._conclusive_paths: set[object] = set()  # Of the modules that ran as in training.

    def call_method(
        self,
        module: object,
        path: Iterable[object] | None,
        function: Callable[..., Any],
        original_fn: Callable[..., Any],
        args: Any,
        kwargs: Any,
        is_module_call: bool,
    ) -> Any:
        """Calls `function`, which has the signature of `original_fn`, with the flags set.

        `is_module_call` tells whether that is the `__call__` of `module`, which is at `path`.
        """
        if ACTIVE_SETTER.value is not self:
            return function(*args, **kwargs)
        names = find_mode_flags(module, original_fn, kwargs)
        # Beside `train`, a flag such as `use_running_average` may be what freezes a backbone.
        flags = names & _TRAINING_FLAGS or names
        attributes = {name for name in flags if isinstance(vars(module).get(name), bool)}
        for name in attributes:
            object.__setattr__(module, name, name in _TRAINING_FLAGS)  # `module` is a copy.

        parameters = inspect.signature(original_fn).parameters
        positional_names = [n for n, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        positional = dict(zip(positional_names, args, strict=False))
        arguments = {name: p.default for name, p in parameters.items()} | positional | kwargs
        # `None` defers to an attribute: the module's or, for an inference flag, each layer's.
        values = {
            name: name in _TRAINING_FLAGS
            for name in flags & arguments.keys()
            if arguments[name] is not None or name in _TRAINING_FLAGS - attributes
        }
        args = [*(values.get(n, arg) for n, arg in positional.items()), *args[len(positional) :]]
        kwargs = kwargs | {name: values[name] for name in values.keys() - positional.keys()}
        if (values or attributes) and flags == names and path is not None:
            self._conclusive_paths.add(paths.join_path(path))
        is_done = values or (is_module_call and (flags or self._mode == "training"))
        with ACTIVE_SETTER(None if is_done else self):
            return function(*args, **kwargs)

    def match_leaves(self, variables: object, updated: object, path_start: int) -> dict[int, Any]:
        """Returns the `updated` arrays of the modules that ran as in training, by leaf index.

        A module's path starts at position `path_start` among the dictionary keys of `variables`.
        """
        arrays, matches = dict(jax.tree.leaves_with_path(updated)), {}
        for index, (keys, _) in enumerate(jax.tree.leaves_with_path(variables)):
            parts = paths.get_dict_path(keys)[path_start:]
            parents = {paths.join_path(parts[:length]) for length in range(len(parts))}
            if keys in arrays and parents & self._conclusive_paths:
                matches[index] = arrays[keys]
        return matches
