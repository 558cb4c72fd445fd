"""A digest of our source, for the caches that hold what it has traced or rewritten."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    root = Path(__file__).parent
    # In a checkout, passes is a symlink, which rglob does not enter.
    for package in (root, root / "passes"):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()
