"""How much of the machine this process may use. A container's limits count."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from pathlib import Path

_LIMITS = Path("/sys/fs/cgroup")


@functools.cache
def count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (_LIMITS / "cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


@functools.cache
def memory_bytes() -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):
        return min(installed, int((_LIMITS / "memory.max").read_text()))
    return installed
