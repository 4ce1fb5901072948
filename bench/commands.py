"""Runs the measured programs, and reads the figures that they print."""

import os
import re
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

BUILT = Path(__file__).resolve().parent.parent / "target"
PRELOAD = BUILT / "release/librsock_preload.so"
RSOCK = [str(BUILT / "release/rsock"), "run", "--"]

# The results of one run, by name.
Figures = dict[str, float]
# A row of a table has one measurement for each of its columns.
Row = dict[str, Callable[[], Figures]]


def output(*command: object, timeout: float = 60) -> str:
    """Returns what the command prints. If it takes too long, it is killed together with its children."""
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, process_group=0) as child:
        try:
            text = child.communicate(timeout=timeout)[0]
        except BaseException:
            os.killpg(child.pid, signal.SIGKILL)
            raise
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, words)
    return text


def figures(text: str) -> Figures:
    words = text.split()
    return {name: float(value) for name, value in zip(words[::2], words[1::2], strict=True)}


def number(pattern: str, text: str) -> float:
    found = re.search(pattern, text, re.MULTILINE)
    if not found:
        raise ValueError(f"no {pattern} in: {text}")
    return float(found[1])


class Counters(NamedTuple):
    bytes: int
    packets: int


def loopback_counters() -> Counters:
    """Returns what the loopback device has carried, for all programs in this network namespace."""
    devices = dict(line.strip().split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return Counters(*map(int, devices["lo"].split()[:2]))


def program(name: str, launcher: list[str], *arguments: object) -> Figures:
    """Runs one of this folder's C programs behind the launcher's words."""
    command = [*launcher, BUILT / "bench" / name, *arguments]
    try:
        return figures(output(*command))
    except subprocess.TimeoutExpired:
        # Stock loses a connection now and then. Nothing else gets a second try.
        if not any("librspreload" in word for word in launcher):
            raise
        return figures(output(*command))
