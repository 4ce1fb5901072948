"""Prints the memory that two processes hold when the connections between them have gone idle.

idle.py CONNECTIONS ECHO_BYTES [lane]

Each connection echoes one message. With `lane`, it first echoes single bytes until they bypass TCP, and the program
fails if they never do. The kernel's own memory for sockets and page tables is not counted.
"""

import os
import signal
import socket
import sys
import time
from pathlib import Path

ADDRESS = ("127.0.0.1", 7401)
IDLE_SECONDS, LANE_SECONDS = 5, 20
PING, MESSAGE_FOLLOWS = b".", b"!"


def receive(connection: socket.socket, message: bytearray) -> None:
    rest = memoryview(message)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise EOFError("the peer closed the connection")
        rest = rest[count:]


def serve(listener: socket.socket, count: int, message: bytearray) -> list[socket.socket]:
    connections = []
    for _ in range(count):
        connection = listener.accept()[0]
        connections.append(connection)
        while connection.recv(1) == PING:
            connection.sendall(PING)
        receive(connection, message)
        connection.sendall(message)
    return connections


def tcp_segments(connection: socket.socket) -> bytes:
    """Returns tcpi_data_segs_in and tcpi_data_segs_out, which stand still while a lane carries the bytes."""
    return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160)[152:160]


def bring_onto_lane(connection: socket.socket) -> None:
    deadline = time.monotonic() + LANE_SECONDS
    while time.monotonic() < deadline:
        before = tcp_segments(connection)
        connection.sendall(PING)
        receive(connection, bytearray(1))
        if tcp_segments(connection) == before:
            return
    raise TimeoutError("a connection got no lane")


def echo_once(message: bytearray, needs_lane: bool) -> socket.socket:
    connection = socket.socket()
    connection.connect(ADDRESS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if needs_lane:
        bring_onto_lane(connection)
    connection.sendall(MESSAGE_FOLLOWS)
    connection.sendall(message)
    receive(connection, message)
    return connection


def field_bytes(file: str, name: str) -> int:
    lines = (line.split() for line in Path(file).read_text().splitlines())
    return next(int(words[1]) * 1024 for words in lines if words[0] == f"{name}:")


def held_bytes(pids: list[int], earlier_shared: int) -> int:
    """Returns the processes' proportional set sizes, with all of their shared memory counted once."""
    total, mapped_shared = (
        sum(field_bytes(f"/proc/{pid}/smaps_rollup", name) for pid in pids) for name in ("Pss", "Pss_Shmem")
    )
    # A shared page that is in no page table is still held, and only the machine's total shows it.
    all_shared = field_bytes("/proc/meminfo", "Shmem") - earlier_shared
    return total - mapped_shared + max(mapped_shared, all_shared)


def main() -> None:
    count, message = int(sys.argv[1]), bytearray(b"x") * int(sys.argv[2])
    earlier_shared = field_bytes("/proc/meminfo", "Shmem")
    with socket.create_server(ADDRESS) as listener:
        if not (server := os.fork()):
            connections = serve(listener, count, message)
            signal.pause()
    try:
        connections = [echo_once(message, sys.argv[3:] == ["lane"]) for _ in range(count)]
        time.sleep(IDLE_SECONDS)
        print("bytes", held_bytes([os.getpid(), server], earlier_shared), "connections", len(connections))
    finally:
        os.kill(server, signal.SIGKILL)
        os.waitpid(server, 0)


if __name__ == "__main__":
    main()
