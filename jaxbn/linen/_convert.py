"""Converts a linen model, by replacing its class with a subclass that intercepts its norms."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext

from jaxbn._adapters import flax_models, private_api
from jaxbn._adapters.conversion import Conversion, report_unconverted
from jaxbn._core.types import StepState
from jaxbn._layers.collection import IS_COLLECTING
from jaxbn._utils import exporter, paths
from jaxbn.linen import _layers
from jaxbn.linen._tools import describe_variables, find_norms

_OPTIONS_THAT_JAX2ONNX_DROPS = {"adapt", "activation", "epsilon", "axis", "dtype"}


def convert[Model: nn.Module](model: Model, *, where: paths.Where = None, **options: Any) -> Model:
    """Returns a copy of `model`, with the same variables, whose batch norms run on jaxbn.

    A norm that cannot be converted is reported when the model runs: with an error if `options`
    apply to it, and otherwise with a warning.

    Args:
        model: any module that is not bound yet.
        where: which norms get the options: a pattern such as `"backbone/*"`, a list of
            patterns, or a function of such a path. The default is all.
        **options: any of `BatchNorm`'s options that keep its variables, such as `frozen=True`,
            `renorm=` or `adapt=`. They override the model's own.

    >>> import flax.linen as nn
    >>> layer, x = jaxbn.linen.convert(nn.BatchNorm(False)), jnp.array([[10001.0], [10003.0]])
    >>> y, _ = layer.apply(layer.init(jax.random.key(0), x), x, mutable="batch_stats")
    >>> print(y.round(3).ravel())
    [-1.  1.]
    """
    flax_models.require_model(model, nn.Module, "linen")
    if model.scope is not None:
        raise ValueError(
            f"model ({type(model).__name__}) is bound already, at path "
            f"{paths.join_path(model.path)!r}, so a copy would not have its variables. Convert the "
            "whole model before init, apply or bind, and select the submodule with where=. "
            "In setup, self.part = convert(Part()) also works."
        )
    return _convert_in_place(model.clone(), Conversion(where, options), ())


def _convert_in_place(module: Any, conversion: Conversion, prefix: tuple[str, ...]) -> Any:
    object.__setattr__(module, "__class__", _make_converted_class(type(module), conversion, prefix))
    return module


@functools.lru_cache(maxsize=1024)
def _make_converted_class(
    base: type[nn.Module], conversion: Conversion, prefix: tuple[str, ...]
) -> type:
    """Returns a subclass of `base`, with the same name, whose methods enable the conversion.

    `prefix` is the module's path below the converted model.
    """

    def wrap_method(name: str) -> Callable[..., object]:
        @nn.nowrap
        @functools.wraps(getattr(base, name))
        def run_converted(self: nn.Module, *args: Any, **kwargs: Any) -> object:
            if name == "apply" and not prefix:
                _require_selection(conversion, args[0] if args else kwargs.get("variables", {}))
            with _enable_conversion(conversion, prefix, () if self.scope is None else self.path):
                # Looked up at call time, because other libraries temporarily patch Flax's methods.
                result = getattr(base, name)(self, *args, **kwargs)
            if name == "__call__" and not prefix and self.scope is not None:
                _require_selection(conversion, self.variables)
            return result

        return run_converted

    def reduce_for_pickle(self: nn.Module, _: int) -> tuple[object, ...]:
        unconverted = object.__new__(base)
        vars(unconverted).update(vars(self))
        return _convert_in_place, (unconverted, conversion, prefix)

    def post_init_fn(self: nn.Module) -> None:
        base.__post_init__(self)
        if self.scope is not None and conversion.where is not None:
            private_api.separate_jit_caches(self.scope)

    def setup(self: nn.Module) -> None:
        # The submodules of a bound model can be called directly, so they are converted too.
        base.setup(self)
        for submodule in jax.tree.leaves(vars(self)):
            if isinstance(submodule, nn.Module) and submodule.parent is self:
                _convert_in_place(submodule, conversion, (*prefix, str(submodule.name)))

    method_names = [
        name
        for name, _ in inspect.getmembers_static(base, inspect.isfunction)
        if name == "__call__" or not (name.startswith("__") or hasattr(nn.Module, name))
    ]
    namespace: dict[str, object] = {
        name: wrap_method(name) for name in (*method_names, "apply", "init_with_output")
    }
    namespace |= {"setup": setup, "__post_init__": post_init_fn, "__reduce_ex__": reduce_for_pickle}
    namespace["__module__"] = base.__module__
    return type(base.__name__, (base,), namespace)


def _require_selection(conversion: Conversion, variables: Mapping[str, Any]) -> None:
    """Raises if a pattern in `where` matches none of the norms in `variables`."""
    if conversion.where is not None and _layers.COLLECTION in variables:
        # `where` selects a whole LSTM, which is the parent of its three norms.
        step_norms = set(map(paths.join_path, find_norms(variables, StepState)))
        names = (
            paths.get_parent_path(path) if path in step_norms else path
            for path in flax_models.find_layer_paths(describe_variables(variables))
        )
        paths.require_selection("where", conversion.where, list(dict.fromkeys(names)))


@contextlib.contextmanager
def _enable_conversion(
    conversion: Conversion, prefix: tuple[str, ...], root_path: tuple[str, ...]
) -> Iterator[None]:
    """`root_path` is the running module's path from the root, which may be above the model."""
    dropped_options = conversion.options.keys() & _OPTIONS_THAT_JAX2ONNX_DROPS
    if dropped_options and exporter.is_jax2onnx_running():
        raise ValueError(
            f"jax2onnx would export this model without {min(dropped_options)}. "
            f"{exporter.JAX2ONNX_HINT}"
        )
    outer, interception = _layers.CONVERSIONS.value, contextlib.nullcontext()
    if not outer:  # One interceptor handles all nested conversions.
        interception = nn.intercept_methods(functools.partial(intercept_method, set()))
    with _layers.CONVERSIONS(((conversion, prefix, root_path), *outer)), interception:
        yield


def intercept_method(
    handled_paths: set[tuple[str, ...]],
    method: Callable[..., object],
    args: tuple,
    kwargs: dict,
    context: InterceptorContext,
) -> object:
    """Runs a module's method, with jaxbn's layer in place of Flax's.

    `handled_paths` collects the paths of the modules that run on jaxbn or were already reported.
    """
    module, conversions = context.module, _layers.CONVERSIONS.value
    if module.scope is None or not (conversions or IS_COLLECTING.value):
        return method(*args, **kwargs)
    if any(conversion.where is not None for conversion, *_ in conversions):
        private_api.separate_jit_caches(module.scope)
    original_fn: Any = context.orig_method
    if (
        isinstance(module, nn.BatchNorm)
        and context.method_name == "__call__"
        and original_fn.func.__module__ == nn.BatchNorm.__module__
    ):
        private_api.replace_method(context, _layers.call_batch_norm)
        handled_paths.add(module.path)
    result = method(*args, **kwargs)
    # `reestimate` and `diagnose` make their own report.
    is_handled = IS_COLLECTING.value or module.path in handled_paths
    is_jaxbn = isinstance(module, _layers.BatchNorm | _layers.OnlineNorm | _layers.StepNorm)
    if not (is_handled or is_jaxbn or context.method_name == "setup"):
        _report_own_statistics(module, handled_paths)
    return result


def _report_own_statistics(module: nn.Module, handled_paths: set[tuple[str, ...]]) -> None:
    """Reports `module` if it directly owns statistics. An NNX bridge owns its children's."""
    is_bridge = "nnx_class" in vars(module)  # An `isinstance` would import NNX.
    own_variables = {
        collection: {k: v for k, v in values.items() if is_bridge or not isinstance(v, Mapping)}
        for collection, values in module.variables.items()
    }
    if names := flax_models.find_layer_paths(describe_variables(own_variables)):
        handled_paths.add(module.path)
        layer_paths = ((*module.path, *filter(None, name.split("/"))) for name in names)
        report_unconverted(
            "Flax", {paths.join_path(p): _layers.get_conversion_options(p) for p in layer_paths}
        )
