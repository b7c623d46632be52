"""The README's figure, from the saved results of `networks`."""

import argparse
import json

from .. import InputError, _report

VARIANTS = ("Converted", "Fused", "PyTorch")
TABLES = ("Training, float32", "Inference, float32")


def run_suite(args: argparse.Namespace) -> _report.ExperimentOutput:
    path = args.out / "benchmark-networks.json"
    saved_tables = json.loads(path.read_bytes())["networks"] if path.exists() else {}
    figure, subplots = _report.create_subplots("", *TABLES, height=4.6)
    results = {}
    for axes, table in zip(subplots, TABLES, strict=True):
        if (rows := saved_tables.get(table)) is None:
            raise InputError(f"{path} has no table {table!r}. Run `benchmark networks` first.")
        speedups = [{name: row[name] for name in VARIANTS if name in row} for row in rows.values()]
        _report.plot_ratio_bars(axes, list(rows), speedups, "Speed relative to Flax")
        results[table] = dict(zip(rows, speedups, strict=True))
    return _report.ExperimentOutput("speed", results, figure)
