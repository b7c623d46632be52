"""The linen internals that jaxbn patches or reads. A failure means that Flax changed one."""

import flax.linen as nn
import pytest

from jaxbn._adapters.private_api import replace_method, separate_jit_caches


def test_replace_method_changes_the_end_of_the_interceptor_chain():
    def intercept_outer(method, args, kwargs, context):
        assert context.orig_method.func.__module__ != nn.Dense.__module__
        assert context.orig_method.func.__module__ == nn.Dropout.__module__
        replace_method(context, lambda module, x: (module.rate, x))
        return method(*args, **kwargs)

    def intercept_inner(method, args, kwargs, context):
        return "inner", method(*args, **kwargs)

    with nn.intercept_methods(intercept_outer), nn.intercept_methods(intercept_inner):
        assert nn.Dropout(0.5).apply({}, "x") == ("inner", (0.5, "x"))


@pytest.mark.parametrize(("is_patched", "expected_paths"), [(True, ["a", "b"]), (False, ["a"])])
def test_nn_jit_traces_each_sibling_only_with_the_patch(is_patched, expected_paths):
    """If the unpatched case fails, Flax keys its cache by path and the patch can be deleted."""
    traced_paths = []

    @nn.jit
    class Child(nn.Module):
        def __call__(self):
            traced_paths.extend(self.path)

    class Parent(nn.Module):
        @nn.compact
        def __call__(self):
            if is_patched:
                separate_jit_caches(self.scope)
            Child(name="a")()
            Child(name="b")()

    Parent().apply({})
    assert traced_paths == expected_paths
