"""Compiles a function for an H100 without a GPU, and counts its kernels and memory traffic.

It needs the `h100` dependency group. It counts only the entry computation, so pass a loop's body,
not the loop. It predicts no times: arithmetic, caches and autotuning are invisible to it.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

H100_TARGET_CONFIG = """
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  memory_bandwidth: 3352320000000 device_memory_size: 84942979072
  driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.10.0"
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
"""

INSTRUCTION_PATTERN = re.compile(r"^\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
OPCODES_WITHOUT_KERNEL = {
    "parameter",
    "constant",
    "bitcast",
    "tuple",
    "get-tuple-element",
    "opt-barrier",
}


class Instruction(NamedTuple):
    shape: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%[\w.-]+", self.arguments)

    @property
    def result_sizes(self) -> list[tuple[int, int]]:
        """The `(element count, bytes per element)` of each result."""
        matches = re.findall(r"[a-z]+?(\d*)\[([\d,]*)\]", self.shape)
        sizes = (math.prod(int(n) for n in dims.split(",") if n) for _, dims in matches)
        return [(n, int(bits or 8) // 8) for n, (bits, _) in zip(sizes, matches, strict=True)]

    @property
    def bytes(self) -> int:
        return sum(map(math.prod, self.result_sizes))


class Kernel(NamedTuple):
    name: str
    bytes: float
    result_shape: str


class Cost(NamedTuple):
    kernels: list[Kernel]

    @property
    def bytes(self) -> float:
        return sum(kernel.bytes for kernel in self.kernels)


def compile_for_h100(function: Callable[..., Any], *args: Any) -> jax.stages.Compiled:
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=_get_h100_sharding()), args
    )
    return jax.jit(function).lower(*shapes).compile()


def estimate_cost(function: Callable[..., Any], *args: Any) -> Cost:
    return Cost(_parse_kernels(compile_for_h100(function, *args).as_text()))


@functools.cache
def _get_h100_sharding() -> jax.sharding.Sharding:
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100_TARGET_CONFIG, topology="1x1x1"
    )
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def parse_computations(hlo: str) -> dict[str, dict[str, Instruction]]:
    computations = {}
    for block in re.findall(r"^(?:ENTRY )?%\S+ \(.*?^}", hlo, re.S | re.M):
        lines = filter(None, map(INSTRUCTION_PATTERN.match, block.splitlines()[1:]))
        computations[block.split()[0]] = {
            match[1]: Instruction(*match.groups("")[1:]) for match in lines
        }
    return computations


def _parse_kernels(hlo: str) -> list[Kernel]:
    computations = parse_computations(hlo)
    entry, kernels = computations["ENTRY"], []
    for name, op in entry.items():
        if op.opcode in OPCODES_WITHOUT_KERNEL:
            continue
        if op.opcode in ("while", "conditional", "call"):
            raise ValueError(f"{name}: the cost model does not support `{op.opcode}`")
        bytes_read = [float(entry[operand].bytes) for operand in op.operands]
        bytes_written = op.bytes
        if op.opcode == "custom-call" and op.result_sizes[-1][1] == 1:
            bytes_written -= op.result_sizes[-1][0]  # Exclude the workspace buffer.
        if op.opcode == "fusion":
            body = computations[re.findall(r"calls=(%[\w.-]+)", op.attributes)[0]]
            for parameter_name, parameter in body.items():
                if parameter.opcode == "parameter":
                    bytes_read[int(parameter.arguments)] *= _compute_read_fraction(
                        body, parameter_name
                    )
        kernels.append(Kernel(name, sum(bytes_read) + bytes_written, op.shape))
    return kernels


def _compute_read_fraction(body: dict[str, Instruction], name: str) -> float:
    """Returns the fraction of value `name` that a fusion reads: below 1 if it only slices it."""
    fraction = 0.0
    for user, op in body.items():
        if name not in op.operands:
            continue
        if op.opcode in ("slice", "dynamic-slice"):
            fraction += op.result_sizes[0][0] / body[name].result_sizes[0][0]
        else:
            fraction += (
                _compute_read_fraction(body, user) if op.opcode in ("bitcast", "convert") else 1
            )
    return min(fraction, 1) or 1
