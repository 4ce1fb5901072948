"""Prints the licence notices of the crates that are linked into the command and the libraries.

notices.py [APACHE]

APACHE is the path of the Apache License on the target system, if it has one. Its text is then left out.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STANDARD_LIBRARY = (
    "Rust's standard library (MIT OR Apache-2.0)\n\n"
    "Copyright (c) The Rust Project Contributors. It is used under the terms of the MIT licence above."
)


def cargo(*words: str) -> str:
    return subprocess.run(["cargo", *words, "--locked"], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def texts_in(folder: Path, terms: str, apache: str | None) -> list[str]:
    """Where a crate offers the MIT licence or Apache's, rsock takes the first."""
    files = [path for path in sorted(folder.iterdir()) if re.match("licen[cs]e|copying|notice", path.name, re.I)]
    texts = [path.read_text().strip() for path in files if path.is_file()]
    is_apache = re.compile(r"Apache License\s+Version 2\.0, January 2004").search
    if "MIT" in terms and not all(map(is_apache, texts)):
        return [text for text in texts if not is_apache(text)]
    return [f"The Apache License 2.0 is in {apache}." if apache and is_apache(text) else text for text in texts]


def main() -> None:
    apache = sys.argv[1] if len(sys.argv) > 1 else None
    tree = cargo("tree", "--workspace", "--edges", "normal,no-proc-macro", "--prefix", "none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    platform = re.findall(r"host: (\S+)", subprocess.check_output(["rustc", "-vV"], text=True))[0]
    packages = json.loads(cargo("metadata", "--format-version", "1", "--filter-platform", platform))["packages"]
    sections = [(ROOT / "LICENSE").read_text().strip(), STANDARD_LIBRARY]
    for package in packages:
        if package["source"] and (package["name"], f"v{package['version']}") in linked:
            texts = texts_in(Path(package["manifest_path"]).parent, package["license"], apache)
            # A few crates are published without their licence's file.
            authors = ", ".join(package["authors"]) or f"the authors of {package['name']}"
            texts = texts or [f"Copyright (c) {authors}. The licence is that of {package['repository']}."]
            sections.append("\n\n".join([f"{package['name']} {package['version']} ({package['license']})", *texts]))
    print(f"\n\n{'-' * 79}\n".join(sections))


if __name__ == "__main__":
    main()
