"""Fails on a function of the installed C library that may take or make a descriptor and that nobody has judged.

    libc_audit.py PRELOAD

The functions come from the library's symbol table, and their prototypes from its headers. Each one that could involve
a descriptor, or that has no prototype, must be hooked or have a reason in unhooked.txt. So must every second name of
a hooked function, and a hooked function whose versions differ must be exported in each version.
"""

import fnmatch
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

COMPILER = ["cc", "-D_GNU_SOURCE", "-D_FORTIFY_SOURCE=2", "-O2", "-w", "-xc", "-"]
# Headers name their parameters. These are the names that glibc gives to descriptors, and to pointers to them.
TAKES_DESCRIPTOR = re.compile(
    r"\b(int|mqd_t) (\* ?)?(\w*(fd|fildes|des|sock|master|slave)\w*|__s\b)"
    r"|\b(fd_set|struct (pollfd|aiocb|aiocb64|m?msghdr)|posix_spawn_file_actions_t)\b"
)
RETURNS_HANDLE = re.compile(r"^(FILE|DIR|FTS|FTS64) \*|^mqd_t")
# A returned descriptor is a plain int, so there only the name can tell.
TELLING_NAME = re.compile(
    r"open|creat|fd|sock|pipe|mk\w*temp|notify|pty|tty|dup|accept|mount|fspick|resvport|rcmd|rexec|getpt|spawn|fork"
    r"|clone|exec|system|wordexp|daemon|attach|(^|_)(p?read|p?write|send|recv|close|poll|select|connect)"
)


class Export(NamedTuple):
    name: str
    version: str
    address: str


def output(*command: str, source: str = "") -> str:
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout


def exports(library: str) -> list[Export]:
    rows = (line.split() for line in output("nm", "-D", "--defined-only", library).splitlines())
    functions = ((address, *name.replace("@@", "@").partition("@")) for address, kind, name in rows if kind in "TWi")
    return [Export(name, version, address) for address, name, _, version in functions if version != "GLIBC_PRIVATE"]


def prototypes() -> dict[str, str]:
    """The declaration of each function in the C library's public headers."""
    installed = output("dpkg", "-L", "libc6-dev").split()
    headers = {re.sub(r"^/usr/include/([\w-]+-linux-gnu/)?", "", path) for path in installed if path.endswith(".h")}
    # The rest are parts of other headers, or exist only to say that they are obsolete.
    public = (name for name in sorted(headers) if not re.match(r"bits/|gnu/|finclude/|regexp\.h|sys/(elf|vm86)", name))
    text = output(*COMPILER, "-E", "-P", source="".join(f"#include <{name}>\n" for name in public))
    declarations = (part.strip().removeprefix("extern ") for part in re.split("[;{}]", " ".join(text.split())))
    named = ((re.match(r"[\w *]+[ *](\w+) ?\(", declaration), declaration) for declaration in declarations)
    return {match[1]: declaration for match, declaration in named if match and not declaration.startswith("return")}


def may_involve_descriptor(name: str, prototype: str) -> bool:
    if not prototype:
        return True
    parameters = prototype.partition("(")[2]
    return bool(TAKES_DESCRIPTOR.search(parameters) or RETURNS_HANDLE.search(prototype) or TELLING_NAME.search(name))


def excused_patterns() -> list[str]:
    """Each paragraph of the list is a reason, as a comment, and then the names that it covers."""
    patterns = []
    for paragraph in Path(__file__).with_name("unhooked.txt").read_text().split("\n\n"):
        assert paragraph.startswith("# "), f"no reason is given for {paragraph}"
        patterns += [word for line in paragraph.splitlines() if not line.startswith("#") for word in line.split()]
    return patterns


def main() -> int:
    libc = exports(output("cc", "-print-file-name=libc.so.6").strip())
    ours = {(export.name, export.version) for export in exports(sys.argv[1])}
    declared, patterns = prototypes(), excused_patterns()
    assert TAKES_DESCRIPTOR.search(declared["read"]) and len(declared) > 1500, "the headers were not understood"

    def is_hooked(export: Export) -> bool:
        return (export.name, "") in ours or (export.name, export.version) in ours

    def is_excused(name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    addresses = defaultdict(set)
    for export in libc:
        addresses[export.name].add(export.address)
    hooked_at = {export.address: export.name for export in libc if is_hooked(export)}
    declared_at = {export.address: export.name for export in libc if export.name in declared}
    hooked_names = {name for name, _ in ours}

    faults, judged = set(), set()
    for export in libc:
        name = export.name
        if is_hooked(export):
            judged.add(name)
            if (name, "") in ours and len(addresses[name]) > 1:
                faults.add(f"{name}: its versions differ, but it has one hook for all")
        elif name in hooked_names:
            faults.add(f"{name}: version {export.version} has no hook")
        elif export.address in hooked_at:
            faults.add(f"{name}: a second name of {hooked_at[export.address]}")
        else:
            known_as = name if name in declared else declared_at.get(export.address, name)
            prototype = declared.get(known_as, "")
            if may_involve_descriptor(known_as, prototype):
                judged.add(name)
                if not is_excused(known_as):
                    faults.add(f"{name}: {prototype.split(' __attr')[0] or 'no prototype'}")
    print(*sorted(faults), f"{len(judged)} of {len(addresses)} functions judged; {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
