"""Takes the measurements of one part of the benchmark.

measure.py host | everyday | memory | tools | guest FILE [ROW...]

FILE is rewritten after each row, as JSON: {row: {column: [the figures of each run, or null if it failed]}}.
A failure does not stop the other measurements, but makes the exit status 1.

Within a row the columns take turns, so that a change in the machine's mood reaches all of them.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path

from commands import Figures, Row

RUNS = int(os.environ.get("RUNS", "5"))
# Each part is a module with a function `rows`.
PARTS = ("host", "everyday", "memory", "tools", "guest")
# A round is run again, up to so many times in all, if a hypervisor took this share of the cores' time.
TRIES, STOLEN = 4, 0.03

Round = dict[str, Figures | None]


def stolen_seconds() -> float:
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def attempt(name: str, row: Row, column: str) -> Figures | None:
    try:
        return row[column]()
    except Exception as error:
        print(f"FAILED: {name}, {column}: {error!r}", file=sys.stderr)
        return None


def one_round(name: str, row: Row, tries: int) -> Round:
    """Returns the first round that had the cores, or else the least disturbed one, whatever its figures are."""
    rounds = []
    for _ in range(tries):
        start, stolen = time.monotonic(), stolen_seconds()
        result = {column: attempt(name, row, column) for column in row}
        # Repeating a round must not hide a failure.
        if None in result.values():
            return result
        rounds.append(((stolen_seconds() - stolen) / (time.monotonic() - start) / (os.cpu_count() or 1), result))
        if rounds[-1][0] < STOLEN:
            break
    return min(rounds, key=lambda each: each[0])[1]


def measure(name: str, row: Row, is_timed: bool) -> dict[str, list[Figures | None]]:
    """A row that counts instead of timing runs once. A column that has failed sits out the remaining rounds."""
    runs: dict[str, list[Figures | None]] = {column: [] for column in row}
    for _ in range(RUNS if is_timed else 1):
        working = {column: row[column] for column in row if None not in runs[column]}
        result = one_round(name, working, TRIES if is_timed else 1)
        for column in row:
            runs[column].append(result.get(column))
    return runs


def main() -> None:
    if len(sys.argv) < 3 or sys.argv[1] not in PARTS:
        sys.exit(__doc__)
    part, file, *chosen = sys.argv[1:]
    rows: dict[str, Row] = importlib.import_module(part).rows()
    if unknown := [name for name in chosen if name not in rows]:
        sys.exit(f"There is no row {unknown[0]}. The rows are: {', '.join(rows)}")
    results = {}
    for name in chosen or rows:
        is_timed = part != "memory" and not name.startswith(("count", "idle", "steps"))
        results[name] = measure(name, rows[name], is_timed)
        print(name, results[name], file=sys.stderr)
        Path(file).write_text(json.dumps(results))
    sys.exit(any(None in runs for row in results.values() for runs in row.values()))


if __name__ == "__main__":
    main()
