"""Timing utilities. Compared functions are interleaved, so that machine noise affects each one."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

Timer = Callable[[], list[float]]  # Makes several calls, and returns each one's milliseconds.


def prefault_heap() -> None:
    """Touches and frees 3 GB, which the allocator keeps, so that no timed call grows the heap."""
    np.ones(3 * 10**9, np.uint8)


def measure_wall_time(function: Callable[[], object]) -> list[float]:
    """Returns the milliseconds of repeated calls, within a budget of about 100 ms."""
    times: list[float] = []
    while sum(times) < 100 and sum(times[1:]) < 15 and len(times) <= 50:
        start = time.perf_counter()
        function()
        times.append(1e3 * (time.perf_counter() - start))
    return times[1:] or times  # The first call warms the caches, unless it is the only one.


def profile_kernels(program: Callable[..., Any], *args: Any) -> list[float]:
    """Returns the milliseconds of each GPU kernel in one call of the jitted `program`."""
    from jax.experimental.mosaic.gpu import profiler

    measure: Any = profiler.Cupti(finalize=False).measure(program, aggregate=False)
    return [milliseconds for _, milliseconds in measure(*args)[1]]


def make_timer(function: Callable[..., Any], *args: Any, device_time: bool = False) -> Timer:
    """With `device_time=True`, a GPU timer measures kernels only, without host dispatch."""
    if device_time and jax.default_backend() == "gpu":
        return lambda: [sum(profile_kernels(function, *args)) for _ in range(7)]
    return lambda: measure_wall_time(lambda: jax.block_until_ready(function(*args)))


def compare_timers(timers: dict[str, Timer], seconds: float) -> dict[str, float]:
    """Returns each timer's median milliseconds, over `seconds` and at least three rounds."""
    rounds, deadline = [], time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append({name: statistics.median(timer()) for name, timer in timers.items()})
    return {name: statistics.median(round_times[name] for round_times in rounds) for name in timers}


class CompiledProgram(NamedTuple):
    executable: Callable[..., Any]
    compile_seconds: float  # Tracing included.
    megabytes: float  # Arguments, results and temporaries.


def compile_program(function: Callable[..., Any], *args: Any) -> CompiledProgram:
    """Compiles `function`, and records the compile time and the memory requirement."""
    start = time.perf_counter()
    program = jax.jit(function).lower(*args).compile()
    seconds = time.perf_counter() - start
    memory: Any = program.memory_analysis()
    byte_count = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    )
    return CompiledProgram(program, seconds, byte_count / 1e6)
