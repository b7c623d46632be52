"""Compares independent computations of batch norm's gradients."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbn._core import validation
from jaxbn._core.types import Axis, Params, Renorm, State
from jaxbn._layers.standard import batch_norm
from jaxbn._verify import backward as _backward
from jaxbn._verify import points
from jaxbn._verify.points import Point
from jaxbn._verify.reference import Reference

Forward = Callable[[Params, Array], Array]
Backward = Callable[[Params, Array, Array], tuple[Array, Params]]
Outputs = dict[str, Array]  # y and the gradients, by name.


class Comparison(NamedTuple):
    route: str
    quantity: str
    error: float
    tolerance: float
    point: str  # The first point that failed, or else the given one.

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # False for NaN.


@dataclasses.dataclass(frozen=True, repr=False)
class GradientReport:
    """The result of `check_gradients`. It prints as a table, and is true if every row passed."""

    subject: str
    rows: tuple[Comparison, ...]
    notes: tuple[str, ...] = ()  # What could not be checked.

    @property
    def passed(self) -> bool:
        return all(row.passed for row in self.rows)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = [
            f"{self.subject}, against autodiff of Algorithm 1 in float64",
            f"  {'route':<26}{'of':<8}{'error':>9}{'tolerance':>11}",
        ]
        for row in self.rows:
            numbers = f"{row.error:9.1e}{row.tolerance:11.1e}"
            verdict = "ok" if row.passed else f"MISMATCH at {row.point}"
            lines.append(f"  {row.route:<26}{row.quantity:<8}{numbers}  {verdict}")
        return "\n".join([*lines, *self.notes, "PASSED" if self.passed else "FAILED"])


def check_gradients(
    params: Params,
    x: ArrayLike,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-5,
    mask: ArrayLike | None = None,
    state: State | None = None,
    renorm: Renorm | None = None,
    momentum: float = 0.99,
    dy: ArrayLike | None = None,
    forward: Forward | None = None,
    backward: Backward | None = None,
) -> GradientReport:
    """Checks the training gradients of x, scale and bias by four independent methods.

    `jax.grad` of the layer, the paper's formulas and float64 finite differences are each compared
    with autodiff of Algorithm 1 in float64. Each error is the maximum over the channels,
    relative to the magnitude of the terms that make up that channel's result. The least precise
    dtype sets the tolerance: 1e-11 for float64, 2e-5 for float32, 1e-3 for float16 and 8e-3 for
    bfloat16. Finite differences have 1e-6, and generated inputs allow for more rounding.

    Inputs such as γ = 1 hide mistakes, so it also checks at generic params, x and dy, and at a
    variance near `epsilon`. Your own functions are also tried on a small batch and, for 16-bit
    inputs, in float32, unless they depend on x's shape or dtype.

    Args:
        params: γ and β.
        x: concrete, real values. `axis` to `momentum` are as in `jaxbn.backward`.
        dy: the output's gradient. The default is seeded noise that exercises every term.
        forward: your own `forward(params, x) -> y`, to check instead of `batch_norm`.
        backward: your own `backward(params, x, dy) -> (dx, dparams)`, instead of jaxbn's.
            It may use values that `forward` stored, since `forward` is called before it.

    >>> params, _ = jaxbn.init(3)
    >>> x = jax.random.normal(jax.random.key(0), (16, 3))
    >>> jaxbn.check_gradients(params, x).passed
    True
    >>> jaxbn.check_gradients(params, x, forward=lambda params, x: x - x.mean(0)).passed
    False
    """
    params, state, x, valid = _backward.validate_arguments(
        params, state, x, mask, axis, epsilon, renorm
    )
    if any(validation.is_traced(leaf) for leaf in jax.tree.leaves((params, x, valid))):
        raise TypeError(
            "check_gradients needs concrete params, x and mask, got a tracer. "
            "Call it outside jit, grad and vmap."
        )
    if x.size == 0 or not jnp.isfinite(x).all(where=valid):
        raise ValueError(
            f"x must be non-empty, and finite where mask is true, got shape {x.shape} with "
            f"{(~jnp.isfinite(x) & valid).sum()} non-finite values"
        )
    make_reference = partial(
        Reference,
        state=state,
        mask=None if mask is None else valid,
        axes=validation.get_reduction_axes(axis, x.ndim),
        epsilon=epsilon,
        renorm=renorm,
        momentum=momentum,
    )
    dy = None if dy is None else _backward.validate_dy(dy, x)
    given = Point(make_reference, points.GIVEN, params, x, dy)
    generic_params = points.make_generic_params(params)
    custom_points = [given, *points.make_generic_points(given, generic_params)]
    common_points = [point for point in custom_points if point.x.dtype == x.dtype]
    if forward or backward:
        custom_points += points.make_sensitive_points(given, generic_params, mask is not None)

    options: dict[str, Any] = {
        "axis": axis,
        "epsilon": epsilon,
        "mask": mask,
        "renorm": renorm,
        "momentum": momentum,
    }
    # `backward` runs first: differentiating `forward` leaves tracers in any values that it stores.
    if backward:
        backward_report = _check_custom_backward(forward, backward, custom_points, mask is not None)
    else:
        chain_rule = partial(_backward.backward, state=state, **options)
        results = {point: _run_backward(None, chain_rule, point) for point in common_points}
        backward_report = _compare_results("backward", results)
    if forward:
        supported = list(_run_where_supported(partial(_run_forward, forward), custom_points))
        results = _differentiate_forward(forward, supported)
        forward_report = _compare_results("jax.grad of your forward", results, custom_points)
    else:
        results = _differentiate_forward(
            lambda p, x: batch_norm(p, state, x, training=True, **options)[0], common_points
        )
        forward_report = _compare_results("jax.grad of batch_norm", results)

    finite_difference_rows = [
        _select_row([_compare_finite_difference(point, row.quantity) for point in common_points])
        for row in backward_report.rows
    ]
    suffix = ("" if mask is None else ", masked") + ("" if renorm is None else ", renormalized")
    return GradientReport(
        f"x {x.dtype}{list(x.shape)}, axis {axis}{suffix}",
        (*forward_report.rows, *backward_report.rows, *finite_difference_rows),
        forward_report.notes + backward_report.notes,
    )


def _check_custom_backward(
    forward: Forward | None, backward: Backward, all_points: list[Point], has_mask: bool
) -> GradientReport:
    """Checks `backward` at `all_points`, without varying an argument that it closes over."""
    given, generic, *_ = all_points
    run_backward = partial(_run_backward, forward, backward)
    make_point = partial(Point, given.make_reference, points.GENERIC)
    baseline_point = make_point(given.params, given.x)
    baseline = run_backward(baseline_point)

    def is_result_unchanged(params: Params, x: Array) -> bool:
        result = run_backward(make_point(params, x, baseline_point.dy))
        return all(np.array_equal(result[name], baseline[name]) for name in result)

    ignores_x = is_result_unchanged(given.params, generic.x)
    ignores_params = is_result_unchanged(generic.params, given.x)
    ignored = None
    if ignores_x:
        ignored = "params and x" if ignores_params else "x"
        all_points = [
            given,
            baseline_point if ignores_params else make_point(generic.params, given.x),
        ]
    # Near γ = 1, closing over γ cannot be told from omitting it.
    elif ignores_params and not np.allclose(given.reference.inputs["dscale"], 1, atol=0.1):
        ignored = "params"
        all_points = [
            given,
            *points.make_generic_points(given, given.params),
            *points.make_sensitive_points(given, given.params, has_mask),
        ]
    results = _run_where_supported(run_backward, all_points)
    report = _compare_results("your backward", results, all_points)
    if ignored is None:
        return report
    note = (
        f"your backward ignores {ignored}, so only the given values were checked. "
        "They can hide a mistake: compute the result from the arguments."
    )
    return dataclasses.replace(report, notes=(*report.notes, note))


def _run_where_supported[Result](
    run_fn: Callable[[Point], Result], all_points: list[Point]
) -> dict[Point, Result]:
    """Runs `run_fn` at each point, skipping one of another shape or dtype where it raises."""
    results, given_x = {}, all_points[0].x
    for point in all_points:
        is_required = (point.x.shape, point.x.dtype) == (given_x.shape, given_x.dtype)
        with contextlib.nullcontext() if is_required else contextlib.suppress(Exception):
            results[point] = run_fn(point)
    return results


def _run_forward(forward: Forward, point: Point) -> Array:
    y = forward(point.params, point.x)
    if not isinstance(y, Array) or y.shape != point.x.shape:
        received = y.shape if isinstance(y, Array) else type(y).__name__
        raise TypeError(
            f"forward must return y alone, of x's shape {point.x.shape}, got {received}"
        )
    return y


def _run_backward(forward: Forward | None, backward: Backward, point: Point) -> Outputs:
    if forward:  # It may store intermediate values for `backward`.
        _run_forward(forward, point)
    return _validate_gradients(backward(point.params, point.x, point.dy), point.params, point.x)


def _differentiate_forward(forward: Forward, all_points: list[Point]) -> dict[Point, Outputs]:
    """Uses one trace for all points, so that `forward` can read values that it stored earlier."""
    outputs, pullback = jax.vjp(
        lambda inputs: [forward(*args) for args in inputs],
        [(point.params, point.x) for point in all_points],
    )
    (gradients,) = pullback(
        [p.dy.astype(y.dtype) for p, y in zip(all_points, outputs, strict=True)]
    )
    return {
        point: {"y": y, **_validate_gradients((dx, dparams), point.params, point.x)}
        for point, y, (dparams, dx) in zip(all_points, outputs, gradients, strict=True)
    }


def _compare_results(
    route: str, results: dict[Point, Outputs], attempted: Sequence[Point] = ()
) -> GradientReport:
    """Returns one row per quantity, and notes on the `attempted` points that do not count."""
    errors = {point.name: point.compute_errors(result) for point, result in results.items()}
    unsupported = points.find_unsupported_points(list(results), errors)
    counted = [point for point in results if point.name not in {*unsupported, points.PERTURBED}]
    rows = tuple(
        _select_row(
            [
                Comparison(route, name, float(abs(errors[p.name][name]).max()), p.tolerance, p.name)
                for p in counted
            ]
        )
        for name in errors[points.GIVEN]
    )
    notes = tuple(
        f"{route} depends on x's shape or dtype, so it was not checked at {point.name}."
        for point in attempted
        if point not in counted and point.name != points.PERTURBED
    )
    return GradientReport(route, rows, notes if all(row.passed for row in rows) else ())


def _compare_finite_difference(point: Point, name: str) -> Comparison:
    values = point.reference.compute_finite_difference(
        name, point.dy, point.expected, point.error_scales
    )
    error = float(abs(points.normalize_error(*values)).max())
    return Comparison("finite differences", name, error, 1e-6, point.name)


def _select_row(rows: list[Comparison]) -> Comparison:
    """Returns the first row that failed, or else the first, which is at the given point."""
    return next((row for row in rows if not row.passed), rows[0])


def _validate_gradients(gradients: Any, params: Params, x: Array) -> dict[str, Array]:
    try:
        dx, (dscale, dbias) = gradients
    except (TypeError, ValueError):
        raise TypeError(
            f"backward must return (dx, Params(dscale, dbias)), got {jax.tree.structure(gradients)}"
        ) from None
    gradients_by_name = {}
    for name, gradient, primal in zip(
        ("dx", "dscale", "dbias"), (dx, dscale, dbias), (x, *params), strict=True
    ):
        if primal is None:
            continue
        if gradient is None or np.shape(gradient) != primal.shape:
            received = None if gradient is None else np.shape(gradient)
            raise ValueError(f"backward must return {name} of shape {primal.shape}, got {received}")
        gradients_by_name[name] = gradient
    return gradients_by_name
