"""The rows of everyday traffic: everyday.c with default settings, on TCP and under rsock."""

import itertools
from functools import partial
from typing import NamedTuple

from commands import RSOCK, Figures, Row, loopback_counters, program

MIB = 1 << 20
# No workload's 99th percentile may be above this multiple of TCP's.
MOST_P99 = 1.5


class Workload(NamedTuple):
    title: str
    # The options of everyday.c.
    options: str
    # The targets are multiples of TCP's figures. The defaults are the limits that every workload must keep.
    least_rate: float = 0.95
    most_cpu: float = 1.1
    is_on_one_core: bool = False
    seconds: float = 1


WORKLOADS = {
    "every-100us": Workload("A request every 100 µs", "-g 100", 1.0, 0.9),
    "every-1ms": Workload("A request every 1 ms", "-g 1000", 0.98, 0.85),
    # One second would give only 50 samples.
    "every-20ms": Workload("A request every 20 ms", "-g 20000", seconds=3),
    "epoll": Workload("A request every 1 ms, server in epoll", "-g 1000 -e"),
    "one-core-1ms": Workload("A request every 1 ms, on one core", "-g 1000", is_on_one_core=True),
    "32-pairs": Workload("32 pairs, a request every 2 ms", "-p 32 -g 2000", 0.98, 0.85),
    "work": Workload("The server works for 200 µs", "-w 200", 1.0, 1.0),
    "16-pairs": Workload("16 pairs, 100 µs of work", "-p 16 -w 100", 1.0, 1.0),
    "2-requests": Workload("2 requests a connection", "-n 2", 0.95, 1.1),
    "9-requests": Workload("9 requests a connection", "-n 9"),
    "17-requests": Workload("17 requests a connection", "-n 17"),
    "20-requests": Workload("20 requests a connection", "-n 20", 2.0, 0.7),
    "one-core-20": Workload("20 requests a connection, on one core", "-n 20", is_on_one_core=True),
    "fork": Workload("20 requests a connection, a fork for each", "-n 20 -f"),
    "50-requests": Workload("50 requests a connection", "-n 50", 4.0, 0.5),
    "200-requests": Workload("200 requests a connection", "-n 200", 8.0, 0.3),
    "one-reply": Workload("One 1 MiB reply a connection", f"-n 1 -r {MIB}", 1.5, 0.8),
    "one-upload": Workload("One 1 MiB upload a connection", f"-n 1 -q {MIB}"),
    "replies": Workload("1 MiB replies", f"-r {MIB}", 2.5, 0.5),
    "8-pairs": Workload("8 pairs, 1 MiB replies", f"-p 8 -r {MIB}", 2.0, 0.5),
    "sendfile": Workload("1 MiB replies by sendfile", f"-r {MIB} -s", 1.0, 1.05),
}

# Each run has ports of its own, below the ephemeral range, so that it meets no earlier run's TIME_WAIT sockets.
first_ports = itertools.cycle(range(10_000, 30_000, 64))


def run(workload: Workload, launcher: list[str]) -> Figures:
    """Adds the figure `loopback`: the bytes that the loopback device carried for each request, with headers."""
    cores = ["taskset", "-c", "0"] if workload.is_on_one_core else []
    arguments = [*workload.options.split(), "127.0.0.1", next(first_ports), workload.seconds]
    before = loopback_counters().bytes
    result = program("everyday", [*cores, *launcher], *arguments)
    return result | {"loopback": (loopback_counters().bytes - before) / result["requests"]}


def rows() -> dict[str, Row]:
    return {
        name: {"tcp": partial(run, workload, []), "rsock": partial(run, workload, RSOCK)}
        for name, workload in WORKLOADS.items()
    }
