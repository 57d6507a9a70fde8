"""Prints results as they go into the docs."""

import itertools
import statistics
from typing import Iterable, Sequence


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median and the range of the rounds' own ratios."""
    ratios = [one / other for one, other in zip(above, below)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In Markdown, each row as soon as it is known."""
    for cells in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(cells) + " |", flush=True)
    print()
