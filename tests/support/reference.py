"""Batch norm in float64 NumPy, one channel at a time, and assertions that compare against it.

The reference shares no code with the library.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

import jaxbn


def batch_norm(
    params,
    state,
    x,
    dy=None,
    *,
    training=True,
    axis=-1,
    momentum=0.99,
    epsilon=1e-5,
    unbiased=False,
    mask=None,
    ghost_size=None,
    renorm=None,
    adapt=None,
    activation=None,
    residual=None,
):
    """Returns y, the new mean and var, and, given dy, every gradient. `mask` has x's rank."""
    x = to_float64(x)
    valid = np.broadcast_to(True if mask is None else np.asarray(mask, bool), x.shape)
    dy = np.zeros_like(x) if dy is None else to_float64(dy)
    residual = np.zeros_like(x) if residual is None else to_float64(residual)
    mean, var = to_float64(state.mean), to_float64(state.var)
    scale = np.ones_like(mean) if params.scale is None else to_float64(params.scale)
    bias = np.zeros_like(mean) if params.bias is None else to_float64(params.bias)
    out = SimpleNamespace(mean=mean.copy(), var=var.copy())
    out.y, out.dx, out.dresidual = (np.zeros_like(x) for _ in range(3))
    out.dscale, out.dbias = np.zeros_like(mean), np.zeros_like(mean)

    features = sorted(a % x.ndim for a in np.atleast_1d(axis))
    groups = [slice(None)]
    if ghost_size:
        groups = [slice(start, start + ghost_size) for start in range(0, len(x), ghost_size)]
    for channel in np.ndindex(mean.shape):
        group_moments = []
        for group in groups:
            index = [group] + [slice(None)] * (x.ndim - 1)
            for feature, position in zip(features, channel, strict=True):
                index[feature] = slice(position, position + 1)
            selection = tuple(index)
            values = x[selection][valid[selection]]
            m, has_variance = len(values), training and len(values) >= 2
            # The batch's weight against the running statistics.
            a = 0 if m == 0 else 1 if has_variance else 1 - momentum if training else adapt or 0
            pivot = values[0] if a == 1 else mean[channel]
            batch_moments = ((values - pivot).mean(), (values - pivot).var()) if m else (0, 0)
            offset = a * batch_moments[0]
            blended_var = (
                batch_moments[1]
                if a == 1
                else (1 - a) * (var[channel] + a * batch_moments[0] ** 2) + a * batch_moments[1]
            )
            if training and m:
                group_moments.append((m, pivot + batch_moments[0], batch_moments[1]))
            output_mask = valid[selection] | np.isfinite(x[selection])
            sigma = np.sqrt(blended_var + epsilon)
            z = np.where(output_mask, x[selection] - pivot - offset, 0) / sigma
            r, d = 1.0, 0.0
            if renorm and has_variance:
                running_sigma = np.sqrt(var[channel] + epsilon)
                r = np.clip(sigma / running_sigma, 1 / renorm.r_max, renorm.r_max)
                d = np.clip(
                    (pivot - mean[channel] + offset) / running_sigma, -renorm.d_max, renorm.d_max
                )
            y = (
                np.where(output_mask, scale[channel] * (z * r + d) + bias[channel], 0)
                + residual[selection]
            )
            out.y[selection] = np.maximum(y, 0) if activation else y
            out.dresidual[selection] = dy[selection] * (y > 0) if activation else dy[selection]
            g = out.dresidual[selection] * output_mask
            out.dscale[channel] += (g * (z * r + d)).sum()
            out.dbias[channel] += g.sum()
            statistics_term = valid[selection] * a * (g.sum() + z * (g * z).sum()) / m if a else 0
            out.dx[selection] = scale[channel] * r / sigma * (g - statistics_term)
        if group_moments and max(group_moments)[0] == 1:
            single_values, a = np.array(group_moments)[:, 1] - mean[channel], 1 - momentum
            out.mean[channel] += a * single_values.mean()
            out.var[channel] = (1 - a) * (
                var[channel] + a * single_values.mean() ** 2
            ) + a * single_values.var()
        elif group_moments:
            counts, means, variances = np.array(
                [moments for moments in group_moments if moments[0] > 1]
            ).T
            targets = counts @ means / counts.sum(), counts @ variances / (counts - unbiased).sum()
            for statistic, target in zip((out.mean, out.var), targets, strict=True):
                statistic[channel] = momentum * statistic[channel] + (1 - momentum) * target
    return out


def to_float64(array):
    return np.array(array, np.float64)


def sample_normal(shape, seed=0, mean=0.0, deviation=1.0, dtype=jnp.float32):
    return jax.device_put(np.random.default_rng(seed).normal(mean, deviation, shape).astype(dtype))


def make_layer(channels, seed=7, dtype=jnp.float32):
    """Returns random `(params, state)`. Some entries of γ are negative."""
    scale, bias, mean, var = (
        np.random.default_rng(seed + i).normal(size=channels) for i in range(4)
    )
    arrays = jaxbn.Params(scale + 0.5, bias), jaxbn.State(mean, var**2 + 0.5)
    return jax.tree.map(lambda array: jax.device_put(array.astype(dtype)), arrays)


def assert_trees_close(actual, expected, tolerance=1e-5, floor=0.0):
    """Asserts equality within `tolerance` times each expected array's largest magnitude.

    `floor` is a lower bound on that magnitude, for results whose terms cancel.
    """
    for actual_leaf, expected_leaf in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        expected_leaf = np.asarray(expected_leaf, np.complex128)
        assert np.shape(actual_leaf) == expected_leaf.shape or expected_leaf.ndim == 0
        magnitude = max(floor, abs(expected_leaf).max(initial=0))
        np.testing.assert_allclose(
            np.asarray(actual_leaf, np.complex128),
            expected_leaf,
            rtol=0,
            atol=tolerance * magnitude,
            equal_nan=False,
        )


def assert_trees_equal(actual, expected):
    for actual_leaf, expected_leaf in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_array_equal(actual_leaf, expected_leaf, strict=True)


def run_train_step(params, state, x, dy, training=True, residual=None, **options):
    """Runs the library's forward and backward passes. Keys match the reference's attributes."""

    def forward(params, x, residual):
        return jaxbn.batch_norm(params, state, x, training=training, residual=residual, **options)

    y, pullback, new_state = jax.vjp(forward, params, x, residual, has_aux=True)
    (dscale, dbias), dx, dresidual = pullback(dy)
    results = {"y": y, "dx": dx, "dscale": dscale, "dbias": dbias, "dresidual": dresidual}
    return {k: v for k, v in (results | new_state._asdict()).items() if v is not None}


def assert_matches_reference(params, state, x, tolerance=1e-5, implementation=None, **options):
    """Asserts that the output, the new state and every gradient match the reference."""
    dy = sample_normal(x.shape, 99, 0.5, dtype=x.dtype)
    step = jax.jit(lambda *args: run_train_step(*args, implementation=implementation, **options))
    results = step(params, state, x, dy)
    expected = batch_norm(params, state, x, dy, **options)
    assert_trees_close(results, {name: getattr(expected, name) for name in results}, tolerance)
    return results
