"""The files that hold stored graphs. Any number of processes may share their folder."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from .._cache_folder import VARIABLE, cache_root, make_folder, open_to_others

FORMAT = 1
LIMIT_VARIABLE = "RAGGED_COMPILE_CACHE_MB"
DEFAULT_MB = 512
# How many entries under one key a lookup tries. They differ in sizes, constants or code.
MOST_TRIED = 64
PATIENCE_SECONDS = 120

_HEADER = f"ragged_compile graph, format {FORMAT}\n".encode()
_CHECKSUM_BYTES = 32

_warned: set[str] = set()


def size_limit() -> int:
    """In bytes. At 0 nothing is stored or loaded."""
    given = os.environ.get(LIMIT_VARIABLE) or DEFAULT_MB
    with contextlib.suppress(ValueError, OverflowError):
        if float(given) >= 0:
            return int(float(given) * 2**20)
    _warn_once(f"{LIMIT_VARIABLE} must be a number of megabytes, but is {given!r}, and is ignored.")
    return DEFAULT_MB * 2**20


def read(key: str) -> Iterator[tuple[Path, bytes]]:
    """The whole entries under a key, the last used first. Any other is removed."""
    for path, _ in _by_last_use(_folder(), f"{key}-*.graph")[:MOST_TRIED]:
        try:
            if not _is_private(path):
                continue
            content = path.read_bytes()
        except OSError:
            continue
        payload = content[len(_HEADER) + _CHECKSUM_BYTES :]
        if content == _sealed(key, payload):
            yield path, payload
        else:
            remove(path)


def names(key: str) -> set[Path]:
    return {path for path, _ in _by_last_use(_folder(), f"{key}-*.graph")}


def write(key: str, name: str, payload: bytes) -> None:
    """Raises `OSError` if the folder cannot take it."""
    folder = _folder()
    make_folder(folder)
    if not _is_private(folder):
        raise PermissionError(f"other users can write to {folder}")
    draft = folder / f"{uuid.uuid4().hex}.draft.graph"
    try:
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o644)) as file:
            file.write(_sealed(key, payload))
        draft.replace(folder / f"{key}-{name}.graph")
    finally:
        remove(draft)
    room = size_limit()
    for path, size in _by_last_use(folder, "*.graph"):
        room -= size
        if room < 0:
            remove(path)


@contextlib.contextmanager
def one_at_a_time(key: str) -> Iterator[None]:
    """Wait for any other process that is making an entry under this key, but not for ever."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            make_folder(folder := _folder())
            if size_limit() and _is_private(folder):
                # Keys share a few files, which can therefore stay.
                held.enter_context(FileLock(folder / f"{key[:2]}.lock", timeout=PATIENCE_SECONDS))
        yield


def mark_used(path: Path | None) -> None:
    with contextlib.suppress(OSError):
        if path is not None:
            os.utime(path)


def remove(path: Path | None) -> None:
    with contextlib.suppress(OSError):
        if path is not None:
            path.unlink()


def _folder() -> Path:
    # With links resolved, the path that is checked is the one that is read.
    return Path(os.path.realpath(cache_root() / "graphs"))


def _sealed(key: str, payload: bytes) -> bytes:
    return _HEADER + hashlib.sha256(key.encode() + payload).digest() + payload


def _by_last_use(folder: Path, pattern: str) -> list[tuple[Path, int]]:
    found = []
    with contextlib.suppress(OSError):
        for path in folder.glob(pattern):
            with contextlib.suppress(OSError):
                status = path.stat()
                found.append((status.st_mtime_ns, path, status.st_size))
    return [(path, size) for _, path, size in sorted(found, reverse=True)]


def _is_private(path: Path) -> bool:
    if (culprit := open_to_others(path)) is not None:
        _warn_once(
            f"stored graphs are not used, because another user can change {culprit}. Make it "
            f"yours or root's and run `chmod go-w` on it, or set {VARIABLE} to another folder."
        )
    return culprit is None


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"ragged_compile: {message}", RuntimeWarning, stacklevel=2)
