"""Time contenders in turn, check their outputs, and print ratios."""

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


def race(
    contenders: Contenders,
    *,
    rounds: int = 5,
    tolerance: float = 1e-4,
    unchecked: tuple[str, ...] = (),
) -> dict[str, float]:
    """Return each contender's median seconds over interleaved rounds.

    An untimed first round compiles, and compares every output with the first contender's.
    """
    expected = None
    for name, run in contenders.items():
        output = run()
        if expected is None:
            expected = output
        elif name not in unchecked:
            torch.testing.assert_close(
                output, expected, rtol=tolerance, atol=tolerance, msg=f"{name}: {{}}".format
            )

    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    gc.collect()
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def show(title: str, seconds: Mapping[str, float], against: str) -> None:
    """Print each time, and how many times faster it is than ``against``."""
    print(f"\n{title}")
    width = max(map(len, seconds))
    for name, taken in seconds.items():
        ratio = seconds[against] / taken
        print(f"  {name:<{width}} {taken * 1e3:10.2f} ms {ratio:7.2f}x {against}", flush=True)
