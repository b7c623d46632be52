"""A primitive that selects an implementation at lowering time, and supports all transformations.

The fastest code depends on the platform and on the shard count, and neither is known while tracing.
A hand-written backward pass through `custom_vjp` would also lose forward mode. This primitive is
lowered and transposed with the optimized functions, and every other transformation is derived from
a reference function.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import AbstractValue
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxbn._core.devices import reshard_like


class LoweringTarget(NamedTuple):
    platform: str  # "cpu", "cuda" or "other".
    shard_count: int  # The number of devices that an array may be sharded over.
    is_differentiated: bool = False  # Whether the program also computes this call's derivative.


ArraysFn = Callable[..., Sequence[Array]]
AbstractEvalFn = Callable[..., Sequence[AbstractValue]]


def bind_custom_lowering(
    reference_fn: ArraysFn,
    *args: Any,
    forward: ArraysFn | None = None,
    backward: Callable[..., Any] | None = None,
    saved_outputs: slice = slice(0),
    batch_axes: tuple[int, int] | None = None,
) -> list[Array]:
    """Computes `reference_fn(*args)`, with optimized forward and backward passes once compiled.

    Args:
        reference_fn: defines the result. It returns a sequence of arrays.
        *args: pytrees of arrays.
        forward: `forward(target, *args)`, equal to `reference_fn` up to rounding.
        backward: `backward(target, args, saved, cotangents)` returns the cotangents of `args`,
            with `None` for zero. Without it, autodiff transposes `forward`.
        saved_outputs: the slice of the outputs that `backward` receives as `saved`.
        batch_axes: the axes of the first array and of the outputs that index independent examples.
            `vmap` over only that array extends these axes, so the functions must accept any size.
    """
    arrays, treedef = jax.tree.flatten(args)

    def evaluate_fn(target: LoweringTarget | None, *arrays: Array) -> Sequence[Array]:
        args = treedef.unflatten(arrays)
        return list(forward(target, *args) if target and forward else reference_fn(*args))

    def backward_fn(
        target: LoweringTarget, arrays: Sequence[Array], *saved_and_cotangents: Sequence[Array]
    ) -> list[Array]:
        assert backward is not None
        args = treedef.unflatten(arrays)
        pairs = zip(backward(target, args, *saved_and_cotangents), args, strict=True)
        return jax.tree.leaves(
            [
                jax.tree.map(jnp.zeros_like, arg) if cotangent is None else cotangent
                for cotangent, arg in pairs
                if arg is not None
            ]
        )

    rules = _Rules(
        evaluate_fn,
        _make_abstract_eval(evaluate_fn),
        backward and backward_fn,
        (saved_outputs.start, saved_outputs.stop),
        batch_axes,
    )
    return _primitive.bind(*_match_varying_axes(arrays), rules=rules)


def bind_single_output(
    reference_fn: Callable[..., Array],
    forward: Callable[..., Array],
    backward: ArraysFn,
    *args: Array,
    batch_axes: tuple[int, int] | None = None,
) -> Array:
    """`bind_custom_lowering` for one output: `forward(target, *args)` and `backward(*args, dy)`."""
    return bind_custom_lowering(
        lambda *args: [reference_fn(*args)],
        *args,
        forward=lambda *args: [forward(*args)],
        backward=lambda _, args, __, dy: backward(*args, *dy),
        batch_axes=batch_axes,
    )[0]


@dataclasses.dataclass(frozen=True, repr=False)
class _Rules:
    """The static parameter of the primitive: the functions that implement one equation."""

    evaluate_fn: ArraysFn  # Takes the target (None selects the reference) and the operands.
    abstract_eval_fn: AbstractEvalFn  # Maps input avals to output avals.
    backward: ArraysFn | None = None
    saved_outputs: tuple[int | None, int | None] = (0, 0)
    batch_axes: tuple[int, int] | None = None
    is_differentiated: bool = False
    # Set only on a tangent map, which is linear in the operands after the first `nonlinear_count`.
    transpose: "_Rules | None" = None
    nonlinear_count: int = 0

    def __repr__(self) -> str:
        return "linear" if self.transpose else "primal"

    def add_batch_axis(self, in_axes: Sequence[int | None]) -> "_Rules":
        """Returns the rules for operands whose `in_axes` are 0, or `None` if they are unmapped."""

        def evaluate_fn(target: LoweringTarget | None, *operands: Array) -> Sequence[Array]:
            # A tangent map and its transpose differ in the number of linear operands.
            axes = (*in_axes, *[0] * len(operands))[: len(operands)]
            return jax.vmap(partial(self.evaluate_fn, target), axes)(*operands)

        def backward(
            target: LoweringTarget, arrays: Sequence[Array], *others: Sequence[Array]
        ) -> list[Array]:
            assert self.backward is not None
            mapped_fn = jax.vmap(partial(self.backward, target), (tuple(in_axes), 0, 0))
            pairs = zip(mapped_fn(tuple(arrays), *others), in_axes, strict=True)
            return [gradient.sum(0) if axis is None else gradient for gradient, axis in pairs]

        return dataclasses.replace(
            self,
            evaluate_fn=evaluate_fn,
            abstract_eval_fn=_make_abstract_eval(evaluate_fn),
            backward=self.backward and backward,
            batch_axes=None,
            transpose=self.transpose and self.transpose.add_batch_axis(in_axes),
        )


def _make_abstract_eval(evaluate_fn: ArraysFn) -> AbstractEvalFn:
    """Returns a cached function from input avals to the output avals of `evaluate_fn`."""
    return functools.cache(
        lambda *avals: jax.make_jaxpr(partial(evaluate_fn, None))(*avals).out_avals
    )


def _match_varying_axes(arrays: Sequence[Array]) -> list[Array]:
    """Casts the arrays to vary over the same manual axes of a `shard_map`.

    The collectives that their gradients need then stay outside the custom backward pass.
    """
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset().union(*varying)
    return [
        lax.pcast(array, tuple(union - axes), to="varying") if union - axes else array
        for array, axes in zip(arrays, varying, strict=True)
    ]


def _jvp_rule(
    args: Sequence[Array], tangents: Sequence[Array], *, rules: _Rules
) -> tuple[Sequence[Array], Sequence[Array]]:
    """Computes tangents with a linear equation whose transpose is the custom backward pass."""
    arity = len(args)
    active_indices = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    tangents = [tangents[i] for i in active_indices]

    def bind_constant_args(
        target: LoweringTarget | None, values: Sequence[Array]
    ) -> tuple[ArraysFn, list[Array]]:
        """Returns the function of the arguments with nonzero tangents only, and their values."""

        def partial_fn(*active_args: Array) -> list[Array]:
            replacements = dict(zip(active_indices, active_args, strict=True))
            return list(
                rules.evaluate_fn(target, *(replacements.get(i, values[i]) for i in range(arity)))
            )

        return partial_fn, [values[i] for i in active_indices]

    if rules.transpose:
        return jax.jvp(*bind_constant_args(None, args), tangents)
    outputs = _primitive.bind(*args, rules=dataclasses.replace(rules, is_differentiated=True))
    saved = outputs[slice(*rules.saved_outputs)]
    nonlinear_count = arity + len(saved)

    def tangent_fn(_: LoweringTarget | None, *operands: Array) -> Sequence[Array]:
        return jax.jvp(*bind_constant_args(None, operands), list(operands[nonlinear_count:]))[1]

    def transpose_fn(target: LoweringTarget | None, *operands: Array) -> Sequence[Array]:
        if target and rules.backward:
            parts = operands[:arity], operands[arity:nonlinear_count], operands[nonlinear_count:]
            cotangents = rules.backward(target, *parts)
            return [cotangents[i] for i in active_indices]
        partial_fn, primals = bind_constant_args(target, operands)
        return jax.vjp(partial_fn, *primals)[1](list(operands[nonlinear_count:]))

    transpose = _Rules(transpose_fn, lambda *avals: [avals[i] for i in active_indices])
    linear = _Rules(
        tangent_fn,
        lambda *avals: rules.abstract_eval_fn(*avals[:arity]),
        transpose=transpose,
        nonlinear_count=nonlinear_count,
    )
    return outputs, _primitive.bind(*args, *saved, *tangents, rules=linear)


def _transpose_rule(
    cotangents: Sequence[Array], *operands: Array, rules: _Rules
) -> list[Array | None]:
    primals, tangents = operands[: rules.nonlinear_count], operands[rules.nonlinear_count :]
    assert rules.transpose is not None
    transposed = dataclasses.replace(
        rules.transpose, transpose=rules, nonlinear_count=rules.nonlinear_count
    )
    input_cotangents = _primitive.bind(
        *primals, *map(ad.instantiate_zeros, cotangents), rules=transposed
    )
    no_cotangents: list[Array | None] = [None] * rules.nonlinear_count
    return no_cotangents + [
        cotangent if ad.is_undefined_primal(tangent) else None
        for cotangent, tangent in zip(input_cotangents, tangents, strict=True)
    ]


def _batching_rule(
    args: Sequence[Array], dims: Sequence[int | None], *, rules: _Rules
) -> tuple[Sequence[Array], list[int]]:
    x, *others = args
    is_mergeable = dims[0] is not None and all(dim is None for dim in dims[1:])
    if rules.batch_axes and is_mergeable and x.size != 0 and not any(jax.typeof(x).sharding.spec):
        input_axis, output_axis = rules.batch_axes
        x = jnp.moveaxis(x, cast(int, dims[0]), input_axis)
        sizes = x.shape[input_axis : input_axis + 2]
        outputs = _primitive.bind(lax.collapse(x, input_axis, input_axis + 2), *others, rules=rules)
        outputs = [
            y.reshape(*y.shape[:output_axis], *sizes, *y.shape[output_axis + 1 :]) for y in outputs
        ]
        return outputs, [output_axis] * len(outputs)

    # Linear operands are always broadcast, so that their cotangents are mapped too.
    nonlinear_count = rules.nonlinear_count if rules.transpose else len(args)
    in_axes = [None if dim is None and i < nonlinear_count else 0 for i, dim in enumerate(dims)]
    stacked = jax.vmap(lambda *arrays: list(arrays), tuple(dims), in_axes)(*args)
    outputs = _primitive.bind(*stacked, rules=rules.add_batch_axis(in_axes))
    return outputs, [0] * len(outputs)


def count_shards(ctx: mlir.LoweringRuleContext) -> int:
    """Returns the number of devices that an array may be sharded over in this lowering context."""
    context: Any = ctx.module_context.axis_context
    if not hasattr(context, "manual_axes"):
        return context.num_devices
    sizes = context.mesh.shape  # This is inside `shard_map`.
    return math.prod(sizes[name] for name in sizes if name not in context.manual_axes)


def _lowering_rule(platform: str, ctx: mlir.LoweringRuleContext, *args: Any, rules: _Rules) -> Any:
    shard_count = count_shards(ctx)

    def evaluate_fn(*arrays: Array) -> Sequence[Array]:
        if shard_count == 1:  # Avals may still name size-1 mesh axes, which forbid reshapes.
            arrays = tuple(
                reshard_like(a, like=a, replicated_axes=tuple(range(a.ndim))) for a in arrays
            )
        target = LoweringTarget(platform, shard_count, rules.is_differentiated)
        return rules.evaluate_fn(target, *arrays)

    return mlir.lower_fun(evaluate_fn)(ctx, *args)


_primitive = Primitive("jaxbn_custom_lowering")
_primitive.multiple_results = True
_primitive.def_impl(lambda *args, rules: rules.evaluate_fn(None, *args))
_primitive.def_abstract_eval(lambda *avals, rules: rules.abstract_eval_fn(*avals))
ad.primitive_jvps[_primitive] = _jvp_rule
ad.primitive_transposes[_primitive] = _transpose_rule
batching.primitive_batchers[_primitive] = _batching_rule
mlir.register_lowering(_primitive, partial(_lowering_rule, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_primitive, partial(_lowering_rule, _platform), platform=_platform)
