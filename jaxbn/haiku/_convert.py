"""Converts a Haiku function, by intercepting its calls of `BatchNorm`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import haiku as hk
import jax

from jaxbn._adapters.conversion import Conversion
from jaxbn._adapters.private_api import replace_method
from jaxbn._layers.collection import IS_COLLECTING
from jaxbn._utils import paths
from jaxbn.haiku._batch_norm import CONVERSIONS, BatchNorm, call_batch_norm
from jaxbn.haiku._variables import AVERAGE_MODULE_NAME


def convert[Function: Callable[..., Any]](
    forward_fn: Function, *, where: paths.Where = None, **options: Any
) -> Function:
    """Returns `forward_fn` with its batch norms on jaxbn. The params and state stay the same.

    A norm that cannot be converted is reported when the function runs: with an error if `options`
    apply to it, and otherwise with a warning.

    Args:
        forward_fn: a function for `hk.transform_with_state` or `hk.multi_transform_with_state`.
        where: which norms get the options: a pattern of module names such as `"backbone/*"`, a
            list of patterns, or a function of such a name. The default is all.
        **options: any of `batch_norm`'s options that keep the variables, such as `renorm=` or
            `adapt=`, or `frozen=True`. They override the model's own.

    >>> import haiku as hk
    >>> forward_fn = jaxbn.haiku.convert(lambda x: hk.BatchNorm(True, True, 0.9)(x, True))
    >>> net, x = hk.transform_with_state(forward_fn), jnp.array([[10001.0], [10003.0]])
    >>> print(net.apply(*net.init(jax.random.key(0), x), None, x)[0].round(3).ravel())
    [-1.  1.]
    """
    if not callable(forward_fn) or inspect.isclass(forward_fn):
        raise TypeError(
            f"forward_fn must be a function that calls modules, got {type(forward_fn).__name__}. "
            "Convert it before the transform: hk.transform_with_state(convert(forward_fn))."
        )
    conversion = Conversion(where, options, excluded=("axis",))

    @functools.wraps(forward_fn, updated=())
    def converted_fn(*args: Any, **kwargs: Any) -> Any:
        converted: dict[str, None] = {}  # Ordered sets of layer paths.
        readers: dict[str, None] = {}
        with (
            CONVERSIONS((conversion, *CONVERSIONS.value)),
            hk.intercept_methods(functools.partial(intercept_batch_norm, converted)),
            hk.custom_getter(functools.partial(_record_reader, readers), params=False, state=True),
        ):
            result = forward_fn(*args, **kwargs)
        if not converted and {*map(callable, jax.tree.leaves(result))} == {True}:
            # `hk.multi_transform` calls the functions that `forward_fn` returns.
            return jax.tree.map(functools.partial(convert, where=where, **options), result)
        called = [*converted, *readers]
        stored = [] if where is None else _find_stored_layers(where, called)
        # `reestimate` and `diagnose` make their own report.
        unconverted = [path for path in readers if not (path in converted or IS_COLLECTING.value)]
        conversion.check_layers("Haiku", called + stored, unconverted)
        return result

    return cast(Function, converted_fn)


def intercept_batch_norm(
    converted: dict[str, None],
    method: Callable[..., object],
    args: tuple,
    kwargs: dict,
    context: hk.MethodContext,
) -> object:
    """Runs a method with jaxbn's layer in place of Haiku's, whose path it adds to `converted`."""
    layer: Any = context.module
    is_norm = context.method_name == "__call__" and context.orig_class in (hk.BatchNorm, BatchNorm)
    if is_norm and _has_supported_averages(layer):
        converted[layer.module_name] = None
        if context.orig_class is hk.BatchNorm:
            replace_method(context, call_batch_norm)
    return method(*args, **kwargs)


def _has_supported_averages(layer: hk.BatchNorm) -> bool:
    """A subclass may have given them another update rule, which only training depends on."""
    return all(
        type(average) is hk.ExponentialMovingAverage
        and (IS_COLLECTING.value or (average.zero_debias and average.decay is layer.mean_ema.decay))
        for average in (layer.mean_ema, layer.var_ema)
    )


def _record_reader(
    readers: dict[str, None], getter: Callable[[Any], Any], value: Any, context: hk.GetterContext
) -> Any:
    """Adds a layer to `readers` if it reads state that is named like a norm's statistics."""
    match = AVERAGE_MODULE_NAME.fullmatch(context.module_name)
    is_vector = any(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(value))
    if is_vector and (match or paths.is_statistic_name(context.name)):
        readers[match[1] if match else context.module_name] = None
    return getter(value)


def _find_stored_layers(where: paths.Where, called: list[str]) -> list[str]:
    """Returns the layers that have state. Raises if `where` cannot reach one inside `hk.lift`."""
    matches = map(AVERAGE_MODULE_NAME.fullmatch, hk.get_current_state())
    stored = dict.fromkeys(match[1] for match in matches if match)
    for inner in (path for path in called if path not in stored):
        for outer in (path for path in stored if path.endswith(f"/{inner}")):
            if outer not in called and paths.is_selected(where, outer) != paths.is_selected(
                where, inner
            ):
                raise ValueError(
                    f"where={where!r} cannot select {outer}, which runs as {inner} inside "
                    "hk.lift. Convert the lifted function with its own where=."
                )
    return list(stored)
