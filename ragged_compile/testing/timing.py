"""Time contenders in turn, so that a busy machine slows them all alike."""

from __future__ import annotations

import gc
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

Contenders = Mapping[str, Callable[[], Any]]

# Thread pools spin for a while after their last job, which would slow the next contender.
SETTLE_SECONDS = 0.05


def machine() -> str:
    """Describe the hardware, for the head of a table."""
    name = platform.processor() or platform.machine()
    info = Path("/proc/cpuinfo")
    if info.exists():
        lines = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        name = lines[0].partition(":")[2].strip() if lines else name
    isa = torch.backends.cpu.get_cpu_capability()
    return f"{name}, {isa}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def median_seconds(contenders: Contenders, rounds: int) -> dict[str, float]:
    """Each contender's median over interleaved rounds. They must be warm already."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    gc.collect()
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}
