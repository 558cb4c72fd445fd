"""Read a file that holds one text a line. Imports no torch."""

from __future__ import annotations

import io
import json
from pathlib import Path


def read_lines(path: str | Path) -> list[str]:
    """The file's lines, stripped, without the blank ones. Any fault is a one-line ValueError."""
    try:
        data = Path(path).read_bytes()
        # Tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte-order mark.
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise ValueError(
            f"{path}, line {line}: byte {error.object[error.start]:#04x} is not valid "
            f"{error.encoding.upper()}. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not plain text. Save it as UTF-8.")
    # str.splitlines would also split at form feeds and Unicode separators inside a text.
    lines = [line.strip() for line in io.StringIO(text, newline=None)]
    if not any(lines):
        raise ValueError(f"{path} holds no text. Expected one text a line.")
    return [line for line in lines if line]
