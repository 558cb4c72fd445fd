"""Measure every figure of docs/benchmarks.md again, and write its tables and the README's chart.

python benchmarks/update_docs.py BANKING77.txt GSM8K.txt SPEECH.wav [--only WORD ...]

Each block of that page names its command. The page is saved after every block.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from race import AS_RECORDS, machine

from ragged_compile._cache_folder import cache_root, make_folder

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs" / "benchmarks.md"
_COMMAND = re.compile(r"^<!-- measured -->\n`(.+)`$", re.M)
_END = "<!-- end -->"
_MOST_COLUMNS = 5
_INPUTS = ("banking77.txt", "gsm8k.txt", "speech.wav")  # as the page's commands name them


def table(records: Sequence[dict[str, Any]]) -> str:
    """Of races between the same contenders."""

    def cell(record: dict[str, Any], name: str) -> str:
        ms, speed = record["seconds"][name] * 1e3, record["seconds"][record["against"]] * 1e3
        digits = sum(ms < bound for bound in (100, 10, 0.1))
        return f"{ms:,.{digits}f} ({speed / ms:.2f}x)"

    names = list(records[0]["seconds"])
    rows = [["ms (speed)", *names]]
    rows += [[record["title"], *(cell(record, name) for name in names)] for record in records]
    if len(names) > _MOST_COLUMNS:
        rows = [list(column) for column in zip(*rows)]
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def as_markdown(printed: str, left_out: str = "") -> str:
    """Races become tables, a table stays one, and any other line becomes an item of a list."""
    lines = [line for line in printed.splitlines() if line.strip() and line != left_out]
    races: dict[tuple[str, ...], list[Any]] = {}
    for record in (json.loads(line) for line in lines if line.startswith("{")):
        races.setdefault(tuple(record["seconds"]), []).append(record)
    parts = list(map(table, races.values()))
    others = (line for line in lines if not line.startswith("{"))
    for is_table, group in itertools.groupby(others, lambda line: line.startswith("|")):
        items = [
            f"{'  ' * x.startswith(' ')}- {' '.join(x.split())}" if not is_table else x
            for x in group
        ]
        parts.append("\n".join(items))
    return "\n\n".join(parts)


def with_block(page: str, command: str, figures: str) -> str:
    start = page.index(head := f"<!-- measured -->\n`{command}`\n") + len(head)
    return page[:start] + f"\n{figures}\n\n" * bool(figures) + page[page.index(_END, start) :]


def run(command: str, files: dict[str, Path]) -> str:
    """Files that one command leaves for another lie in the cache's folder."""
    script, *given = shlex.split(command)
    paths = [files.get(word, HERE / word if word.startswith("../") else word) for word in given]
    make_folder(folder := cache_root() / "benchmarks")
    settings = os.environ | {AS_RECORDS: "1", "RAGGED_COMPILE_QUIET": "1"}
    arguments = [sys.executable, HERE / script, *paths]
    return subprocess.check_output(arguments, cwd=folder, env=settings, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in _INPUTS:
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="words of the commands to run")
    arguments = parser.parse_args()
    files = {name: getattr(arguments, name).resolve() for name in _INPUTS}
    commands, failed = _COMMAND.findall(PAGE.read_text()), []
    for command in dict.fromkeys(c for word in arguments.only for c in commands if word in c):
        start = time.perf_counter()
        try:
            figures = as_markdown(run(command, files), left_out=machine())
        except subprocess.CalledProcessError as error:
            print(f"{command} failed. It had printed:\n{error.output}", flush=True)
            failed.append(command)
        else:
            PAGE.write_text(with_block(PAGE.read_text(), command, figures))
            print(f"{command}: {time.perf_counter() - start:.0f} s", flush=True)
    if failed:
        raise SystemExit(f"These failed, and keep their old figures: {failed}")


if __name__ == "__main__":
    main()
