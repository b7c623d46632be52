"""Runs PyTorch in a subprocess, so that it shares no threads or GPU memory with JAX."""

import contextlib
import importlib.util
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any, NamedTuple

import jax


class TorchProcess(NamedTuple):
    executor: Executor

    def prepare_case(self, case_type: str, *case: Any) -> Any:
        """Builds a `"layer"` or `"network"` step for `time_steps`, and returns its outputs."""
        return self._call_worker(f"prepare_{case_type}", *case)

    def time_steps(self, device_time: bool = False) -> list[float]:
        """Returns the milliseconds of several calls of the prepared step, as `make_timer` does."""
        return self._call_worker("time_steps", device_time)

    def profile_kernels(self) -> list[float]:
        """Returns the milliseconds of each GPU kernel in one call of the prepared step."""
        return self._call_worker("profile_kernels")

    def _call_worker(self, function_name: str, *args: Any) -> Any:
        use_gpu = jax.default_backend() == "gpu"
        return self.executor.submit(_dispatch_call, function_name, use_gpu, *args).result()


@contextlib.contextmanager
def start_torch_process() -> Iterator[TorchProcess | None]:
    """Yields `None` if PyTorch is not installed, or if JAX runs on a TPU."""
    has_torch = importlib.util.find_spec("torch") and jax.default_backend() != "tpu"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield TorchProcess(executor) if has_torch else None


def _dispatch_call(function_name: str, *args: Any) -> Any:
    from . import _torch_worker  # It imports PyTorch, which only the subprocess may load.

    return getattr(_torch_worker, function_name)(*args)
