"""Runs pairs.c over the kernel's SMC-R in a guest, and proves that it did not fall back to TCP."""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from commands import BUILT, Figures, output, program

# These numbers are from linux/netlink.h, linux/genetlink.h and linux/smc.h.
NETLINK_GENERIC, NLMSG_ERROR, NLMSG_DONE = 16, 2, 3
NLM_F_REQUEST, NLM_F_ACK, NLM_F_DUMP = 0x1, 0x4, 0x300
GENL_ID_CTRL, CTRL_CMD_GETFAMILY, CTRL_ATTR_FAMILY_ID, CTRL_ATTR_FAMILY_NAME = 16, 3, 1, 2
SMC_NETLINK_GET_FBACK_STATS, SMC_NETLINK_ADD_UEID, SMC_NLA_EID_TABLE_ENTRY = 8, 10, 1
# The most bytes that one RoCE packet carries.
LARGEST_PACKET = 4096


def works_on_this_kernel() -> bool:
    """On Linux 6.1, SMC-R does not find a Soft-RoCE device by itself, and falls back to TCP.

    If its PNET table names the device, the first link fails before any packet is sent, and `connect` hangs.
    """
    return not os.uname().release.startswith("6.1.")


def attribute(kind: int, text: str) -> bytes:
    value = text.encode() + b"\0"
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def request(family: int, command: int, flags: int, attributes: bytes = b"") -> list[bytes]:
    """Sends one generic netlink request, and returns the attributes of each reply."""
    header = struct.pack("IHHIIBBH", 20 + len(attributes), family, NLM_F_REQUEST | flags, 0, 0, command, 1, 0)
    replies: list[bytes] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_GENERIC) as kernel:
        kernel.settimeout(10)
        kernel.send(header + attributes)
        data = b""
        while True:
            data = data or kernel.recv(65536)
            length, kind = struct.unpack_from("IH", data)
            if kind in (NLMSG_ERROR, NLMSG_DONE):
                if error := -struct.unpack_from("i", data, 16)[0]:
                    raise OSError(error, os.strerror(error))
                return replies
            replies.append(data[20:length])
            data = data[length + -length % 4 :]


def smc_family() -> int:
    [data] = request(GENL_ID_CTRL, CTRL_CMD_GETFAMILY, NLM_F_ACK, attribute(CTRL_ATTR_FAMILY_NAME, "SMC_GEN_NETLINK"))
    while True:
        length, kind, family = struct.unpack_from("HHH", data)
        if kind == CTRL_ATTR_FAMILY_ID:
            return int(family)
        data = data[length + -length % 4 :]


def add_enterprise_id() -> None:
    """Soft-RoCE is RoCEv2, so it needs SMC-Rv2, whose peers must share an enterprise ID of 32 characters."""
    entry = attribute(SMC_NLA_EID_TABLE_ENTRY, "BENCH".ljust(32))
    try:
        request(smc_family(), SMC_NETLINK_ADD_UEID, NLM_F_ACK, entry)
    except OSError as error:
        if error.errno != errno.EEXIST:
            raise


def fallbacks() -> list[bytes]:
    """Returns the kernel's counts of SMC connections that fell back to TCP, in a form that can only be compared."""
    return request(smc_family(), SMC_NETLINK_GET_FBACK_STATS, NLM_F_DUMP)


def sent_packets() -> int:
    return sum(int(path.read_text()) for path in Path("/sys/class/infiniband").glob("*/ports/1/hw_counters/sent_pkts"))


@contextmanager
def device_on_loopback(address: str) -> Iterator[None]:
    """SMC-R looks for a device on the route to its peer, which is loopback within one guest.

    The device is removed afterwards, so that the other columns cannot pick it.
    """
    with ExitStack() as undo:
        output("ip", "addr", "add", f"{address}/32", "dev", "lo")
        undo.callback(output, "ip", "addr", "del", f"{address}/32", "dev", "lo")
        output("rdma", "link", "add", "rxe1", "type", "rxe", "netdev", "lo")
        undo.callback(output, "rdma", "link", "delete", "rxe1")
        yield


def pairs(test: str, address: str, seconds: float) -> Figures:
    """Fails if any connection fell back, or if the devices sent too few packets to have carried the bytes."""
    add_enterprise_id()
    with device_on_loopback(address):
        earlier_fallbacks, earlier_packets = fallbacks(), sent_packets()
        result = program("pairs", ["env", f"LD_PRELOAD={BUILT / 'bench/smc.so'}"], test, address, seconds, 0, 1)
        packets = sent_packets() - earlier_packets
        if fallbacks() != earlier_fallbacks:
            raise RuntimeError("SMC-R fell back to TCP")
    # Writes may share a packet, but a request and its reply need one each.
    least_each = {"small": 64 / LARGEST_PACKET, "large": 65536 / LARGEST_PACKET}.get(test, 2)
    if packets < result["rate"] * seconds * least_each:
        raise RuntimeError(f"the devices sent only {packets} packets at a rate of {result['rate']}")
    return result | {"packets": packets}
