"""How `fuse`, `reestimate` and `diagnose` reach the libraries that the program has imported.

Each adapter has a `_hooks` module, which defines those of these functions that it needs:

- `intercept_layers(training)`: returns the contexts in which the library's norms record their
  moments, and its dropout is off.
- `refine_spec(spec, model)`: adds what the library knows to the `ModelSpec` of a function.
- `call_with_state(call, run, is_dry_run)`: returns `run(call)`, and keeps the updates that `call`
  makes to the library's state.
- `find_statistics(find_objects)`: returns nested mappings that hold statistics, keyed by layer.
"""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

# Calls a function in a new trace, and returns its pytree with the tracers replaced by results.
type TraceRunner = Callable[[Callable[[], Any]], Any]
# Returns the objects that a call refers to and that a predicate accepts.
type ObjectFinder = Callable[[Callable[[Any], bool]], list[Any]]

# In `fuse`, each adapter wraps those before it. NNX's and Keras's need the user's `partial`, and
# only Keras's passes one on, so they come last.
_LIBRARIES = "equinox", "haiku", "flax.linen", "flax.nnx", "keras"


def find_hooks(name: str) -> list[Callable[..., Any]]:
    """Returns the function of this name from each adapter that has one. It imports no library."""
    adapters = (library.removeprefix("flax.") for library in _LIBRARIES if library in sys.modules)
    modules = (importlib.import_module(f"jaxbn.{adapter}._hooks") for adapter in adapters)
    return [getattr(module, name) for module in modules if hasattr(module, name)]


def find_referenced_objects(function: Callable[..., Any]) -> list[object]:
    """Returns `function`, its `self`, its bound arguments, and the variables that it names."""
    objects = [function, getattr(function, "__self__", None)]
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        bound = [*function.args, *function.keywords.values()]
        return objects + bound + find_referenced_objects(function.func)
    if inspect.isfunction(function):
        with contextlib.suppress(ValueError):  # A closure cell is empty.
            closure = inspect.getclosurevars(function)
            objects += [*closure.nonlocals.values(), *closure.globals.values()]
    return objects
