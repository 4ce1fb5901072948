"""Lanes between network namespaces of one host. It needs root, and a mount and network namespace of its own.

containers.py [CASE...]     `rsock` must be on the PATH, with the preload beside it
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RSOCK = Path(shutil.which("rsock")).resolve()
PATIENCE = 60 * int(os.environ.get("TEST_TIME_SCALE", 1))

# It obeys one command for each line, so that the test decides the order of everything.
PUPPET = """
import socket, sys
def on_tcp(): return peer.getsockopt(6, socket.TCP_INFO, 160)[152:]  # segments with data
for line in sys.stdin:
    print(eval(line), flush=True)
"""


def sh(command):
    subprocess.run(command, shell=True, check=True)


def network(name):
    """Two namespaces on a cable, with the same addresses as every other such pair."""
    sh(f"ip netns add {name}s && ip netns add {name}c && ip -n {name}s link add eth0 type veth peer eth0 netns {name}c")
    for side, number in ("s", 1), ("c", 2):
        sh(f"ip -n {name}{side} addr add 10.0.0.{number}/24 dev eth0 && ip -n {name}{side} link set eth0 up")


class Puppet:
    def __init__(self, namespace, key):
        launcher = ["env", f"RSOCK_KEY_FILE={key}", "RSOCK_LOG=1", RSOCK, "run"] if key else []
        self.log = tempfile.NamedTemporaryFile("r")
        command = ["ip", "netns", "exec", namespace, *launcher, sys.executable, "-Sc", PUPPET]
        self.process = subprocess.Popen(command, stdin=-1, stdout=-1, stderr=open(self.log.name, "a"), text=True)

    def start(self, code):
        print(code, file=self.process.stdin, flush=True)

    def finish(self):
        return self.process.stdout.readline().strip()

    def do(self, code):
        self.start(code)
        return self.finish()

    def said(self):
        return Path(self.log.name).read_text()


class Connections:
    """Connections with the same four-tuple, each in a network of its own. An end with no key has no rsock."""

    count = 0

    def __init__(self, *keys_of_server_and_client):
        self.pairs = []
        for server_key, client_key in keys_of_server_and_client:
            Connections.count += 1
            network(name := f"n{Connections.count}")
            self.pairs.append((Puppet(name + "s", server_key), Puppet(name + "c", client_key)))
        for server, _ in self.pairs:
            server.do("(listener := socket.create_server(('10.0.0.1', 7000)))")
        for server, client in self.pairs:
            client.do("(peer := socket.create_connection(('10.0.0.1', 7000), source_address=('10.0.0.2', 40000)))")
            server.do("(peer := listener.accept()[0])")

    def round_trip(self, words):
        """Every connection sends its word in step with the others, and must get that word back."""
        for way in 1, 0:
            for pair, word in zip(self.pairs, words):
                pair[way].start(f"peer.sendall(b'{word}')")
            assert all(pair[way].finish() == "None" for pair in self.pairs)
            for pair, word in zip(self.pairs, words):
                assert pair[1 - way].do("peer.recv(99)") == f"b'{word}'", "the connections are crossed"

    def on_lanes(self):
        before = [client.do("on_tcp()") for _, client in self.pairs]
        self.round_trip([f"own{index}" for index in range(len(self.pairs))])
        return [client.do("on_tcp()") == count for (_, client), count in zip(self.pairs, before)]

    def until(self, condition):
        """The bytes are the same on every connection, so that nothing but the network tells them apart."""
        end = time.time() + PATIENCE
        while not condition():
            assert time.time() < end, [end.said() for pair in self.pairs for end in pair]
            for _ in range(50):
                self.round_trip(["same"] * len(self.pairs))

    def close(self):
        for pair in self.pairs:
            for end in pair:
                end.process.stdin.close()
                assert end.process.wait() == 0
        assert not os.listdir("/run/rsock"), "a socket's file was left behind"


def twins_are_never_joined():
    """One network's client and the other's server have rsock. They find each other, and must not be fooled."""
    both = Connections((None, "/run/key"), ("/run/key", None))
    client, server = both.pairs[0][1], both.pairs[1][0]
    both.until(lambda: all("could not show that it holds the other end" in end.said() for end in (client, server)))
    assert both.on_lanes() == [False, False] and ": shm" not in client.said() + server.said()
    both.close()


def a_twin_leaves_the_true_pair_its_lane():
    both = Connections(("/run/key", "/run/key"), (None, None))
    both.until(lambda: ": shm" in both.pairs[0][1].said())
    both.until(lambda: both.on_lanes() == [True, False])
    both.close()


def twins_that_all_have_rsock_are_not_crossed():
    both = Connections(("/run/key", "/run/key"), ("/run/key", "/run/key"))
    ends = [end for pair in both.pairs for end in pair]
    both.until(lambda: all(re.search(": shm|could not show", end.said()) for end in ends))
    for _ in range(100):
        both.on_lanes()
    both.close()


def another_key_gets_no_lane():
    one = Connections(("/run/key", "/run/other"))
    one.until(lambda: all("failed to prove" in end.said() for end in one.pairs[0]))
    assert one.on_lanes() == [False]
    one.close()


def a_killed_clients_file_is_replaced():
    for index in range(4):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stale:
            stale.bind(f"/run/rsock/2-40000-{index}")
    one = Connections(("/run/key", "/run/key"))
    one.until(lambda: one.on_lanes() == [True])
    sh("rm /run/rsock/2-40000-[123]")
    one.close()


def build_image(root):
    programs = [shutil.which(name) for name in ("redis-server", "redis-cli")]
    preload = RSOCK.with_name("librsock_preload.so")
    libraries = re.findall(r"/\S+(?= \()", subprocess.check_output(["ldd", *programs, preload], text=True))
    for path in {*programs, *libraries}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    shutil.copy(preload, root)


def container(name, namespace, user, *command):
    """Starts runc with its default isolation, and only the settings that docs/containers.md gives."""
    bundle = Path("/run", name)
    bundle.mkdir()
    subprocess.run(["runc", "spec"], cwd=bundle, check=True)
    spec = json.loads((bundle / "config.json").read_text())
    spec["root"]["path"] = "/run/image"
    spec["process"] |= {"terminal": False, "args": command, "user": {"uid": user, "gid": user, "additionalGids": [4242]}}
    spec["process"]["env"].extend(["LD_PRELOAD=/librsock_preload.so", "RSOCK_STRICT=1"])
    for source, target, mode in ("/run/rsock", "/run/rsock", "rw"), ("/run/shared-key", "/etc/rsock/key", "ro"):
        spec["mounts"].append({"source": source, "destination": target, "type": "bind", "options": ["bind", mode]})
    next(kind for kind in spec["linux"]["namespaces"] if kind["type"] == "network")["path"] = f"/run/netns/{namespace}"
    (bundle / "config.json").write_text(json.dumps(spec))
    return subprocess.Popen(["runc", "run", f"rsock-test-{os.getpid()}-{name}"], cwd=bundle, stdin=-1, stdout=-1)


def two_real_containers():
    build_image(Path("/run/image"))
    sh(f"RSOCK_KEY_FILE=/run/key {RSOCK} key >/dev/null && install -m 640 -g 4242 /run/key /run/shared-key")
    network("real")
    server = container("server", "reals", 1000, "redis-server", "--save", "", "--protected-mode", "no")
    value, count, end = "v" * 16384, 5000, time.time() + PATIENCE

    def crossed():
        counts = json.loads(subprocess.check_output("ip -n realc -j -s link show eth0".split()))[0]["stats64"]
        return counts["rx"]["bytes"] + counts["tx"]["bytes"]

    try:
        assert any(b"Ready to accept" in line for line in server.stdout)
        # On a loaded machine a client may be done before its challenge is.
        for run in itertools.count():
            before = crossed()
            client = container(f"client{run}", "realc", 2000, "redis-cli", "-h", "10.0.0.1", "-r", str(count), "echo", value)
            assert client.communicate()[0] == f"{value}\n".encode() * count
            share = (crossed() - before) / (2 * count * len(value))
            print(f"{share:.0%} of the payload crossed TCP")
            if share < 0.1:
                break
            assert time.time() < end
    finally:
        server.terminate()
        server.wait()


# A challenge waits only 5 ms for each answer, so the other tests must not keep an end from its CPU.
with contextlib.suppress(PermissionError):
    os.nice(-10)
sh("mount -t tmpfs none /run && mkdir -m 1777 /run/rsock")
CASES = [
    twins_are_never_joined,
    a_twin_leaves_the_true_pair_its_lane,
    twins_that_all_have_rsock_are_not_crossed,
    another_key_gets_no_lane,
    a_killed_clients_file_is_replaced,
    two_real_containers,
]
for case in [globals()[name] for name in sys.argv[1:]] or CASES:
    case()
    print("ok", case.__name__, flush=True)
