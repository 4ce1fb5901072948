"""The rows that compare libraries on the Soft-RoCE device of a guest."""

import subprocess
import time
from functools import partial
from pathlib import Path

import smc
from commands import BUILT, PRELOAD, Figures, Row, output, program

ADDRESS = "192.0.2.1"


def perftest(tool: str, size: int, count: int, figure: str, tries: int = 3) -> Figures:
    command = [tool, "-R", "-F", "-s", str(size), "-n", str(count), f"--output={figure}"]
    with subprocess.Popen(["timeout", "100", "taskset", "-c", "0", *command], stdout=subprocess.DEVNULL) as server:
        while "LISTEN" not in output("rdma", "resource", "show", "cm_id") and server.poll() is None:
            time.sleep(0.1)
        try:
            value = float(output("taskset", "-c", "1", *command, ADDRESS).split()[-1])
        except subprocess.CalledProcessError:
            # Its client can make its second connection before its server listens for that.
            server.terminate()
            server.wait()
            if tries == 1:
                raise
            return perftest(tool, size, count, figure, tries - 1)
    # Half a round trip in microseconds, or millions of messages a second.
    return {"rate": 1e6 / (2 * value) if figure == "latency" else value * 1e6}


def rows() -> dict[str, Row]:
    stock = next(Path("/usr/lib").glob("*/rsocket/librspreload.so"))
    kinds = {
        "stock": (stock, ["FAST_PATH=native"]),
        "native": (PRELOAD, ["FAST_PATH=native", "RSOCK_TRANSPORT=rsocket", "RSOCK_STRICT=1"]),
        "anchored": (PRELOAD, ["FAST_PATH=lane", "RSOCK_TRANSPORT=rdma", "RSOCK_TRUST=192.0.2.0/24"]),
    }

    def pairs(test: str, idle: int = 0, beside: object = "") -> Row:
        arguments = (test, ADDRESS, 1, 0, 1, idle)
        return {
            kind: partial(program, "pairs", ["env", f"LD_PRELOAD={beside} {library}", *settings], *arguments)
            for kind, (library, settings) in kinds.items()
        }

    def rates(test: str) -> Row:
        return pairs(test) | ({"smc": partial(smc.pairs, test, ADDRESS, 1)} if smc.works_on_this_kernel() else {})

    counts = BUILT / "bench/counts.so"
    return {
        "trips": rates("trips") | {"verbs": partial(perftest, "ib_write_lat", 64, 2000, "latency")},
        "small": rates("small") | {"verbs": partial(perftest, "ib_write_bw", 64, 10_000, "message_rate")},
        "large": rates("large") | {"verbs": partial(perftest, "ib_write_bw", 65536, 1000, "message_rate")},
        "connects": rates("connects"),
        "short": {
            "tcp": partial(program, "pairs", [], "short", ADDRESS, 1, 0, 1),
            "anchored": pairs("short")["anchored"],
        },
        "idle": pairs("idle", idle=4),
        "steps": pairs("steps"),
        **{f"count-{test}": pairs(test, beside=counts) for test in ("trips", "small", "large")},
    }
