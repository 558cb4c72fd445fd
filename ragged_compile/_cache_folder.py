"""The one folder that holds what outlives a process: stored graphs and built kernels."""

from __future__ import annotations

import os
import stat
from pathlib import Path

VARIABLE = "RAGGED_COMPILE_CACHE_DIR"


def cache_root() -> Path:
    """The folder need not exist, and may be read-only."""
    if chosen := os.environ.get(VARIABLE):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    # The XDG specification says to ignore a relative path.
    base = os.environ.get("XDG_CACHE_HOME", "")
    base = base if os.path.isabs(base) else os.path.expanduser("~/.cache")
    return Path(os.path.abspath(base), "ragged_compile")


def make_folder(folder: Path) -> None:
    """Every user may read it, as an image's may need to, but no umask lets another write to it."""
    for level in reversed((folder, *folder.parents)):
        if not level.is_dir():
            level.mkdir(mode=0o755, exist_ok=True)


def open_to_others(path: Path) -> Path | None:
    """The file or folder, on the way to ``path``, through which another user could change it.

    What is loaded from the cache runs as code. Root is trusted. So is a sticky folder further up,
    such as /tmp, in which nobody can replace what another user owns.
    """
    if os.name != "posix":
        return None
    real = path.resolve()
    for level in (real, *real.parents):
        try:
            status = level.stat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        is_writable = status.st_mode & stat.S_IWOTH or (
            status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
        )
        is_sticky = status.st_mode & stat.S_ISVTX and level != real
        if status.st_uid not in (0, os.geteuid()) or (is_writable and not is_sticky):
            return level
    return None


def _is_own_group(group_id: int) -> bool:
    """Many systems give each user a group of their own, and let that group write by default."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    is_private = group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
    return is_private and user.pw_uid != 0
