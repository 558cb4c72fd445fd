"""Time contenders in turn, check their outputs, and print ratios."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping

import torch

from ragged_compile.testing.timing import Contenders, machine, median_seconds

__all__ = ["Contenders", "machine", "race", "show"]

AS_RECORDS = "BENCHMARK_RECORDS"  # set by update_docs.py, which makes tables of the records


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
    return median_seconds(contenders, rounds)


def show(title: str, seconds: Mapping[str, float], against: str) -> None:
    """Print each time, and how many times faster it is than ``against``."""
    if os.environ.get(AS_RECORDS):
        return print(json.dumps({"title": title, "seconds": seconds, "against": against}))
    print(f"\n{title}")
    width = max(map(len, seconds))
    for name, taken in seconds.items():
        ratio = seconds[against] / taken
        print(f"  {name:<{width}} {taken * 1e3:10.2f} ms {ratio:7.2f}x {against}", flush=True)
