"""The functions that `TorchProcess` calls in its subprocess."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]

from . import _torch_builder
from ._timing import measure_wall_time, prefault_heap

torch.backends.cudnn.benchmark = True  # XLA autotunes its convolutions too.
_steps: list[Callable[[], Any]] = []


def prepare_network(use_gpu: bool, *case: Any) -> np.ndarray:
    """Builds the network's step, and returns its logits."""
    prefault_heap()
    _steps[:] = [_torch_builder.make_network_step(*case, device="cuda" if use_gpu else "cpu")]
    return _steps[0]().detach().float().cpu().numpy()


def prepare_layer(use_gpu: bool, arrays: dict[str, np.ndarray], relu: bool) -> list[np.ndarray]:
    """Builds a step for each PyTorch configuration, and returns the first one's `[y, dx]`."""
    _steps.clear()
    torch.compiler.reset()

    def forward_fn(x: Any, scale: Any, bias: Any, mean: Any, var: Any, residual: Any = None) -> Any:
        y = torch.nn.functional.batch_norm(x, mean, var, scale, bias, training=True)
        y = y if residual is None else y + residual
        return y.relu() if relu else y

    def make_step(
        function: Callable[..., Any], dtype: Any, shape: tuple[int, ...]
    ) -> Callable[[], Any]:
        device, channels = "cuda" if use_gpu else "cpu", shape[-1]
        # The view keeps channels last in memory, as in JAX.
        tensors = {key: torch.tensor(array).reshape(shape) for key, array in arrays.items()}
        tensors = {key: tensor.to(device, dtype).movedim(-1, 1) for key, tensor in tensors.items()}
        dy = tensors.pop("dy")
        scale, bias, mean, var = (
            torch.full((channels,), value, device=device) for value in (1.0, 0.0, 0.0, 1.0)
        )
        tensors |= {"scale": scale, "bias": bias}
        trainable = [tensor.requires_grad_() for tensor in tensors.values()]

        def run_step() -> Any:
            y = function(mean=mean, var=var, **tensors)
            return y, torch.autograd.grad(y, trainable, dy)[0]

        return run_step

    # PyTorch's bfloat16 is slow on a GPU, so float16 and `torch.compile` are timed too.
    dtypes = (torch.bfloat16, torch.float16) if use_gpu else (torch.float32,)
    functions = (forward_fn, torch.compile(forward_fn, dynamic=False)) if use_gpu else (forward_fn,)
    # Some shapes are much faster when flattened to `(values, channels)`.
    shapes = dict.fromkeys(
        [arrays["x"].shape, arrays["x"].reshape(-1, arrays["x"].shape[-1]).shape]
    )
    _steps.extend(itertools.starmap(make_step, itertools.product(functions, dtypes, shapes)))
    return [tensor.detach().movedim(1, -1).float().cpu().numpy() for tensor in _steps[0]()]


def time_steps(use_gpu: bool, device_time: bool) -> list[float]:
    """Returns the milliseconds of the fastest prepared step."""

    def time_step(step: Callable[[], Any]) -> list[float]:
        if not use_gpu:
            return measure_wall_time(step)
        if device_time:
            return [sum(_profile_step(step))]
        return measure_wall_time(lambda: (step(), torch.cuda.synchronize()))

    return min(map(time_step, _steps), key=np.median)


def profile_kernels(_use_gpu: bool) -> list[float]:
    return _profile_step(_steps[0])


def _profile_step(step: Callable[[], Any]) -> list[float]:
    """Returns the milliseconds of each GPU kernel in one call, after a warm-up call."""
    step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events: Any = profile.events()
    return [event.device_time_total / 1e3 for event in events if event.device_type.name == "CUDA"]
