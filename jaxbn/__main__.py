"""`python -m jaxbn` verifies the gradients on the default device, and exits with 1 on mismatch."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxbn


def run_gradient_checks() -> Iterator[jaxbn.GradientReport]:
    rng = np.random.default_rng(0)
    padding_mask = np.arange(12) < rng.integers(2, 13, (8, 1))
    cases: list[tuple[tuple[int, ...], Any, float, dict[str, Any]]] = [
        ((60, 100), jnp.float32, 0, {}),
        ((8, 7, 7, 16), jnp.float32, 10_000, {}),
        ((8, 16, 7, 7), jnp.bfloat16, 1, {"axis": 1}),
        ((8, 12, 5), jnp.float32, 1, {"mask": padding_mask}),
        ((30, 4), jnp.float32, 1, {"renorm": jaxbn.Renorm(), "state": jaxbn.init(4)[1]}),
    ]
    for shape, dtype, mean, options in cases:
        channels = shape[options.get("axis", -1)]
        params = jaxbn.Params(*jnp.asarray(rng.normal(size=(2, channels)), jnp.float32))
        x = jnp.asarray(rng.normal(mean, 2, shape), dtype)
        yield jaxbn.check_gradients(params, x, **options)


def main() -> int:
    failure_count = 0
    for report in run_gradient_checks():
        print(report, end="\n\n")
        failure_count += not report.passed
    print(
        f"{failure_count} of the checks failed." if failure_count else "All gradient checks passed."
    )
    return 1 if failure_count else 0


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m jaxbn", description=__doc__).parse_args()
    sys.exit(main())
