"""Draws the table of speeds."""

import statistics
from typing import Dict, List

import matplotlib.figure

from benchmarks.contenders.processes import ENGINE
from benchmarks.tables.speed import ratios


def draw(results: Dict[str, Dict[str, List[float]]], path: str) -> None:
    """`results` has each contender's speeds in each round, by workload."""
    others = [name for name in next(iter(results.values())) if name != ENGINE]
    figure = matplotlib.figure.Figure(figsize=(8, 1.2 + 0.2 * len(results) * len(others)), tight_layout=True)
    axes, height = figure.subplots(), 0.8 / len(others)
    for number, name in enumerate(others):
        found = [ratios(speeds, name) for speeds in results.values()]
        medians = [statistics.median(one) for one in found]
        below, above = ([abs(end(one) - median) for one, median in zip(found, medians)] for end in (min, max))
        places = [row + (number + 0.5) * height - 0.4 for row in range(len(results))]
        axes.barh(places, medians, height, xerr=[below, above], error_kw={"linewidth": 0.7}, label=f"against {name}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(yticks=range(len(results)), yticklabels=list(results), xlabel="speed of pipestages (median and range)")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=90)
