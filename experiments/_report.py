"""Shared formatting for figures and printed tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which color-blind readers can tell apart.
COLORS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#666666")


class ExperimentOutput(NamedTuple):
    file_stem: str  # The name of the JSON and PNG files, without a suffix.
    results: dict[str, Any]
    figure: Figure


def create_subplots(
    title: str, *subplot_titles: str, width: float = 4.0, height: float = 3.6, row_count: int = 1
) -> tuple[Figure, list[Axes]]:
    """Returns a figure and one `Axes` per subplot title. Sizes are in inches per subplot."""
    figure = Figure(
        (width * len(subplot_titles) / row_count, height * row_count), layout="constrained"
    )
    figure.suptitle(title)
    subplots = list(
        figure.subplots(row_count, len(subplot_titles) // row_count, squeeze=False).flat
    )
    for axes, subplot_title in zip(subplots, subplot_titles, strict=True):
        axes.set_title(subplot_title, fontsize=10)
        axes.set_prop_cycle(color=COLORS)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, subplots


def plot_curves(
    axes: Axes, x: Any, runs: dict[str, Any], marker: str = "", **axes_properties: Any
) -> None:
    """Plots each run's mean over seeds (axis 0), with a band from the minimum to the maximum."""
    for name, values in runs.items():
        (line,) = axes.plot(x, np.mean(values, 0), marker=marker, markersize=4, label=name)
        low, high = np.min(values, 0), np.max(values, 0)
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set(**axes_properties)
    axes.legend(frameon=False, fontsize=9)


def plot_ratio_bars(
    axes: Any, names: Sequence[str], rows: Sequence[dict[str, float]], xlabel: str
) -> None:
    """Plots a group of bars per name, one per ratio in its row, from 1 on a logarithmic axis."""
    height = 0.8 / len(rows[0])
    for index, key in enumerate(rows[0]):
        positions = np.arange(len(rows)) + (index + 0.5) * height - 0.4
        axes.barh(positions, [row[key] - 1 for row in rows], height, left=1, label=key)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(rows)), names)
    axes.set(xlabel=xlabel, ylim=(len(rows) - 0.5, -0.5))
    axes.legend(frameon=False, fontsize=9)


def format_mean_std(values: Any, decimals: int = 1) -> str:
    """Formats the mean ± the sample standard deviation over seeds."""
    mean = f"{np.mean(values):.{decimals}f}"
    return f"{mean} ± {np.std(values, ddof=1):.{decimals}f}" if len(values) > 1 else mean


def print_table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> None:
    """Prints a Markdown table with aligned columns."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")


def print_mean_std_table(
    corner_label: str, columns: Sequence[object], runs: dict[str, Any], decimals: int = 1
) -> None:
    """Prints one row per entry of `runs`, whose values have shape `(seeds, columns)`."""
    rows = [
        [name, *(format_mean_std(column, decimals) for column in np.transpose(values))]
        for name, values in runs.items()
    ]
    print_table([corner_label, *columns], rows)


def make_file_stem(experiment: str, dataset: str) -> str:
    """Includes `dataset` in the name, so that runs on different data do not overwrite results."""
    return experiment if experiment == dataset else f"{experiment}-{dataset}"
