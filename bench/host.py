"""The rows of the best case on one host: pinned processes that talk without a pause.

If BASELINE names another build of librsock_preload.so, each row also runs with that library.
"""

import atexit
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from commands import BUILT, PRELOAD, RSOCK, Figures, Row, figures, loopback_counters, number, output, program

PORT = 7400


def launcher(library: Path | None) -> list[str]:
    """Returns the words that start a command with this library. With one, pairs.c must prove that it used a lane."""
    if not library:
        return []
    return ["env", "FAST_PATH=lane", *(RSOCK if library == PRELOAD else [f"LD_PRELOAD={library}"])]


def pairs(library: Path | None, test: str, client_cpu: int = 1, idle: int = 0) -> Figures:
    return program("pairs", launcher(library), test, "127.0.0.1", 1, 0, client_cpu, idle)


def crowd(library: Path | None) -> Figures:
    command = ["timeout", "60", "taskset", "-c", "0,1", *launcher(library), str(BUILT / "bench/pairs")]
    command += ["trips", "127.0.0.1", "2", "-1", "-1"]
    running = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    printed = [pair.communicate()[0] for pair in running]
    return {"rate": sum(figures(text)["rate"] for text in printed)}


def overhead(library: Path | None) -> Figures:
    call, start = program("overhead", launcher(library), "calls"), program("overhead", [], "start", library)
    return {"call": call["added"], "start": start["added"]}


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
        if server.poll() is not None:
            raise RuntimeError(f"the server ended with status {server.returncode}")
        yield
    finally:
        server.terminate()
        try:
            server.wait(30)
        finally:
            server.kill()


def load(library: Path | None, pattern: str, *command: object, most_packets: float | None = 0.25) -> Figures:
    """Runs a client, and finds its rate by the pattern.

    With a library, loopback may carry at most `most_packets` for each request that the client makes in one second.
    """
    before = loopback_counters().packets
    rate = number(pattern, output("taskset", "-c", "1", *launcher(library), *command))
    if library and most_packets and loopback_counters().packets - before > rate * most_packets:
        raise RuntimeError(f"{command[0]} stayed on TCP")
    return {"rate": rate}


def redis(library: Path | None, folder: Path, clients: int) -> Figures:
    requests = (15_000 if clients == 1 else 100_000) * (15 if library else 1)
    server = ["redis-server", "--bind", "127.0.0.1", "--port", PORT, "--save", "", "--dir", folder]
    with serving(*launcher(library), *server):
        client = ["redis-benchmark", "-p", PORT, "-c", clients, "-n", requests, "-t", "get", "--csv"]
        return load(library, r'^"GET","([\d.]+)"', *client)


def nginx(
    library: Path | None, folder: Path, most_packets: float | None, setting: str = "", header: str = ""
) -> Figures:
    (folder / "page").write_text("x" * 612)
    site = f"server {{ listen 127.0.0.1:{PORT}; root {folder}; }}"
    http = f"access_log off; {setting} open_file_cache max=10; {site}"
    (folder / "conf").write_text(f"daemon off; pid pid; error_log log; events {{}} http {{ {http} }}")
    with serving(*launcher(library), "nginx", "-p", folder, "-e", "stderr", "-c", "conf"):
        client = ["wrk", "-t", 1, "-c", 10, "-d", 2, f"http://127.0.0.1:{PORT}/page"]
        client += ["-H", header] if header else []
        return load(library, r"^Requests/sec: *([\d.]+)", *client, most_packets=most_packets)


def postgres(library: Path | None, folder: Path) -> Figures:
    tools, data = max(Path("/usr/lib/postgresql").glob("*/bin")), folder / "db"
    user = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"] if os.geteuid() == 0 else []
    client = [tools / "pgbench", "-h", "127.0.0.1", "-p", PORT, "-U", "postgres", "postgres"]
    if is_new := not data.exists():
        data.mkdir(0o700)
        if user:
            shutil.chown(data, "postgres")
        output(*user, "env", "-C", folder, tools / "initdb", data, "-U", "postgres", "-A", "trust", "--no-sync")
    # The server's user may not be able to read the library where it is.
    preload = [f"LD_PRELOAD={shutil.copy(library, public_folder(folder))}"] if library else []
    options = ["-h", "127.0.0.1", "-p", PORT, "-k", "", "-c", "log_min_messages=panic"]
    with serving(*user, "env", "-C", folder, *preload, tools / "postgres", "-D", data, *options):
        if is_new:
            output(*client, "-i", "-q")
        return load(library, r"^tps = ([\d.]+)", *client, "-S", "-n", "-T", 2)


def public_folder(parent: Path | None = None) -> Path:
    """Makes a folder that every user can read, and that is removed when this program ends."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    folder.chmod(0o755)
    atexit.register(shutil.rmtree, folder)
    return folder


def rows() -> dict[str, Row]:
    folder = public_folder()
    libraries = {"rsock": PRELOAD}
    if baseline := os.environ.get("BASELINE"):
        libraries["baseline"] = Path(baseline).resolve(strict=True)

    def each_library(measure: Callable[..., Figures], *arguments: object, **options: object) -> Row:
        return {column: partial(measure, library, *arguments, **options) for column, library in libraries.items()}

    def with_tcp(measure: Callable[..., Figures], *arguments: object, **options: object) -> Row:
        return {"tcp": partial(measure, None, *arguments, **options)} | each_library(measure, *arguments, **options)

    def limit(test: str) -> Row:
        return {"limit": partial(program, "limit", [], test, 1, 0, 1)}

    return {
        "trips": with_tcp(pairs, "trips") | limit("trips"),
        "epoll-500": with_tcp(pairs, "epoll", idle=500),
        "epoll-10000": with_tcp(pairs, "epoll", idle=10_000),
        "small": with_tcp(pairs, "small"),
        "nagle": with_tcp(pairs, "nagle"),
        "large": with_tcp(pairs, "large") | limit("large"),
        "connects": with_tcp(pairs, "connects"),
        "redis-1": with_tcp(redis, folder, clients=1),
        "redis-50": with_tcp(redis, folder, clients=50),
        "nginx": with_tcp(nginx, folder, most_packets=0.25, setting="keepalive_requests 100000000;"),
        # Each connection may start on TCP. Two seconds wholly on TCP would come to 4, so half must go by a lane.
        "nginx-default": with_tcp(nginx, folder, most_packets=2),
        # A connection with one small request need not get a lane.
        "nginx-close": with_tcp(nginx, folder, most_packets=None, header="Connection: close"),
        "postgres": with_tcp(postgres, folder),
        "one-core": with_tcp(pairs, "trips", client_cpu=0),
        "crowd": with_tcp(crowd),
        "steps": each_library(pairs, "steps"),
        "overhead": each_library(overhead),
    }
