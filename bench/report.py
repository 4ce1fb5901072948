"""Puts the results of one part into docs/performance.md, between that part's marks.

report.py host | everyday | memory | tools FILE
report.py rdma FILE-6.12 FILE-6.1

The host part also draws docs/speed.svg, and prints the ratios to a baseline if one was measured.
"""

import math
import re
import sys
from pathlib import Path

from everyday import MOST_P99, WORKLOADS
from results import Results, load, ratio, series, value

DOCS = Path(__file__).resolve().parent.parent / "docs"

# row: (title, the target as a multiple of TCP or stock)
HOST = {
    "trips": ("64 B round trips", 30),
    "epoll-500": ("Round trips by epoll, 500 idle", 20),
    "epoll-10000": ("Round trips by epoll, 10,000 idle", 20),
    "small": ("64 B writes, TCP_NODELAY", 30),
    "nagle": ("64 B writes, with Nagle", None),
    "large": ("64 KiB writes", 4),
    "connects": ("Connect, request, close", 0.9),
    "redis-1": ("Redis GET, 1 client", 10),
    "redis-50": ("Redis GET, 50 clients", 5),
    "nginx": ("nginx, endless keep-alive", 2),
    "nginx-default": ("nginx, 1,000 requests a connection", None),
    "nginx-close": ("nginx, Connection: close", 1),
    "postgres": ("pgbench -S", 1.5),
    "one-core": ("Round trips on one core", 1),
    "crowd": ("8 pairs on two cores", 1),
}
GUEST = {
    "trips": ("64 B round trips", "1.1"),
    "small": ("64 B writes", "15"),
    "large": ("64 KiB writes", "1.2"),
    "connects": ("Connect, request, close", "1 and 20"),
}
KINDS = ("stock", "native", "anchored")
# row: (title, the most MiB that rsock may need)
MEMORY = {
    "1000": ("1,000 idle connections, after a 200 kB echo each", 32),
    "1000-lanes": ("The same, each brought onto a lane first", 32),
    "10000": ("10,000 idle connections, after a 64 KiB echo each", 64),
    "10000-lanes": ("The same, each brought onto a lane first", 64),
    "address-space": ("Address space of one process with one lane", 16),
}


def show(number: float) -> str:
    if math.isnan(number):
        return "missing"
    return f"{float(f'{number:.3g}'):,.0f}" if number >= 100 else f"{number:.3g}"


def percent(share: float) -> str:
    return show(share) if math.isnan(share) else f"{round(share * 100)}%"


def judged(number: float, least: float = -math.inf, most: float = math.inf) -> str:
    """Shows a figure, and marks it if it misses its target before rounding."""
    return f"**{show(number)}** (miss)" if number < least or number > most else show(number)


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] + ["--:"] * (len(head) - 1), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def host_tables(host: Results) -> str:
    rows = []
    for name, (title, target) in HOST.items():
        row = host[name]
        limit = f"{percent(ratio(row, 'rsock', 'limit'))} of {show(value(row, 'limit'))}" if "limit" in row else ""
        figures = (value(row, "tcp"), value(row, "rsock"), ratio(row, "rsock", "tcp"))
        rows.append([title, *map(show, figures), str(target or ""), limit])
    call, start = (show(round(value(host["overhead"], "rsock", kind), 0)) for kind in ("call", "start"))
    cost = f"A hooked call on a file takes {call} ns longer, and the start of a process {start} µs.\n"
    send, receive = (show(value(host["steps"], "rsock", way)) for way in ("send", "receive"))
    cost += f"On a busy lane, a 64 B write that wakes its reader runs {send} instructions, and a 64 B read {receive}.\n"
    return table(["Each second", "TCP", "rsock", "Ratio", "Target", "Of the limit"], rows) + "\n" + cost


def baseline_table(host: Results) -> str:
    def line(title: str, name: str, figure: str) -> list[str]:
        both = (value(host[name], column, figure) for column in ("baseline", "rsock"))
        return [title, *map(show, both), show(ratio(host[name], "rsock", "baseline", figure))]

    rows = [line(f"{title}, each second", name, "rate") for name, (title, _) in HOST.items()]
    rows += [line(f"Instructions to {way} 64 B", "steps", way) for way in ("send", "receive")]
    rows += [line("ns added to a call", "overhead", "call"), line("µs added to a start", "overhead", "start")]
    return table(["", "Baseline", "rsock", "rsock / baseline"], rows)


def everyday_table(everyday: Results) -> str:
    rows = []
    for name, workload in WORKLOADS.items():
        row = everyday[name]
        rate, cpu, p99, loopback = (ratio(row, "rsock", "tcp", figure) for figure in ("rate", "cpu", "p99", "loopback"))
        ratios = [judged(rate, least=workload.least_rate), judged(cpu, most=workload.most_cpu)]
        ratios.append(judged(p99, most=MOST_P99))
        targets = f"{workload.least_rate:g}, {workload.most_cpu:g}"
        rows.append([workload.title, show(value(row, "tcp")), *ratios, targets, percent(1 - loopback)])
    head = ["Workload", "TCP, each second", "Rate", "CPU", "99th percentile", "Least rate, most CPU", "Off loopback"]
    legend = f"Rate, CPU and 99th percentile are multiples of TCP's. The 99th percentile may be at most {MOST_P99}.\n"
    return table(head, rows) + "\n" + legend


def memory_table(memory: Results) -> str:
    rows = []
    for name, (title, target) in MEMORY.items():
        tcp, rsock = (value(memory[name], column, "bytes") / 2**20 for column in ("tcp", "rsock"))
        rows.append([title, show(tcp), judged(rsock, most=target), str(target)])
    return table(["Memory in MiB", "TCP", "rsock", "Target"], rows)


def tools_tables(tools: Results) -> str:
    def echo(title: str, name: str) -> list[str]:
        rates = (show(value(tools[name], column)) for column in ("tcp", "rsock"))
        return [title, *rates, judged(ratio(tools[name], "rsock", "tcp"), least=3), "3"]

    def spread(name: str, column: str) -> str:
        rates = series(tools[name], column, "rate") or [math.nan]
        return f"{show(value(tools[name], column))} ({show(min(rates))} to {show(max(rates))})"

    def agreement(title: str, name: str) -> list[str]:
        return [title, spread(name, "iperf3"), spread(name, "bench"), show(ratio(tools[name], "bench", "iperf3"))]

    echoes = [echo("1 connection", "tokio-1"), echo("50 connections", "tokio-50")]
    streams = [agreement("1 stream", "streams-1"), agreement("4 streams", "streams-4")]
    first = table(["64 B round trips each second", "`tokio::net`", "`rsock::net::tokio`", "Ratio", "Target"], echoes)
    return first + "\n" + table(["Gb/s in 64 KiB writes, on lanes", "iperf3", "`rsock bench`", "Ratio"], streams)


def guest_table(kernel: str, guest: Results) -> str:
    rows = []
    for name, (title, target) in GUEST.items():
        row = guest[name]
        rates = [show(value(row, column)) for column in (*KINDS, "smc")]
        rates.append(show(value(row, "verbs")) if "verbs" in row else "")
        rows.append([title, *rates, *(show(ratio(row, kind, "stock")) for kind in KINDS[1:]), target])
    head = ["Stock", "Native", "Anchored", "SMC-R", "Raw verbs", "Native / stock", "Anchored / stock", "Target"]
    short = guest["short"]
    return table([f"Linux {kernel}, each second", *head], rows) + (
        f"\nAnchored connections of 20 requests run at {show(ratio(short, 'anchored', 'tcp'))} times TCP's"
        f" {show(value(short, 'tcp'))} a second. Of their 40 messages, {show(value(short, 'anchored', 'on_tcp'))} take TCP.\n"
    )


def counts_table(guest: Results) -> str:
    def line(title: str, name: str, figure: str) -> list[str]:
        return [title, *(show(round(value(guest[name], kind, figure), 3)) for kind in KINDS)]

    rows = [line("KiB pinned by each further idle connection", "idle", "kib")]
    rows += [line(f"Instructions to {way} 64 B", "steps", way) for way in ("send", "receive")]
    for name, title in (("trips", "Round trip"), ("small", "64 B write"), ("large", "64 KiB write")):
        # Short copies are not counted.
        copied = ["copied"] if name == "large" else []
        figures = ["requests", "completions", *copied, "allocations", "packets"]
        rows += [line(f"{title}: {figure}", f"count-{name}", figure) for figure in figures]
    return table(["", "Stock", "Native", "Anchored"], rows)


def chart(host: Results) -> str:
    def x(times: float) -> float:
        return round(260 + 150 * math.log10(times), 1)

    bottom = 34 + 22 * len(HOST)
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    parts.append('<text x="10" y="20" font-weight="bold">rsock on one host, as a multiple of loopback TCP</text>')
    for tick in (1, 10, 100):
        parts.append(f'<path d="M{x(tick)} 30V{bottom}" stroke="#bbb"/>')
        parts.append(f'<text x="{x(tick)}" y="{bottom + 14}" text-anchor="middle">{tick}×</text>')
    for index, (name, (title, _)) in enumerate(HOST.items()):
        times, y = ratio(host[name], "rsock", "tcp"), 44 + 22 * index
        parts.append(f'<text x="240" y="{y + 4}" text-anchor="end">{title}</text>')
        if math.isnan(times):
            continue
        parts.append(f'<path d="M{x(1)} {y}H{x(times)}" stroke="#2a6fb0" stroke-width="14"/>')
        parts.append(f'<text x="{x(max(times, 1)) + 5}" y="{y + 4}">{show(times)}×</text>')
    size = f'width="680" height="{bottom + 24}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def rewrite(mark: str, block: str) -> None:
    """Prints the block, and puts it between its marks in the page."""
    print(block)
    page = DOCS / "performance.md"
    marked = rf"(?<=<!-- {mark} -->\n).*?(?=<!-- end -->)"
    text, count = re.subn(marked, lambda _: block, page.read_text(), count=1, flags=re.DOTALL)
    if not count:
        sys.exit(f"{page} has no mark <!-- {mark} -->")
    page.write_text(text)


def main() -> None:
    match sys.argv[1:]:
        case ["host", file]:
            host = load(file)
            rewrite("host", host_tables(host))
            (DOCS / "speed.svg").write_text(chart(host))
            if any("baseline" in row for row in host.values()):
                print(baseline_table(host))
        case ["everyday", file]:
            rewrite("everyday", everyday_table(load(file)))
        case ["memory", file]:
            rewrite("memory", memory_table(load(file)))
        case ["tools", file]:
            rewrite("tools", tools_tables(load(file)))
        case ["rdma", newer_file, older_file]:
            newer, older = load(newer_file), load(older_file)
            rewrite("rdma", guest_table("6.12", newer) + "\n" + guest_table("6.1", older))
            rewrite("counts", counts_table(newer))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
