"""Puts the figures of measure.py into docs/performance.md, between its marks, and draws docs/speed.svg.

report.py HOST.json GUEST-6.12.json GUEST-6.1.json

A figure is the median of its runs, and a ratio is the median of the ratios within each run.
"""

import json
import math
import re
import sys
from pathlib import Path
from statistics import median

DOCS = Path(__file__).resolve().parent.parent / "docs"
Row = dict[str, list[dict[str, float]]]
Results = dict[str, Row]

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
    "nginx": ("nginx with wrk", 2),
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


def value(row: Row, column: str, figure: str = "rate") -> float:
    return median(run[figure] for run in row[column])


def ratio(row: Row, column: str, base: str) -> float:
    return median(ours["rate"] / theirs["rate"] for ours, theirs in zip(row[column], row[base], strict=True))


def show(number: float) -> str:
    return f"{float(f'{number:.3g}'):,.0f}" if number >= 100 else f"{number:.3g}"


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] + ["--:"] * (len(head) - 1), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def host_tables(host: Results) -> str:
    rows = []
    for name, (title, target) in HOST.items():
        row = host[name]
        limit = f"{ratio(row, 'rsock', 'limit'):.0%} of {show(value(row, 'limit'))}" if "limit" in row else ""
        figures = (value(row, "tcp"), value(row, "rsock"), ratio(row, "rsock", "tcp"))
        rows.append([title, *map(show, figures), str(target or ""), limit])
    call, start = (value(host["overhead"], column, "added") for column in ("call", "start"))
    cost = f"A hooked call on a file takes {call:.0f} ns longer, and the start of a process {start:.0f} µs.\n"
    send, receive = (value(host["steps"], "rsock", way) for way in ("send", "receive"))
    cost += f"On a busy lane, a 64 B write that wakes its reader runs {send:.0f} instructions, and a 64 B read {receive:.0f}.\n"
    return table(["Each second", "TCP", "rsock", "Ratio", "Target", "Of the limit"], rows) + "\n" + cost


def guest_table(kernel: str, guest: Results) -> str:
    rows = []
    for name, (title, target) in GUEST.items():
        row = guest[name]
        rates = [show(value(row, column)) if column in row else "" for column in (*KINDS, "verbs")]
        rows.append([title, *rates, *(show(ratio(row, kind, "stock")) for kind in KINDS[1:]), target])
    head = ["Stock", "Native", "Anchored", "Raw verbs", "Native / stock", "Anchored / stock", "Target"]
    return table([f"Linux {kernel}, each second", *head], rows)


def counts_table(guest: Results) -> str:
    def line(title: str, name: str, figure: str) -> list[str]:
        return [title, *(show(round(value(guest[name], kind, figure), 3)) for kind in KINDS)]

    rows = [line("KiB pinned by an idle connection", "idle", "kib")]
    rows += [line(f"Instructions to {way} 64 B", "steps", way) for way in ("send", "receive")]
    for name, title in (("trips", "Round trip"), ("small", "64 B write"), ("large", "64 KiB write")):
        # Short copies are not counted.
        left_out = ("rate",) if name == "large" else ("rate", "copied")
        figures = [figure for figure in guest[f"count-{name}"]["native"][0] if figure not in left_out]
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
        parts.append(f'<path d="M{x(1)} {y}H{x(times)}" stroke="#2a6fb0" stroke-width="14"/>')
        parts.append(f'<text x="{x(max(times, 1)) + 5}" y="{y + 4}">{show(times)}×</text>')
    size = f'width="680" height="{bottom + 24}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def main() -> None:
    host, newer, older = (json.loads(Path(path).read_text()) for path in sys.argv[1:])
    blocks = {
        "host": host_tables(host),
        "rdma": guest_table("6.12", newer) + "\n" + guest_table("6.1", older),
        "counts": counts_table(newer),
    }
    page = DOCS / "performance.md"
    marked = r"(<!-- (\w+) -->\n).*?(<!-- end -->)"
    page.write_text(re.sub(marked, lambda mark: mark[1] + blocks[mark[2]] + mark[3], page.read_text(), flags=re.DOTALL))
    (DOCS / "speed.svg").write_text(chart(host))
    print(*blocks.values(), sep="\n")


if __name__ == "__main__":
    main()
