"""RDMA lanes between two hosts, in the layouts and faults of real fabrics, with default settings and one site key.

    fabric.py server | client [CASE...]

It runs as root in two throw-away guests (see scripts/rxe-vm), with `rsock` on the PATH. The first guest only starts what
the second asks for. The second runs each case in a process of its own, under rsock, and prints "ok" or "FAIL".
"""

import contextlib
import errno
import json
import os
import random
import re
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

SERVER, CLIENT, AGENT, ECHO = "192.0.2.1", "192.0.2.2", 7000, 7001
PATIENCE = 90 * int(os.environ.get("TEST_TIME_SCALE", 1))
PLAIN = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
ME = f"{sys.executable} -S {__file__}"
CASES = {}


def shell(command):
    """Runs a command here, without rsock."""
    return subprocess.run(command, shell=True, env=PLAIN, check=True, stdout=subprocess.PIPE).stdout.decode()


def remote(command):
    """Runs a command in the server's guest."""
    with socket.create_connection((SERVER, AGENT)) as agent:
        agent.sendall(command.encode())
        agent.shutdown(socket.SHUT_WR)
        status, _, output = agent.makefile().read().partition("\n")
    assert status == "0", f"{command}: {output}"
    return output


def lay_out(own, other):
    """Adds a routed RDMA subnet, a service address, a management network, and a second RDMA interface."""
    shell(f"""ip -batch - <<END
address add 10.1.{own}.1/24 dev eth0
route add 10.1.{other}.0/24 via 192.0.2.{other} src 10.1.{own}.1
link add other up type dummy
address add 10.9.0.{own}/32 dev other
route add 10.9.0.{other}/32 via 192.0.2.{other}
address add 10.8.0.{own}/32 dev other
route add 10.8.0.{other}/32 via 192.0.2.{other} src 10.8.0.{own}
address add 203.0.113.{own}/32 dev other
route add 203.0.113.{other}/32 via 192.0.2.{other} src 203.0.113.{own}
link set eth1 up
address add 198.51.100.{own}/24 dev eth1
END""")


def run_agent():
    lay_out(1, 2)
    listener = socket.create_server((SERVER, AGENT))
    subprocess.Popen(f"rsock run -- {ME} echo {ECHO}", shell=True)
    Path("/out/agent").touch()
    while (command := (peer := listener.accept()[0]).makefile().read()) != "done":
        done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        peer.sendall(f"{done.returncode}\n{done.stdout}".encode())
        peer.close()
    peer.sendall(b"0\n")


def run_echo(port):
    """Echoes on every connection, and dies on the spot once it has echoed "die!"."""
    ready, listener = selectors.DefaultSelector(), socket.create_server(("", int(port)), backlog=200)
    ready.register(listener, selectors.EVENT_READ)
    while True:
        for key, _ in ready.select():
            try:
                if key.fileobj is listener:
                    ready.register(listener.accept()[0], selectors.EVENT_READ)
                elif data := key.fileobj.recv(65536):
                    key.fileobj.sendall(data)
                    if data == b"die!":
                        os.kill(os.getpid(), signal.SIGKILL)
                else:
                    raise EOFError
            except (OSError, EOFError):
                ready.unregister(key.fileobj).fileobj.close()


def wait_for(test, complaint):
    end = time.monotonic() + PATIENCE
    while not test():
        assert time.monotonic() < end, complaint
        time.sleep(0.02)


def connect(address=SERVER, port=ECHO):
    end = time.monotonic() + PATIENCE
    while True:
        try:
            return socket.create_connection((address, port))
        except ConnectionRefusedError:
            assert time.monotonic() < end, "no server"
            time.sleep(0.2)


def start_echo(port, settings=""):
    """Starts another server, which has no memory of this host. Returns its process id."""
    return int(remote(f"{settings} rsock run -- {ME} echo {port} >/dev/null 2>&1 & echo $!"))


def firewall(inbound="", outbound="", translation="", run=shell):
    """Replaces a guest's rules. The agent's port is exempt. Soft-RoCE does not recover from a drop on the way out."""
    spare = f"tcp sport {AGENT} accept; tcp dport {AGENT} accept"
    run(f"""nft -f - <<END
flush ruleset
table inet f {{
    chain in {{ type filter hook input priority 0; {spare}\n{inbound}\n}}
    chain out {{ type filter hook output priority 0; {spare}\n{outbound}\n}}
    {f"chain nat {{ type nat hook output priority -100; {translation}; }}" if translation else ""}
}}
END""")


def firewall_counts():
    return [int(count) for count in re.findall(r"counter packets (\d+)", shell("nft list ruleset"))]


def tcp_info(sock, start, length):
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160)[start : start + length]


def tcp_segments(sock):
    """The kernel's counts of the socket's segments with data."""
    return tcp_info(sock, 152, 8)


def rdma_packets(device="rxe0"):
    time.sleep(0.02)  # The kernel caches these counters for 10 ms.
    return int(Path(f"/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts").read_text())


def echo(sock, size=3000):
    data = os.urandom(size)
    sock.sendall(data)
    got = b""
    while len(got) < size and (part := sock.recv(size - len(got))):
        got += part
    assert got == data, "wrong bytes"


def is_on_rdma(pool, device="rxe0"):
    before, packets = [tcp_segments(sock) for sock in pool], rdma_packets(device)
    for sock in pool * max(1, 20 // len(pool)):
        echo(sock)
    return before == [tcp_segments(sock) for sock in pool] and rdma_packets(device) >= packets + 20


def reach_rdma(*pool, device="rxe0"):
    wait_for(lambda: is_on_rdma(pool, device), f"not on {device}")
    return pool[0]


def reasons(run=shell, pid=None):
    rows = json.loads(run(f"rsock status --json {pid or os.getpid()}"))["connections"]
    return {row["reason_code"] or row["path"] for row in rows}


def await_reason(sock, code, server=None):
    """Waits until this end, or else the server with that process id, gives this reason."""

    def has_reason():
        assert not is_on_rdma([sock])
        return code in (reasons(remote, server) if server else reasons())

    wait_for(has_reason, f"the reason is not {code}")


def queue_pairs():
    return shell("rdma resource show qp").count("type RC")


class Stream:
    """Keeps a connection full of numbered bytes in both directions, checks each, and times the longest pause."""

    def __init__(self, sock):
        self.sock, self.is_ending, self.received, self.longest_pause, self.error = sock, False, 0, 0.0, None
        self.pattern = random.Random(1).randbytes(1_000_003) * 2
        self.threads = [threading.Thread(target=self.guarded, args=[work]) for work in (self.send, self.receive)]
        for thread in self.threads:
            thread.start()

    def guarded(self, work):
        try:
            work()
        except (AssertionError, OSError) as error:
            self.error = error

    def at(self, offset, size):
        return self.pattern[offset % 1_000_003 :][:size]

    def send(self):
        self.sent = 0
        while not self.is_ending:
            self.sent += self.sock.send(self.at(self.sent, random.choice([100, 5000, 60000])))
        self.sock.shutdown(socket.SHUT_WR)

    def receive(self):
        last = time.monotonic()
        while data := self.sock.recv(65536):
            assert data == self.at(self.received, len(data)), f"wrong bytes after {self.received}"
            self.received += len(data)
            self.longest_pause, last = max(self.longest_pause, time.monotonic() - last), time.monotonic()

    def await_path(self, is_rdma):
        def has_moved_there():
            before, received, packets = tcp_segments(self.sock), self.received, rdma_packets()
            wait_for(lambda: self.error or self.received > received + 1_000_000, "the stream has stopped")
            assert not self.error, self.error
            return is_rdma == (before == tcp_segments(self.sock) and rdma_packets() > packets + 100)

        wait_for(has_moved_there, f"the stream is not on {'RDMA' if is_rdma else 'TCP'}")

    def finish(self):
        self.is_ending = True
        for thread in self.threads:
            thread.join(PATIENCE)
        assert not self.error and self.received == self.sent, (self.error, self.received, self.sent)


def case(settings=""):
    """Lists a case. One with settings needs a process that starts with them, and None means no rsock."""
    return lambda function: CASES.setdefault(function.__name__, (function, settings))


@case()
def any_address():
    for address in ["10.1.1.1", "10.9.0.1", "10.8.0.1"]:
        reach_rdma(connect(address))
    assert queue_pairs() == 3


@case()
def a_pool_shares_one_queue_pair():
    reach_rdma(*[connect() for _ in range(100)])
    pinned = int(re.search(r"VmPin:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    assert queue_pairs() == 1 and 0 < pinned < 2000, f"{queue_pairs()} queue pairs, {pinned} kB pinned"
    return f"{pinned} kB pinned"


@case()
def short_connections_join_their_group():
    def trips_on_tcp():
        with connect() as sock:
            for _ in range(20):
                echo(sock, 64)
            return int.from_bytes(tcp_info(sock, 156, 4), sys.byteorder)

    wait_for(lambda: sum(trips_on_tcp() for _ in range(10)) <= 40, "most requests stay on TCP")
    assert queue_pairs() == 1


@case()
def a_client_host_whose_ports_are_in_time_wait():
    ports = Path("/proc/sys/net/ipv4/ip_local_port_range")
    usual = ports.read_text()
    connect("10.9.0.1").close()
    ports.write_text("40000 40019")
    # These take every even port, and those are what `connect` tries first.
    shell(f"bash -c 'for i in $(seq 10); do : <>/dev/tcp/10.9.0.1/{ECHO}; done'")
    sock = connect()
    ports.write_text(usual)
    assert any(is_on_rdma([sock]) or time.sleep(0.1) for _ in range(PATIENCE * 3)), "not on RDMA"


@case()
def a_cut_path_gives_way_to_tcp_and_returns():
    stream = Stream(connect())
    for end in [shell, remote]:
        stream.await_path(is_rdma=True)
        firewall(inbound="udp dport 4791 drop", run=end)
        stream.await_path(is_rdma=False)
        wait_for(lambda: reasons() & {"unreliable", "no_answer"}, "the status still says rdma")
        firewall(run=end)
    stream.await_path(is_rdma=True)
    stream.finish()
    metrics = shell(f"rsock status --prometheus {os.getpid()}").splitlines()
    assert sum(int(line.split()[-1]) for line in metrics if line.startswith("rsock_failovers_total")) >= 2, metrics
    return f"longest pause {stream.longest_pause:.1f} s"


@case()
def only_large_packets_are_dropped():
    sock = reach_rdma(connect())
    firewall(inbound="udp dport 4791 udp length gt 1500 drop")
    await_reason(sock, "path_mtu")
    firewall()
    reach_rdma(sock)


@case()
def a_second_interface_takes_over():
    shell("rdma link add rxe1 type rxe netdev eth1")
    remote("rdma link add rxe1 type rxe netdev eth1")
    sock = reach_rdma(connect())
    firewall(inbound="iif eth0 udp dport 4791 drop")
    reach_rdma(sock, device="rxe1")
    firewall()
    # The server has an idle group on the device, and this end a lane.
    remote("rdma link delete rxe1")
    shell("rdma link delete rxe1")
    reach_rdma(sock)


@case()
def a_removed_device_is_released():
    stream = Stream(connect())
    stream.await_path(is_rdma=True)
    shell("rdma link delete rxe0")
    received = stream.received
    wait_for(lambda: stream.error or stream.received > received + 2_000_000, "the stream has stopped")
    wait_for(lambda: "no_device" in reasons(), "the reason is not no_device")
    shell("rdma link add rxe0 type rxe netdev eth0")
    stream.await_path(is_rdma=True)
    stream.finish()


@case()
def a_killed_peer_ends_the_stream_as_on_tcp():
    start_echo(7002)
    idle, last = connect(port=7002), connect(port=7002)
    reach_rdma(idle, last)
    assert reasons() == {"rdma"} and "lost:" not in shell("ss -ti"), "a will has lost a packet"
    last.sendall(b"die!")
    assert [last.recv(9), last.recv(9), idle.recv(9)] == [b"die!", b"", b""]


@case()
def a_dead_peer_times_out_as_on_tcp():
    writing, idle, patient = pool = [connect() for _ in range(3)]
    writing.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 3000)
    idle.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (socket.TCP_KEEPIDLE, 2), (socket.TCP_KEEPINTVL, 1), (socket.TCP_KEEPCNT, 3):
        idle.setsockopt(socket.IPPROTO_TCP, name, value)
    reach_rdma(*pool)
    firewall(inbound="drop")
    start, times = time.monotonic(), []
    patient.sendall(b"late")
    for call in (lambda: writing.send(b"x")), (lambda: idle.recv(1)):
        try:
            wait_for(lambda: not call(), "no error")  # noqa: B023
        except OSError as error:
            assert error.errno == errno.ETIMEDOUT, error
            times.append(time.monotonic() - start)
    firewall()
    assert len(times) == 2 and patient.recv(9) == b"late"
    return f"user time-out after {times[0]:.1f} s, keep-alive after {times[1]:.1f} s"


@case()
def eight_nginx_workers():
    remote("""mkdir -p /tmp/www && head -c 10000000 /dev/zero >/tmp/www/large && echo small >/tmp/www/small
    echo 'worker_processes 8; pid /tmp/nginx.pid; events {} http { access_log off; sendfile on;
        server { listen 7003 reuseport; root /tmp/www; } }' >/tmp/nginx.conf
    rsock run -- nginx -e /dev/null -c /tmp/nginx.conf >/dev/null 2>&1""")

    def get(sock, name, size):
        sock.sendall(f"GET /{name} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        reply = sock.makefile("rb")
        while reply.readline().strip():
            pass
        assert len(reply.read(size)) == size

    def has_met_all():
        for sock in [connect(port=7003) for _ in range(8)]:
            with sock:
                for _ in range(40):
                    get(sock, "small", 6)
        return queue_pairs() == 8

    def on_tcp():
        return int(re.findall(r"^Tcp: (?:\S+ ){9}(\d+)", Path("/proc/net/snmp").read_text(), re.M)[0])

    wait_for(has_met_all, "not every worker has a group")
    reach_rdma(connect())
    segments = on_tcp()
    threads = [threading.Thread(target=get, args=[connect(port=7003), "large", 10_000_000]) for _ in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    # No segment is larger than the MTU, so this errs on the low side.
    share = 1 - (on_tcp() - segments) * 9000 / 80_000_000
    remote("kill $(cat /tmp/nginx.pid)")
    assert share > 0.8, f"{share:.0%} on RDMA"
    return f"{share:.0%} on RDMA"


def count_classes(port):
    """The RoCE packets of a connection: those in and out with DSCP 26, those in and out with 10, and the large ones."""
    sock, roce = reach_rdma(connect(port=port)), "udp dport 4791"
    counters = f"{roce} ip dscp 26 counter\n{roce} ip dscp 10 counter\n{roce} udp length gt 1100 counter"
    firewall(inbound=counters, outbound=counters)
    assert is_on_rdma([sock])
    return [count > 20 for count in firewall_counts()]


@case("RSOCK_CONFIG=/out/client.toml")
def the_rules_of_both_ends_count():
    assert count_classes(ECHO) == [True, False, False] * 2
    start_echo(7004, "RSOCK_CONFIG=/out/server.toml")
    assert count_classes(7004) == [False, True, False, True, False, False]


@case(None)
def a_host_without_rsock_is_asked_once():
    server = start_echo(7005)
    firewall(inbound="tcp flags == syn counter\nudp dport 4791 counter")
    for _ in range(5):
        pool = [connect(port=7005) for _ in range(4)]
        assert not any(is_on_rdma([sock]) for sock in pool * 2)
    await_reason(pool[0], "peer_has_no_rsock", server)
    assert firewall_counts() == [1, 0], firewall_counts()


@case()
def a_firewall_that_blocks_the_control_connection_means_tcp():
    server = start_echo(7006)
    firewall(inbound="tcp flags == syn drop")
    await_reason(connect(port=7006), "control_blocked", server)


@case("RSOCK_CONTROL_PORTS=7100-7103 RSOCK_RDMA_SUBNETS=203.0.113.0/24")
def fixed_control_ports_and_a_named_subnet():
    start_echo(7007, "RSOCK_CONTROL_PORTS=7100-7103 RSOCK_RDMA_SUBNETS=203.0.113.0/24")
    firewall(inbound="tcp flags == syn tcp dport != 7100-7103 drop")
    with socket.socket() as taken:
        taken.bind(("203.0.113.2", 7100))
        reach_rdma(connect("203.0.113.1", 7007))


@case()
def each_obstacle_is_named():
    await_reason(connect("203.0.113.1"), "not_on_link")
    firewall(translation=f"ip daddr 10.7.0.1 dnat ip to {SERVER}")
    shell(f"ip route replace 10.7.0.1 via {SERVER}")
    await_reason(connect("10.7.0.1"), "translated")
    start_echo(7008, "RSOCK_KEY_FILE=/dev/null/key")
    await_reason(connect(port=7008), "peer_declined")


@case()
def hosts_on_separate_fabrics_stay_on_tcp():
    shell("rdma link delete rxe0 && ip link add far up type dummy && ip address add 10.6.0.2/24 dev far")
    shell("rdma link add rxe0 type rxe netdev far")
    try:
        await_reason(connect(), "no_route")
    finally:
        shell("rdma link delete rxe0 && rdma link add rxe0 type rxe netdev eth0")


def doctor(arguments, settings=""):
    """The findings by topic, and the whole report."""
    report = json.loads(shell(f"{settings} rsock doctor --json {arguments} || true"))
    return {finding["topic"]: finding for finding in report["findings"]}, report


@case()
def the_doctor_names_the_obstacle_and_open_listeners():
    server = remote("rsock bench --server >/dev/null 2>&1 & echo $!")
    native = subprocess.Popen("exec rsock run --transport rsocket -- socat TCP4-LISTEN:7009 STDOUT", shell=True, env=PLAIN)
    wait_for(lambda: ":7009" in shell("rdma resource show cm_id") and ":18520" in remote("ss -ltn"), "no listeners")
    found = doctor("203.0.113.1")[0]
    native.kill()
    remote(f"kill {server}")
    assert "rdma_subnets" in found["rdma to 203.0.113.1"]["fix"], found
    assert f"socat (process {native.pid}) on 0.0.0.0:7009" in found["listeners"]["text"], found


@case()
def two_hosts_qualify():
    server = remote("rsock bench --server >/dev/null 2>&1 & echo $!")
    wait_for(lambda: ":18520" in remote("ss -ltn"), "no server")
    found, report = doctor("--qualify --seconds 0.2 10.8.0.1")
    remote(f"kill {server}")
    assert report["passed"] and found["rdma: killed-peer"]["level"] == "ok", report
    assert [column["transport"] for column in report["speed"]["results"]][:2] == ["tcp", "rdma"], report


def run_case(name):
    try:
        print("ok", name, CASES[name][0]() or "", flush=True)
    except Exception:
        print("FAIL", name, traceback.format_exc(), flush=True)
        firewall()
        firewall(run=remote)
        print(shell("rsock status; ss -tnm"), remote("rsock status; ss -tnm"), flush=True)
        os._exit(1)
    os._exit(0)


def run_cases(*names):
    """Runs under rsock. A case that needs no settings is forked, which saves starting Python again."""
    passed = True
    for name in names or CASES:
        start, settings = time.monotonic(), CASES[name][1]
        if not (child := os.fork()):
            signal.alarm(4 * PATIENCE)
            if settings == "":
                run_case(name)
            launcher = "" if settings is None else f"{settings} rsock run --"
            os.execve("/bin/sh", ["sh", "-c", f"{launcher} {ME} case {name}"], PLAIN)
        passed &= os.waitpid(child, 0)[1] == 0
        firewall()
        print(f"   ({time.monotonic() - start:.0f} s)", flush=True)
    return passed


def run_client(*names):
    lay_out(2, 1)
    Path("/out/client.toml").write_text(f"version = 1\n[[rule]]\naddress = '{SERVER}'\ntraffic_class = 104\nmtu = 1024\n")
    Path("/out/server.toml").write_text(f"version = 1\n[[rule]]\naddress = '{CLIENT}'\ntraffic_class = 40\n")
    wait_for(Path("/out/agent").exists, "no agent")
    status = subprocess.run(f"rsock run -- {ME} cases {' '.join(names)}", shell=True).returncode
    with contextlib.suppress(OSError):
        remote("done")
    return status == 0


MODES = {"server": run_agent, "client": run_client, "echo": run_echo, "cases": run_cases, "case": run_case}
sys.exit(MODES[sys.argv[1]](*sys.argv[2:]) is False)
