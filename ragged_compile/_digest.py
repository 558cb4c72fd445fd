"""A digest of our source, for the caches that hold what it has traced or rewritten."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

from . import passes


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for package in (Path(__file__).parent, Path(passes.__file__).parent):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()
