"""Checks the README and docs/ against the product. tests/host/docs-tests runs it, in namespaces with rsock installed."""

import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PAGES = [Path("README.md"), Path("CHANGELOG.md"), *sorted(Path("docs").glob("*.md"))]
COMMANDS = re.findall(r"^  ([a-z]+) ", subprocess.check_output(["rsock", "--help"], text=True), re.M)
# The commands are typed one after the other, by someone who may use sudo. One address stands for both hosts.
PRELUDE = """set -e -o pipefail
sudo() { "$@"; }
ip link set lo up
ip address add 192.0.2.1/32 dev lo
"""


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        name, _, heading = target.partition("#")
        file = page.parent / name if name else page
        if not file.exists() or (heading and heading not in headings(file)):
            yield f"{page}: no {target}"


def unknown_flags(page):
    for command, rest in re.findall(rf"(?:^|[`;] ?|sudo )rsock ({'|'.join(COMMANDS)})\b([^`\n#]*)", page.read_text(), re.M):
        usage = subprocess.check_output(["rsock", command, "--help"], text=True)
        for flag in re.findall(r"--[a-z-]+", rest.split(" -- ")[0]):
            if not re.search(rf"{flag}\b", usage):
                yield f"{page}: rsock {command} has no {flag}"


def failed_commands(page):
    blocks = re.findall(r"(<!-- not run here: .* -->\n)?```sh\n((?s:.*?))```", page.read_text())
    script = "sleep 1\n".join(block for excuse, block in blocks if not excuse)
    if not script:
        return []
    with tempfile.TemporaryDirectory() as home:
        apart = "timeout 300 unshare --net --pid --kill-child --mount-proc env HOME="
        command = [*shlex.split(apart + home), "bash", "-c", PRELUDE + script]
        result = subprocess.run(command, cwd=home, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"{page}: ran {script.count(chr(10))} lines")
    return [f"{page}: its commands ended with {result.returncode}:\n{result.stdout}"] if result.returncode else []


with ThreadPoolExecutor(2) as pool:
    faults = [fault for found in pool.map(failed_commands, PAGES) for fault in found]
faults += [fault for page in PAGES for check in (broken_links, unknown_flags) for fault in check(page)]
sys.exit("\n".join(faults) or None)
