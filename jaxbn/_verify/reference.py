"""Algorithm 1 in float64, with no optimizations: the reference for `check_gradients`."""

from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._core.types import Params, Renorm, State

Results = dict[str, np.ndarray]


@jax.tree_util.register_pytree_node_class
class Reference:
    """One training step in float64. Its per-channel arrays have x's rank."""

    def __init__(
        self,
        params: Params,
        x: Array,
        *,
        state: State,
        mask: Array | None,
        axes: tuple[int, ...],
        epsilon: float,
        renorm: Renorm | None,
        momentum: float,
    ) -> None:
        def expand_vector(vector: Array | np.ndarray | None, default: float = 0.0) -> np.ndarray:
            vector = np.full(state.mean.shape, default) if vector is None else vector
            return np.expand_dims(np.asarray(vector, np.float64), axes)

        self.axes, self.epsilon = axes, float(epsilon)
        self.valid = np.broadcast_to(True if mask is None else np.asarray(mask), x.shape)
        self.count = self.sum_channels(self.valid)
        self.batch_weight = np.where(self.count >= 2, 1, (1 - momentum) * self.count)
        values = np.asarray(x, np.float64)
        self.output_mask = self.valid | np.isfinite(values)
        # Batch norm is shift-invariant, and centered values make finite differences more precise.
        maximum = values.max(axes, where=self.valid, initial=-np.inf, keepdims=True)
        pivot = np.where(self.count >= 2, maximum, expand_vector(state.mean))
        self.running = expand_vector(state.mean) - pivot, expand_vector(state.var)
        self.inputs: Results = {
            "dx": np.where(self.output_mask, values - pivot, 0),
            "dscale": expand_vector(params.scale, 1.0),
            "dbias": expand_vector(params.bias),
        }
        mean, self.std = self.compute_mean_and_std(np, self.inputs["dx"])
        self.x_hat = np.where(self.output_mask, (self.inputs["dx"] - mean) / self.std, 0)
        self.r, self.d = np.ones_like(mean), np.zeros_like(mean)
        if renorm is not None:  # No gradient flows through r and d.
            r_max, d_max = (float(np.asarray(limit)) for limit in renorm)
            sigma = np.sqrt(self.running[1] + self.epsilon)
            self.r = np.clip(self.std / sigma, 1 / r_max, r_max)
            self.d = np.clip((mean - self.running[0]) / sigma, -d_max, d_max)
            self.r, self.d = np.where(self.count >= 2, self.r, 1), self.d * (self.count >= 2)

    def tree_flatten(self) -> tuple[tuple[dict[str, Any]], tuple[int, ...]]:
        """As a pytree argument, all references of one shape share one compiled program."""
        return ({name: value for name, value in vars(self).items() if name != "axes"},), self.axes

    @classmethod
    def tree_unflatten(cls, axes: tuple[int, ...], children: tuple[dict[str, Any]]) -> Self:
        reference = cls.__new__(cls)
        vars(reference).update(children[0], axes=axes)
        return reference

    def sum_channels(self, values: Any) -> Any:
        return values.sum(self.axes, keepdims=True)

    def compute_mean_and_std(self, xp: ModuleType, x: Any) -> tuple[Any, Any]:
        """Returns μ and σ. Channels with fewer than two values blend in the running statistics."""
        m, a = xp.maximum(self.count, 1), self.batch_weight
        running_mean, running_var = self.running
        mean = a * self.sum_channels(xp.where(self.valid, x, 0)) / m + (1 - a) * running_mean
        var = a * self.sum_channels(xp.where(self.valid, x - mean, 0) ** 2) / m
        var += (1 - a) * (running_var + (running_mean - mean) ** 2)
        return mean, xp.sqrt(var + self.epsilon)

    def forward(self, xp: ModuleType, inputs: dict[str, Any]) -> Any:
        """Returns y, computed with `xp`. `inputs` is keyed by the name of each input's gradient."""
        x, scale, bias = inputs["dx"], inputs["dscale"], inputs["dbias"]
        mean, std = self.compute_mean_and_std(xp, x)
        x_hat = (x - mean) / std * self.r + self.d
        return xp.where(self.output_mask, scale * x_hat + bias, 0)

    def make_cotangent(self) -> np.ndarray:
        """Returns a default `dy`. With noise alone, the ∂μ and ∂σ² terms would be negligible."""
        noise = np.random.default_rng(0).standard_normal(self.valid.shape)
        return np.where(self.valid, noise + 1 + np.clip(self.x_hat, -3, 3), 0)

    @jax.jit
    def differentiate(self, cotangent: np.ndarray) -> dict[str, Array]:
        y, pullback = jax.vjp(lambda inputs: self.forward(jnp, inputs), self.inputs)
        return {"y": y, **pullback(cotangent)[0]}

    def compute_expected(self, dy: Array) -> tuple[Results, Results]:
        """Returns y and its gradients by autodiff, and the scale that normalizes each error."""
        cotangent = np.asarray(dy, np.float64)
        with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
            results = jax.tree.map(np.asarray, self.differentiate(cotangent))

        def compute_max_abs(values: np.ndarray) -> np.ndarray:
            return abs(values).max(self.axes, keepdims=True)

        effective_scale = abs(self.inputs["dscale"]) * self.r
        return results, {
            "y": np.maximum(
                abs(results["y"]), effective_scale * (1 + abs(self.d)) + abs(self.inputs["dbias"])
            ),
            "dx": np.maximum(
                compute_max_abs(results["dx"]),
                effective_scale / self.std * compute_max_abs(cotangent),
            ),
            "dscale": self.sum_channels(abs(cotangent) * (abs(self.x_hat) * self.r + abs(self.d))),
            "dbias": self.sum_channels(abs(cotangent)),
        }

    def compute_finite_difference(
        self, name: str, dy: Array, gradients: Results, error_scales: Results
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns per-channel directional derivatives: `(numerical, analytical, error_scale)`.

        The random direction perturbs every element, so four evaluations suffice for any input size.
        """
        direction = np.random.default_rng(1).standard_normal(self.inputs[name].shape)
        # y is linear in γ and β, so a large step is exact for them.
        direction *= 1e-3 * self.std if name == "dx" else 1.0

        def evaluate_perturbed(steps: int) -> np.ndarray:
            return self.forward(np, {**self.inputs, name: self.inputs[name] + steps * direction})

        change = (
            8 * (evaluate_perturbed(1) - evaluate_perturbed(-1))
            - (evaluate_perturbed(2) - evaluate_perturbed(-2))
        ) / 12
        numerical = self.sum_channels(np.asarray(dy, np.float64) * change)
        # Rounding error in y limits the resolution of a finite difference.
        resolution = 1e-7 * self.sum_channels(
            abs(np.asarray(dy, np.float64)) * (error_scales["y"] + 1)
        )
        error_scale = error_scales[name] * np.sqrt(self.sum_channels(direction**2)) + resolution
        return numerical, self.sum_channels(gradients[name] * direction), error_scale
