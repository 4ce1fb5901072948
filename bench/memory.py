"""The rows of memory use, on TCP and under rsock. Each gives the figure `bytes`."""

import sys
from functools import partial
from pathlib import Path

from commands import RSOCK, Figures, Row, figures, output, program


def idle(launcher: list[str], *arguments: object) -> Figures:
    return figures(output(*launcher, sys.executable, Path(__file__).with_name("idle.py"), *arguments, timeout=300))


def address_space(launcher: list[str]) -> Figures:
    return program("pairs", launcher, "space", "127.0.0.1", 0, -1, -1)


def rows() -> dict[str, Row]:
    def after_echo(count: int, size: int, *lane: str) -> Row:
        return {"tcp": partial(idle, [], count, size), "rsock": partial(idle, RSOCK, count, size, *lane)}

    return {
        "1000": after_echo(1000, 200_000),
        "1000-lanes": after_echo(1000, 200_000, "lane"),
        "10000": after_echo(10_000, 65536),
        "10000-lanes": after_echo(10_000, 65536, "lane"),
        "address-space": {
            "tcp": partial(address_space, []),
            "rsock": partial(address_space, ["env", "FAST_PATH=lane", *RSOCK]),
        },
    }
