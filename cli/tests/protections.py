"""Checks that a connection which the kernel protects gets no RDMA lane, and that the others keep theirs.

Run it as root in a throw-away guest (see scripts/rxe-vm), with `rsock` on the PATH. It sets up IPsec between the
guest and itself, and then runs the connections as an unprivileged user, who cannot list the policies.
"""

import itertools
import os
import re
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

V4, V6, LOW_MTU, TUNNEL = "192.0.2.1", "2001:db8::1", "192.0.2.31", "192.0.2.32"
IP_XFRM_POLICY, TCP_MD5SIG, NOBODY = 17, 14, 65534
CIPHER = f"aead rfc4106(gcm(aes)) 0x{'5a' * 20} 128"

# name: (address, server's port, whether it gets a lane)
CASES = {
    "beside a policy": (V4, 7300, True),
    "beside a policy, IPv6": (V6, 7301, True),
    "a route with a low MTU": (LOW_MTU, 7302, True),
    "a clamped MSS": (V4, 7303, True),
    "a new type of service": (V4, 7304, True),
    "allowed by a rule": (V4, 7305, True),
    "ESP": (V4, 7306, False),
    "ESP, IPv6": (V6, 7307, False),
    "a tunnel behind a low MTU": (TUNNEL, 7308, False),
    "MD5 on an inherited listener": (V4, 7309, False),
    "a policy on an inherited listener": (V4, 7310, False),
    "MD5, set on a lane": (V4, 7311, False),
}


def sign(sock: socket.socket) -> None:
    peer = struct.pack("=H2x4s120x", socket.AF_INET, socket.inet_aton(V4))
    sock.setsockopt(socket.IPPROTO_TCP, TCP_MD5SIG, peer + struct.pack("=2xH4x80s", 6, b"secret"))


def encrypt(sock: socket.socket) -> None:
    """Gives the socket an outgoing policy of its own: an xfrm_userpolicy_info and one ESP template."""
    policy = struct.pack("=40xH14x4Q72xB7x", socket.AF_INET, *[2**64 - 1] * 4, 1)
    template = struct.pack("=20xB3xH26x3I", socket.IPPROTO_ESP, socket.AF_INET, *[2**32 - 1] * 3)
    sock.setsockopt(socket.IPPROTO_IP, IP_XFRM_POLICY, policy + template)


def talk(client: socket.socket, server: socket.socket) -> bool:
    """Makes 20 round trips, and says by the kernel's count of data segments whether they avoided TCP."""

    def segments() -> int:
        return int(struct.unpack_from("=I", client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160), 156)[0])

    before = segments()
    for _ in range(20):
        client.sendall(b"x")
        server.sendall(server.recv(1))
        assert client.recv(1) == b"x"
    return segments() == before


def run_cases(inherited: dict[int, int]) -> bool:
    os.setuid(NOBODY)
    signal.alarm(120)
    passed = True
    for name, (address, port, wanted) in CASES.items():
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        if port in inherited:
            listener, client = socket.socket(fileno=inherited[port]), socket.socket(family)
        else:
            listener, client = socket.create_server((address, port), family=family), socket.socket(family)
        if name == "MD5 on an inherited listener":
            sign(client)
        if name == "a clamped MSS":
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1000)
        client.bind((address, 0))
        client.connect((address, port))
        server = listener.accept()[0]
        if name == "a new type of service":
            client.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, 16)
        # A lane may take a while on a loaded machine. The log shows below that the others were refused theirs.
        has_lane = any(talk(client, server) for _ in range(2000 if wanted or "on a lane" in name else 2))
        if name == "MD5, set on a lane":
            assert has_lane
            sign(client)
            sign(server)
            has_lane = talk(client, server)
        print(f"ok {name}" if has_lane == wanted else f"FAIL {name}: lane={has_lane}", flush=True)
        passed &= has_lane == wanted
    return passed


def set_up() -> None:
    commands = [f"address add {address}/24 dev eth0" for address in (LOW_MTU, TUNNEL)]
    commands += [f"route replace local {each} dev eth0 table local mtu 1400" for each in (LOW_MTU, TUNNEL)]
    for spi, (address, mode) in enumerate([(V4, "transport"), (V6, "transport"), (V4, "tunnel")], 256):
        selector = "sel src 0.0.0.0/0 dst 0.0.0.0/0" if mode == "tunnel" else ""
        commands += [f"xfrm state add src {address} dst {address} proto esp spi {spi} mode {mode} {CIPHER} {selector}"]
    for address, port, _ in (CASES[name] for name in CASES if re.search("ESP|tunnel|rule", name)):
        template = f"src {V4} dst {V4} proto esp mode tunnel" if address == TUNNEL else "proto esp mode transport"
        for side, way in itertools.product(["sport", "dport"], ["in", "out"]):
            selector = f"src {address} dst {address} proto tcp {side} {port}"
            commands += [f"xfrm policy add {selector} dir {way} tmpl {template}"]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
    # By default loopback is exempt from IPv4 policies, and refuses a local source address from a tunnel.
    for name, value in ("disable_xfrm", "0"), ("disable_policy", "0"), ("accept_local", "1"):
        Path("/proc/sys/net/ipv4/conf/lo", name).write_text(value)
    Path("/proc/sys/net/ipv4/route/flush").write_text("1")
    Path("/tmp/protections.toml").write_text("version = 1\n[[rule]]\nport = 7305\nbypass_protection = true\n")


def main() -> bool:
    set_up()
    signed, encrypted = socket.create_server((V4, 7309)), socket.create_server((V4, 7310))
    sign(signed)
    encrypt(encrypted)
    fds = [signed.fileno(), encrypted.fileno()]
    rsock = "rsock run --config /tmp/protections.toml --transport rdma --trust 192.0.2.0/24,2001:db8::/64 --".split()
    environment = os.environ | {"RSOCK_UPGRADE_AFTER": "0", "RSOCK_LOG": "1"}
    command = [*rsock, sys.executable, "-S", __file__, *map(str, fds)]
    cases = subprocess.run(command, env=environment, pass_fds=fds, stderr=subprocess.PIPE, text=True)
    doctor = subprocess.run(["rsock", "doctor"], env=os.environ | {"RSOCK_PRELOAD": "/"}, capture_output=True, text=True)
    subprocess.run("ip xfrm policy flush; ip xfrm state flush", shell=True, check=True)
    # The accepting end must find the protection by itself, unless the other end has already taken it off its lane.
    refused = re.findall(r":(\d+) to .*protected by IPsec", cases.stderr)
    expected = [str(port) for name, (_, port, wanted) in CASES.items() if not wanted and "on a lane" not in name]
    unexplained = set(expected) - set(refused)
    if cases.returncode or unexplained or "outgoing policies: 8" not in doctor.stdout:
        print(f"FAIL: no reason for {unexplained}\n{cases.stderr}{doctor.stdout}")
        return False
    return True


if len(sys.argv) > 1:
    sys.exit(not run_cases(dict(zip((7309, 7310), map(int, sys.argv[1:]), strict=True))))
sys.exit(not main())
