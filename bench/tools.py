"""The rows about the Rust API and `rsock bench`: tokio on a lane, and whether the benchmark agrees with iperf3."""

import json
import subprocess
from functools import partial

from commands import BUILT, RSOCK, Figures, Row, figures, output
from host import PORT, serving

ECHO = BUILT / "release/examples/tokio_echo"
SECONDS = 2


def tokio(is_plain: bool, trips: int, connections: int) -> Figures:
    launcher = ["env", "PLAIN=1"] if is_plain else []
    address = f"127.0.0.1:{PORT}"
    with serving(*launcher, ECHO, "serve", address):
        result = figures(output("taskset", "-c", 1, *launcher, ECHO, "call", address, trips, connections))
    if not is_plain and result["fast_share"] < 0.95:
        raise RuntimeError("the echo stayed on TCP")
    return result


def iperf3(streams: int) -> Figures:
    server = [*RSOCK, "iperf3", "-s", "-1", "-B", "127.0.0.1", "-p", str(PORT), "--forceflush"]
    with subprocess.Popen(server, stdout=subprocess.PIPE, text=True) as running:
        try:
            next(line for line in running.stdout or [] if "listening" in line)
            client = ["iperf3", "-c", "127.0.0.1", "-p", PORT, "-P", streams, "-l", "64K", "-t", SECONDS, "-O", 1, "-J"]
            return {"rate": json.loads(output(*RSOCK, *client))["end"]["sum_received"]["bits_per_second"] / 1e9}
        finally:
            running.kill()


def bench(streams: int) -> Figures:
    flags = ["-t", "auto", "--test", "throughput", "-P", streams, "--seconds", SECONDS, "-O", 1, "--json"]
    test = json.loads(output(RSOCK[0], "bench", "--local", "127.0.0.1", *flags))["results"][0]["tests"][0]
    if test["path"]["name"] != "shm":
        raise RuntimeError("the benchmark stayed on TCP")
    return {"rate": test["gbit_per_second"]}


def rows() -> dict[str, Row]:
    def echo(trips: int, connections: int) -> Row:
        return {"tcp": partial(tokio, True, trips, connections), "rsock": partial(tokio, False, 5 * trips, connections)}

    agreement: dict[str, Row] = {
        f"streams-{count}": {"iperf3": partial(iperf3, count), "bench": partial(bench, count)} for count in (1, 4)
    }
    return {"tokio-1": echo(30_000, 1), "tokio-50": echo(2_000, 50)} | agreement
