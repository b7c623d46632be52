"""The two patches of linen's and Haiku's internals, for which they have no public API.

tests/flax/test_private_api.py and a test in tests/haiku/test_convert.py fail when a library changes
what they rely on.
"""

from collections.abc import Callable
from typing import Any


def replace_method(context: Any, replacement_fn: Callable[..., object]) -> None:
    """Makes a call that linen or Haiku intercepts end in `replacement_fn(module, ...)`.

    The chain of interceptors ends in `context.orig_method`, a `partial`. Mutating it keeps the
    model's own interceptors, which calling `replacement_fn` directly would skip.
    """
    context.orig_method.__setstate__((replacement_fn, (context.module,), {}, None))


def separate_jit_caches(scope: Any) -> None:
    """Adds the path of each descendant of a linen `scope` to its flags, which key `nn.jit`.

    The key omits a module's name, and interceptors run only inside the cached trace. Without this
    patch, two modules of one class would reuse a trace even if `where` selects only one.
    """

    def push_scope(*args: Any, **kwargs: Any) -> object:
        child = type(scope).push(scope, *args, **kwargs)
        child.flags = child.flags.copy({"jaxbn_path": child.path_text})
        separate_jit_caches(child)
        return child

    scope.push = push_scope
