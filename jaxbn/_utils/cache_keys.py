"""Cache keys with `jit`'s semantics: functions compare by identity and are held weakly."""

import weakref
from collections.abc import Callable, Hashable
from operator import call
from types import MethodType
from typing import Any

import jax


class HashablePytree[Value]:
    """Wraps a pytree so that it hashes and compares by its structure and leaves."""

    def __init__(self, value: Value) -> None:
        leaves, treedef = jax.tree.flatten(value)
        self.value, self._key = value, (treedef, *map(_make_leaf_key, leaves))
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HashablePytree) and self._key == other._key


class WeakFunction:
    """Calls a function or method through a weak reference, so that its weights can be freed."""

    def __init__(self, owner: object, method: Callable[..., Any]) -> None:
        self.owner, self._method, self._hash = weakref.ref(owner), method, id(owner)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._method(self.owner(), *args, **kwargs)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return self._method is other._method and self.owner() is other.owner() is not None


def make_weak_function(function: Any) -> Any:
    """Wraps `function` in a `WeakFunction` if it supports weak references.

    A callable pytree is returned unchanged: its arrays are traced, so no cache retains them.
    """
    is_method = isinstance(function, MethodType)
    owner, method = (function.__self__, function.__func__) if is_method else (function, call)
    supports_weakref = type(owner).__weakrefoffset__ and jax.tree_util.all_leaves([function])
    return WeakFunction(owner, method) if supports_weakref else function


def _make_leaf_key(leaf: object) -> Hashable:
    if not callable(leaf) and type(leaf).__hash__ in (None, object.__hash__):
        return object()  # A mutable leaf may have changed, so its key never compares equal.
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)  # `HashablePytree.value` keeps the leaf alive, so the id is not reused.
    return type(leaf), leaf
