"""Reads the results of measure.py, and takes their medians.

A figure is the median of its runs, and a ratio is the median of the ratios within each run. Either is NaN if a run
that it needs failed or never took place, so that the runs which happened to work cannot stand in for all.
"""

import json
import math
from collections import defaultdict
from pathlib import Path
from statistics import median

from commands import Figures

# The runs of one row, by column.
Runs = dict[str, list[Figures | None]]
Results = dict[str, Runs]


def load(file: str) -> Results:
    """A row that was not measured has no columns."""
    return defaultdict(dict, json.loads(Path(file).read_text()) if Path(file).exists() else {})


def series(row: Runs, column: str, figure: str) -> list[float]:
    """Returns the figure of each run, or nothing unless every run gave it."""
    runs = row.get(column, [])
    found = [run[figure] for run in runs if run and figure in run]
    return found if len(found) == len(runs) else []


def value(row: Runs, column: str, figure: str = "rate") -> float:
    return median(series(row, column, figure) or [math.nan])


def ratio(row: Runs, column: str, base: str, figure: str = "rate") -> float:
    ours, theirs = series(row, column, figure), series(row, base, figure)
    if not ours or not theirs or 0 in theirs:
        return math.nan
    return median(our / their for our, their in zip(ours, theirs, strict=True))
