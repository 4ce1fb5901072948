"""Takes the measurements of one machine, and prints them as JSON: {row: {column: [one value per run]}}.

measure.py host | guest [ROW...]

Within a row the columns take turns, so that a change in the machine's mood reaches all of them.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

RUNS = int(os.environ.get("RUNS", "5"))
BUILT = Path(__file__).resolve().parent.parent / "target"
RSOCK = [str(BUILT / "release/rsock"), "run"]
PORT = 7400
# A round is run again, up to so many times in all, if a hypervisor took this share of the cores' time.
TRIES, STOLEN = 4, 0.03

Row = dict[str, Callable[[], dict[str, float]]]


def output(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout


def figures(text: str) -> dict[str, float]:
    words = text.split()
    return {name: float(value) for name, value in zip(words[::2], words[1::2], strict=True)}


def rate(pattern: str, text: str) -> dict[str, float]:
    found = re.search(pattern, text, re.MULTILINE)
    if not found:
        raise ValueError(f"no {pattern} in: {text}")
    return {"rate": float(found[1])}


def program(name: str, launcher: list[str], *arguments: object) -> dict[str, float]:
    command = [*launcher, BUILT / "bench" / name, *arguments]
    try:
        return figures(output(*command))
    except subprocess.TimeoutExpired:
        # Stock loses a connection now and then. Nothing else gets a second try.
        if not any("librspreload" in word for word in launcher):
            raise
        return figures(output(*command))


def crowd(launcher: list[str]) -> dict[str, float]:
    command = [*launcher, str(BUILT / "bench/pairs"), "trips", "127.0.0.1", "2", "-1", "-1"]
    pairs = [subprocess.Popen(["taskset", "-c", "0,1", *command], stdout=subprocess.PIPE, text=True) for _ in range(8)]
    return {"rate": sum(figures(pair.communicate()[0])["rate"] for pair in pairs)}


def loopback_packets() -> int:
    return int(rate(r"^ *lo: *\d+ +(\d+)", Path("/proc/net/dev").read_text())["rate"])


@contextmanager
def serving(*command: object) -> Iterator[None]:
    server = subprocess.Popen(["taskset", "-c", "0", *map(str, command)], stdout=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", PORT)) == 0:
                    break
            time.sleep(0.05)
        time.sleep(0.3)
        yield
    finally:
        server.terminate()
        server.wait()


def load(launcher: list[str], pattern: str, *command: object) -> dict[str, float]:
    """Runs a client. Under rsock, loopback must carry far fewer packets than it makes requests in a second."""
    before = loopback_packets()
    result = rate(pattern, output("taskset", "-c", "1", *launcher, *command))
    if launcher and loopback_packets() - before > result["rate"] / 4:
        raise RuntimeError(f"{command[0]} stayed on TCP")
    return result


def redis(launcher: list[str], folder: Path, clients: int) -> dict[str, float]:
    requests = (15_000 if clients == 1 else 100_000) * (15 if launcher else 1)
    with serving(*launcher, "redis-server", "--bind", "127.0.0.1", "--port", PORT, "--save", "", "--dir", folder):
        client = ["redis-benchmark", "-p", PORT, "-c", clients, "-n", requests, "-t", "get", "--csv"]
        return load(launcher, r'^"GET","([\d.]+)"', *client)


def nginx(launcher: list[str], folder: Path) -> dict[str, float]:
    (folder / "page").write_text("x" * 612)
    site = f"server {{ listen 127.0.0.1:{PORT}; root {folder}; }}"
    http = f"access_log off; keepalive_requests 100000000; open_file_cache max=10; {site}"
    (folder / "conf").write_text(f"daemon off; pid pid; error_log log; events {{}} http {{ {http} }}")
    with serving(*launcher, "nginx", "-p", folder, "-e", "stderr", "-c", "conf"):
        client = ["wrk", "-t", 1, "-c", 10, "-d", 2, f"http://127.0.0.1:{PORT}/page"]
        return load(launcher, r"^Requests/sec: *([\d.]+)", *client)


def postgres(launcher: list[str], folder: Path) -> dict[str, float]:
    tools, data = max(Path("/usr/lib/postgresql").glob("*/bin")), folder / "db"
    user = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"] if os.geteuid() == 0 else []
    client = [tools / "pgbench", "-h", "127.0.0.1", "-p", PORT, "-U", "postgres", "postgres"]
    if is_new := not data.exists():
        data.mkdir(0o700)
        if user:
            shutil.chown(data, "postgres")
        output(*user, "env", "-C", folder, tools / "initdb", data, "-U", "postgres", "-A", "trust", "--no-sync")
    # The server's user may not be able to read the build folder.
    preload = [f"LD_PRELOAD={shutil.copy(BUILT / 'release/librsock_preload.so', folder)}"] if launcher else []
    options = ["-h", "127.0.0.1", "-p", PORT, "-k", "", "-c", "log_min_messages=panic"]
    with serving(*user, "env", "-C", folder, *preload, tools / "postgres", "-D", data, *options):
        if is_new:
            output(*client, "-i", "-q")
        return load(launcher, r"^tps = ([\d.]+)", *client, "-S", "-n", "-T", 2)


def host_rows(folder: Path) -> dict[str, Row]:
    def both(measure: Callable[[list[str]], dict[str, float]], proof: str = "") -> Row:
        return {"tcp": partial(measure, []), "rsock": partial(measure, ["env", f"FAST_PATH={proof}", *RSOCK, "--"])}

    def pairs(test: str, client_cpu: int = 1, idle: int = 0) -> Row:
        return both(lambda launcher: program("pairs", launcher, test, "127.0.0.1", 1, 0, client_cpu, idle), "lane")

    def limit(test: str) -> Row:
        return {"limit": partial(program, "limit", [], test, 1, 0, 1)}

    return {
        "trips": pairs("trips") | limit("trips"),
        "epoll-500": pairs("epoll", idle=500),
        "epoll-10000": pairs("epoll", idle=10_000),
        "small": pairs("small"),
        "nagle": pairs("nagle"),
        "large": pairs("large") | limit("large"),
        "connects": pairs("connects"),
        "redis-1": both(lambda launcher: redis(launcher, folder, 1)),
        "redis-50": both(lambda launcher: redis(launcher, folder, 50)),
        "nginx": both(lambda launcher: nginx(launcher, folder)),
        "postgres": both(lambda launcher: postgres(launcher, folder)),
        "one-core": pairs("trips", client_cpu=0),
        "crowd": both(crowd, "lane"),
        "steps": {"rsock": pairs("steps")["rsock"]},
        "overhead": {
            "call": partial(program, "overhead", [*RSOCK, "--"], "calls"),
            "start": partial(program, "overhead", [], "start", BUILT / "release/librsock_preload.so"),
        },
    }


def perftest(tool: str, size: int, count: int, figure: str, tries: int = 3) -> dict[str, float]:
    command = [tool, "-R", "-F", "-s", str(size), "-n", str(count), f"--output={figure}"]
    with subprocess.Popen(["timeout", "100", "taskset", "-c", "0", *command], stdout=subprocess.DEVNULL) as server:
        while "LISTEN" not in output("rdma", "resource", "show", "cm_id") and server.poll() is None:
            time.sleep(0.1)
        try:
            value = float(output("taskset", "-c", "1", *command, "192.0.2.1").split()[-1])
        except subprocess.CalledProcessError:
            # Its client can make its second connection before its server listens for that.
            server.terminate()
            server.wait()
            if tries == 1:
                raise
            return perftest(tool, size, count, figure, tries - 1)
    # Half a round trip in microseconds, or millions of messages a second.
    return {"rate": 1e6 / (2 * value) if figure == "latency" else value * 1e6}


def guest_rows() -> dict[str, Row]:
    stock, ours = next(Path("/usr/lib").glob("*/rsocket/librspreload.so")), BUILT / "release/librsock_preload.so"
    kinds = {
        "stock": (stock, ["FAST_PATH=native"]),
        "native": (ours, ["FAST_PATH=native", "RSOCK_TRANSPORT=rsocket", "RSOCK_STRICT=1"]),
        "anchored": (ours, ["FAST_PATH=lane", "RSOCK_TRANSPORT=rdma", "RSOCK_TRUST=192.0.2.0/24"]),
    }

    def pairs(test: str, idle: int = 0, beside: object = "") -> Row:
        arguments = (test, "192.0.2.1", 1, 0, 1, idle)
        return {
            kind: partial(program, "pairs", ["env", f"LD_PRELOAD={beside} {library}", *settings], *arguments)
            for kind, (library, settings) in kinds.items()
        }

    counts = BUILT / "bench/counts.so"
    return {
        "trips": pairs("trips") | {"verbs": partial(perftest, "ib_write_lat", 64, 2000, "latency")},
        "small": pairs("small") | {"verbs": partial(perftest, "ib_write_bw", 64, 10_000, "message_rate")},
        "large": pairs("large") | {"verbs": partial(perftest, "ib_write_bw", 65536, 1000, "message_rate")},
        "connects": pairs("connects"),
        "idle": pairs("idle", idle=4),
        "steps": pairs("steps"),
        **{f"count-{test}": pairs(test, beside=counts) for test in ("trips", "small", "large")},
    }


def stolen_seconds() -> float:
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def one_round(row: Row) -> dict[str, dict[str, float]]:
    """The first round that had the cores, or else the one that was least disturbed. Its figures have no say."""
    rounds = []
    for _ in range(TRIES):
        start, stolen = time.monotonic(), stolen_seconds()
        result = {column: measure() for column, measure in row.items()}
        rounds.append(((stolen_seconds() - stolen) / (time.monotonic() - start) / (os.cpu_count() or 1), result))
        if rounds[-1][0] < STOLEN:
            break
    return min(rounds, key=lambda each: each[0])[1]


def main() -> None:
    results: dict[str, dict[str, list[dict[str, float]]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        for name, row in (host_rows(Path(folder)) if sys.argv[1] == "host" else guest_rows()).items():
            if name not in (sys.argv[2:] or [name]):
                continue
            results[name] = {column: [] for column in row}
            # Counts hardly vary.
            for _ in range(1 if name.startswith(("count", "idle", "steps")) else RUNS):
                for column, result in one_round(row).items():
                    results[name][column].append(result)
            print(name, results[name], file=sys.stderr)
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
