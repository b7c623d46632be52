"""The points at which `check_gradients` evaluates a function.

Any one point can hide a mistake: γ = 1 hides a missing γ, a variance far above ε hides a missing ε,
and a large m or a 16-bit dtype hides m − 1 for m. So the given point is joined by generated ones.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxbn._core.types import Params
from jaxbn._verify.reference import Reference, Results

GIVEN = "the given inputs"
GENERIC = "generic inputs"
LOW_VARIANCE = "a variance near epsilon"
SMALL_BATCH = "a small batch"
FLOAT32 = "float32 inputs"
PERTURBED = "perturbed float32 inputs"

MIN_STD = 1e-10  # Keeps (σ² + ε)^(−3/2) within float32's range.
SMALL_BATCH_COUNTS = range(6, 9)  # The values per channel at `SMALL_BATCH`.


class Point:
    """`params`, `x` and `dy`, with the expected results and their tolerance."""

    def __init__(
        self,
        make_reference: Callable[[Params, Array], Reference],
        name: str,
        params: Params,
        x: Array,
        dy: ArrayLike | None = None,
    ) -> None:
        self.make_reference, self.name, self.params, self.x = make_reference, name, params, x
        self.reference = make_reference(params, x)
        self.dy = _convert_like(self.reference.make_cotangent() if dy is None else dy, x)
        self.expected, self.error_scales = self.reference.compute_expected(self.dy)
        # Underflow in x's dtype is not an error.
        self.error_scales["dx"] += float(jnp.finfo(x.dtype).tiny)
        self.count = int(self.reference.count.max())
        self.epsilon, self.bits = max(
            (float(jnp.finfo(a.dtype).eps), jnp.finfo(a.dtype).bits)
            for a in jax.tree.leaves((params, x))
        )

    @property
    def tolerance(self) -> float:
        """Covers long sums, or one rounding to a 16-bit dtype.

        A generated point also allows for serial sums, or for several roundings. It may expose
        rounding that the given point does not, and its purpose is to find wrong formulas.
        """
        tolerance = {64: 1e-11, 32: 2e-5}.get(self.bits, self.epsilon)
        if self.name == GIVEN:
            return tolerance
        rounding_count = math.log2(self.count + 8) if self.bits < 32 else math.sqrt(self.count)
        return max(tolerance, rounding_count * self.epsilon)

    def compute_errors(self, results: dict[str, Array]) -> Results:
        """Returns the signed, normalized error of each element of `results`."""
        return {
            name: normalize_error(value, self.expected[name], self.error_scales[name])
            for name, value in results.items()
        }


def normalize_error(value: ArrayLike, expected: np.ndarray, error_scale: np.ndarray) -> np.ndarray:
    difference = np.asarray(value, np.float64).reshape(expected.shape) - expected
    return difference / np.where(error_scale > 0, error_scale, 1)


def make_generic_params(params: Params) -> Params:
    """Returns γ and β far from 0 and ±1, of alternating sign, and exact in every dtype."""
    rng = np.random.default_rng(2)

    def sample_vector(like: Array) -> Array:
        values = rng.integers(48, 80, like.size) / 32 * -((-1) ** np.arange(like.size))
        return _convert_like(values.reshape(like.shape), like)

    return jax.tree.map(sample_vector, params)


def make_generic_points(given: Point, params: Params) -> list[Point]:
    """Returns the points `GENERIC` and `LOW_VARIANCE`, which have the given shape and mask."""
    reference = given.reference
    values = _sample_batch(reference.valid, reference.axes)
    low_std = max(math.sqrt(reference.epsilon), MIN_STD) / 4
    # A variance near ε is subnormal in float16.
    low_variance_dtype = jnp.float32 if given.x.dtype == jnp.float16 else None
    return [
        _make_point(given, GENERIC, params, values),
        _make_point(given, LOW_VARIANCE, params, low_std * values, low_variance_dtype),
    ]


def make_sensitive_points(given: Point, params: Params, has_mask: bool) -> list[Point]:
    """Returns points of another shape or dtype, at which m − 1 for m exceeds the tolerance."""
    points, axes, shape = [], given.reference.axes, list(given.x.shape)
    if given.bits < 32:
        values = _sample_batch(given.reference.valid, axes)
        factors = 1 + np.random.default_rng(4).random(shape) / 128
        wide_params = jax.tree.map(lambda a: a.astype(jnp.float32), params)
        points += [
            _make_point(given, FLOAT32, wide_params, values, jnp.float32),
            _make_point(given, PERTURBED, wide_params, values * factors, jnp.float32),
        ]
    count = 1
    # Each axis shrinks by a factor of 3 or to 1, so that a hard-coded size causes a large error.
    for axis in sorted(axes, key=lambda axis: -shape[axis]):
        shape[axis] = max(1, min(shape[axis] // 3, SMALL_BATCH_COUNTS[-1] // count))
        count *= shape[axis]
    if count in SMALL_BATCH_COUNTS and not has_mask:  # A function closes over its mask.
        x = jnp.asarray(_sample_batch(np.ones(shape, bool), axes).astype(given.x.dtype))
        points.append(Point(given.make_reference, SMALL_BATCH, params, x))
    return points


def find_unsupported_points(points: list[Point], errors: dict[str, Results]) -> set[str]:
    """Returns the names of the points where `errors` come from the changed shape or dtype.

    Correct code may hard-code x's shape, or round to x's dtype. Neither looks like m − 1 for m,
    which causes an error of about 1 / m that varies smoothly with x.
    """
    names = set()
    for point in points:
        if point.name == SMALL_BATCH and not _compute_max(errors[SMALL_BATCH]) < 1.5 / point.count:
            names.add(SMALL_BATCH)
        if point.name == FLOAT32:
            noise = jax.tree.map(np.subtract, errors[FLOAT32], errors[PERTURBED])
            if not _compute_max(noise) < max(_compute_max(errors[FLOAT32]) / 8, point.tolerance):
                names.add(FLOAT32)
    return names


def _compute_max(errors: Results) -> float:
    return float(np.max([np.abs(error).max() for error in errors.values()]))


def _sample_batch(valid: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Returns noise whose valid values have a mean of 1 to 2, and a std of 1.5 to 3, per channel.

    Without standardizing, a channel of two close values would be ill-conditioned.
    """
    rng = np.random.default_rng(3)
    noise = rng.standard_normal(valid.shape)
    count = np.maximum(valid.sum(axes, keepdims=True), 1)
    noise -= noise.sum(axes, where=valid, keepdims=True) / count
    std = np.sqrt((noise**2).sum(axes, where=valid, keepdims=True) / count)
    noise = np.where(valid, noise / np.where(std > 0, std, 1), noise)
    return noise * rng.uniform(1.5, 3, std.shape) + rng.uniform(1, 2, std.shape)


def _make_point(
    given: Point, name: str, params: Params, values: np.ndarray, dtype: DTypeLike | None = None
) -> Point:
    """Returns a point with `values` as x, except that non-finite padding is kept."""
    values = np.where(given.reference.output_mask, values, np.asarray(given.x, np.float64))
    return Point(given.make_reference, name, params, _convert_like(values, given.x, dtype))


def _convert_like(values: ArrayLike, like: Array, dtype: DTypeLike | None = None) -> Array:
    """Returns `values` with the sharding of `like` and, by default, its dtype."""
    values = np.asarray(values).astype(like.dtype if dtype is None else dtype)
    return jax.device_put(values, like.sharding if like.committed else None)
