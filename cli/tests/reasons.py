"""Provokes each reason for staying on TCP, and reads it back from `rsock status --json`.

reasons.py host | guest | iwarp | pair [CODE...]

`guest` needs Soft-RoCE (see scripts/rxe-vm), and `pair` a second guest with a plain echo server on port 7005 and
no RDMA device. `rsock` must be on the PATH.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

PRELUDE = """
import ctypes, os, resource, signal, socket, sys, time
HERE, V4, PLAIN, libc = "127.0.0.1", "192.0.2.1", int(sys.argv[1]), ctypes.CDLL("libc.so.6")
def dial(host, port, source=None, options=()):
    a = socket.socket()
    for option in options: a.setsockopt(socket.SOL_SOCKET, *option)
    source and a.bind((source, 0))
    a.connect((host, port))
    return a
def pair(host=HERE, source=None):
    global listener
    listener = socket.create_server(("", 0))
    return dial(host, listener.getsockname()[1], source), listener.accept()[0]
def busy(a, b=None, trips=10**9):
    for _ in range(trips):
        a.send(b"x"); b and b.send(b.recv(1)); a.recv(1); time.sleep(0.002)
def lane():
    a, b = pair(); busy(a, b, 300)
    return a, b
def flood(a):
    while True: a.send(bytes(60000)); a.recv(60000, socket.MSG_WAITALL)
def unspec(a):
    ctypes.CDLL(None).connect(a.fileno(), bytes(16), 16)
"""
RSOCKET, RDMA = {"TRANSPORT": "rsocket"}, {"TRANSPORT": "rdma", "UPGRADE_AFTER": "0"}
TRUSTING = RDMA | {"TRUST": "192.0.2.0/24"}

# code: (RSOCK_ variables, program)
CASES = {
    "host": {
        "not_busy": ({}, "both = pair()"),
        "not_paying": (
            {},
            """listener = socket.create_server((HERE, 0))
while True:
    a, b = dial(HERE, listener.getsockname()[1]), listener.accept()[0]
    if not (child := os.fork()):
        a.close()
        while b.send(b.recv(1)): pass
        os._exit(0)
    b.close(); busy(a, trips=40); a.close(); os.waitpid(child, 0)""",
        ),
        "meeting": ({}, "busy(dial(HERE, PLAIN))"),
        "settings": ({"TRANSPORT": "tcp"}, "busy(*pair())"),
        "bad_settings": ({"SPIN_US": "lots"}, "busy(*pair())"),
        "loopback": ({"TRANSPORT": "rdma"}, "busy(*pair())"),
        "unseen": ({}, "a = socket.socket(fileno=libc.socket(2, 1, 0)); a.connect((HERE, PLAIN)); flood(a)"),
        "peer_has_no_rsock": ({}, "a = socket.socket(); a.bind((HERE, 0)); a.connect(a.getsockname()); busy(a)"),
        "exposed": ({}, "a, b = lane(); a.setsockopt(1, socket.SO_RCVLOWAT, 2); b.send(b'xx'); a.recv(2)"),
        "held_back": ({}, "a, b = lane(); a.set_inheritable(True); os.system('sleep 99 &'); busy(a, b)"),
        "no_thread": (
            {},
            """libc.setuid(12345); libc.prctl(4, 1); libc.setrlimit(resource.RLIMIT_NPROC, bytes(16))
busy(*pair())""",
        ),
        "peer_declined": ({}, "a, b = lane(); a.setsockopt(1, socket.SO_RCVLOWAT, 2); b.send(b'xx'); a.recv(2)"),
        "peer_left": ({}, "a, b = lane(); a.close()"),
        "bypassed": ({}, "a, b = pair(); libc.send(a.fileno(), b'x', 1, 0); b.recv(1); busy(a, b)"),
        "shared_with_another_process": ({}, "a, b = lane(); os.fork(); busy(a, b)"),
        "out_of_descriptors": ({}, "a, b = pair(); resource.setrlimit(resource.RLIMIT_NOFILE, (8, 8)); busy(a, b)"),
        "closed": ({}, "a, b = lane(); unspec(a)"),
        "reset": ({}, "a, b = lane(); libc.send(a.fileno(), b'x', 1, 0)\ntry: busy(a, b)\nexcept OSError: pass"),
    },
    "guest": {
        "no_device": (RSOCKET, "a = dial('198.51.100.1', PLAIN)"),
        "no_listener": (RSOCKET, "a = dial(V4, PLAIN)"),
        "client_used_tcp": (RSOCKET, "both = pair()"),
        "bound_to_interface": (RSOCKET, "a = dial(V4, PLAIN, options=[(socket.SO_BINDTODEVICE, b'eth0')])"),
        "error": (RSOCKET, "os.system(f'rdma_server -p {PLAIN} >&2 &')\nwhile True: a = dial(V4, PLAIN); time.sleep(2)"),
        "no_key": (RDMA | {"KEY_FILE": "/dev/null/key"}, "busy(*pair(V4))"),
        "protected": (RDMA, "a, b = pair(V4); a.setsockopt(0, 17, bytes(40) + bytes([2]) + bytes(127)); busy(a, b)"),
        "out_of_memory": (
            RSOCKET,
            "resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0)); os.setuid(65534); libc.prctl(4, 1); a = dial(V4, PLAIN)",
        ),
        "failed_proof": (
            RDMA,
            """if os.fork():
    b = socket.create_server((V4, 7020)).accept()[0]
    while b.send(b.recv(1)): pass
os.execlp("env", "env", "RSOCK_KEY_FILE=/tmp/other", "rsock", "run", "socat", "/dev/zero", f"TCP4:{V4}:7020,forever")""",
        ),
        "anchor_silent": (
            {},
            """libc.unshare(0x40000000); os.system("ip link set lo up")
a, b = lane(); os.system("ip link set lo down"); busy(a, b)""",
        ),
        # `rsock status` holds the modules for a moment each time that it runs.
        "no_socket_diagnostics": (
            {"KEY_FILE": "/dev/null/key"},
            """for module in "tcp_diag", "inet_diag":
    while os.path.exists(f"/sys/module/{module}"): os.system(f"rmmod {module}")
busy(*pair())""",
        ),
    },
    "iwarp": {"iwarp_port": (RSOCKET, "a = dial(V4, PLAIN); a.send(b'x'); assert a.recv(99) == b'x'")},
    "pair": {
        "no_answer": (RSOCKET, "a = dial('192.0.2.2', 7005)"),
        "recently_no_answer": (RSOCKET, "both = dial('192.0.2.2', 7005), dial('192.0.2.2', 7005)"),
        "other_host": ({"TRANSPORT": "shm"}, "busy(dial('192.0.2.2', 7005))"),
    },
}
# tests/guest/fabric.py provokes these between two hosts.
ELSEWHERE = {"unreliable", "not_on_link", "control_blocked", "translated", "no_route", "path_mtu"}
ELSEWHERE |= {"failed_challenge"}  # tests/services/containers.py


def echo(client):
    try:
        while client.send(client.recv(60000)):
            pass
    except OSError:
        client.close()


def serve(listener):
    while True:
        threading.Thread(target=echo, args=listener.accept()[:1], daemon=True).start()


def is_of(process, row):
    try:
        return os.getpgid(row["pid"]) == process.pid
    except ProcessLookupError:
        return False


def provoke(code, variables, program, port):
    environment = os.environ | {f"RSOCK_{name}": value for name, value in variables.items()}
    command = ["rsock", "run", sys.executable, "-Sc", f"{PRELUDE}\n{program}\ntime.sleep(999)", str(port)]
    process = subprocess.Popen(command, env=environment, start_new_session=True, stderr=subprocess.PIPE, text=True)
    seen, end = {}, time.time() + int(os.environ.get("LIMIT", 60))
    while code not in seen and time.time() < end:
        time.sleep(0.1)
        rows = json.loads(subprocess.check_output(["rsock", "status", "--json"]))["connections"]
        seen |= {row["reason_code"]: row["reason"] for row in rows if row["path"] == "tcp" and is_of(process, row)}
    os.killpg(process.pid, signal.SIGKILL)
    said = process.communicate()[1]
    print(f"{code}: {seen[code]}" if seen.get(code) else f"FAIL {code}: saw {seen} {said}", flush=True)
    return bool(seen.get(code))


source = (Path(__file__).resolve().parents[2] / "src/status/reason.rs").read_text()
assert set(re.findall(r'\(\s*"([a-z_]+)",\s+(?:"|hindrance)', source)) == ELSEWHERE.union(*CASES.values()), "a reason has no test"
plain = socket.create_server(("0.0.0.0" if sys.argv[1] in ("guest", "iwarp") else "127.0.0.1", 0))
threading.Thread(target=serve, args=[plain], daemon=True).start()
if sys.argv[1] == "guest":
    subprocess.run("ip link add other up type dummy; ip address add 198.51.100.1/32 dev other", shell=True, check=True)
if os.geteuid():
    del CASES["host"]["no_thread"]
chosen = {code: case for code, case in CASES[sys.argv[1]].items() if code in (sys.argv[2:] or [code])}
sys.exit(not all([provoke(code, *case, plain.getsockname()[1]) for code, case in chosen.items()]))
