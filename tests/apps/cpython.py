"""Runs CPython's own socket tests on plain TCP and under a launcher, and lists those that only pass plain.

Usage: cpython.py LAUNCHER...
"""

import importlib
import json
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Iterator

MODULES = [
    "test_socket",
    "test_selectors",
    "test_epoll",
    "test_socketserver",
    "test_httplib",
    "test_httpservers",
    "test_ftplib",
    "test_ssl",
    "test_asyncio.test_streams",
    "test_asyncio.test_events",
    "test_asyncio.test_sendfile",
]
MODULE_LIMIT_S = 1200


def cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for item in suite:
        if isinstance(item, unittest.TestSuite):
            yield from cases(item)
        elif "VSOCK" not in item.id():
            yield item


def run_here(module: str, path: str) -> None:
    """Writes each test's name with what went wrong, or with "" if it passed."""
    loaded = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(f"test.{module}"))
    chosen = list(cases(loaded))
    outcomes = {case.id(): "" for case in chosen}
    result = unittest.TestResult()
    unittest.TestSuite(chosen).run(result)
    for case, text in result.errors + result.failures + result.skipped:
        # A subtest's name is its test's and then its parameters; a fixture's stands for a whole class.
        name = case.id()
        scope = name.partition("(")[2].rstrip(")") if name.startswith("setUp") else name.split()[0]
        outcomes.update({test: text or "skipped" for test in outcomes if f"{test}.".startswith(f"{scope}.")})
    with open(path, "w") as file:
        json.dump(outcomes, file)


def run(module: str, launcher: list[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, sys.executable, __file__, "--here", module, f"{folder}/outcomes"]
        subprocess.run(command, cwd=folder, timeout=MODULE_LIMIT_S, check=True, capture_output=True)
        with open(f"{folder}/outcomes") as file:
            outcomes: dict[str, str] = json.load(file)
        return outcomes


def main(launcher: list[str]) -> int:
    total = lost = 0
    for module in MODULES:
        passed = [name for name, problem in run(module, []).items() if not problem]
        ours = run(module, launcher)
        failures = {name: ours.get(name, "not run") for name in passed if ours.get(name) != ""}
        print(f"{module}: {len(passed) - len(failures)} of {len(passed)}", flush=True)
        for name, problem in failures.items():
            print(f"FAIL {name}\n{problem}", flush=True)
        total, lost = total + len(passed), lost + len(failures)
    print(f"{total - lost} of the {total} that pass on plain TCP pass under rsock")
    return 1 if lost or not total else 0


if __name__ == "__main__":
    if sys.argv[1] == "--here":
        run_here(*sys.argv[2:])
    else:
        sys.exit(main(sys.argv[1:]))
