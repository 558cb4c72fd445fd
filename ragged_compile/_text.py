"""Read a file that holds one text a line. Imports no torch."""

from __future__ import annotations

import io
import json
import warnings
from pathlib import Path

ENCODING_HELP = "the text's encoding, such as cp1252 (default: UTF-8, or as a byte-order mark says)"

_WAY_OUT = "Save the file as UTF-8, or name its encoding with --encoding."


def read_lines(path: str | Path, encoding: str | None = None) -> list[str]:
    """The file's lines, stripped, without the blank ones. Any fault is a one-line ValueError."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    is_guess = encoding is None
    encoding = json.detect_encoding(data) if encoding is None else encoding
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(
            f"--encoding takes a text encoding, such as utf-16-le or cp1252, but got {encoding!r}"
        ) from None
    except UnicodeDecodeError as error:
        # A codec that drops a byte-order mark may count from just after it.
        start = len(data) - len(error.object) + error.start
        line = len(_split(data[:start].decode(encoding, "replace")))
        raise ValueError(
            f"{path}, line {line}: byte {data[start]:#04x} is not valid "
            f"{encoding.upper().removesuffix('-SIG')}. {_WAY_OUT}"
        ) from None
    except UnicodeError as error:
        raise ValueError(f"cannot read {path} as {encoding}: {error}. {_WAY_OUT}") from None
    if "\0" in text:
        line = len(_split(text.partition("\0")[0]))
        raise ValueError(
            f"{path}, line {line}: a NUL character, so this is not plain text in {encoding}. "
            "If it is UTF-16 or UTF-32, say so with --encoding, as in --encoding utf-16-le."
        )
    lines = [line.strip() for line in _split(text.removeprefix("\ufeff"))]
    if not any(lines):
        raise ValueError(f"{path} holds no text. Expected one text a line.")
    if is_guess and encoding.endswith(("-le", "-be")):
        warnings.warn(
            f"{path} has no byte-order mark, and was read as {encoding}. That is a guess, which "
            "holds if it starts with a Latin letter. Name its encoding with --encoding.",
            stacklevel=2,
        )
    return [line for line in lines if line]


def _split(text: str) -> list[str]:
    # str.splitlines would also split at form feeds and Unicode separators inside a text.
    return io.StringIO(text, newline=None).read().split("\n")
