"""The Ray example, with one worker and with two: python benchmarks/scale_out.py TEXT_FILE"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ragged_compile._text import ENCODING_HELP, read_lines

JOB = Path(__file__).resolve().parents[1] / "examples" / "scale_out" / "embed_parquet.py"
FILES = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts")
    parser.add_argument("--encoding", help=ENCODING_HELP)
    arguments = parser.parse_args()
    rows = pa.table({"text": read_lines(arguments.texts, arguments.encoding)})
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "texts")).mkdir()
        for number in range(FILES):
            pq.write_table(rows, source / f"{number}.parquet")
        for workers in ("1", "2"):
            flags = "--precision", "int8", "--workers", workers
            command = [sys.executable, JOB, source, Path(folder, workers), *flags]
            printed = subprocess.check_output(command, text=True).splitlines()
            print(
                f"With --workers {workers}:", next(x for x in printed if x.startswith("Embedded"))
            )


if __name__ == "__main__":
    main()
