"""Costs beside the speed-up: python benchmarks/scale.py [growth] [memory] [plain]

growth: pass time, run time and memory when the job is ten times the size.
memory: the process's size over 10,000 calls of changing shapes.
plain: compile time and run time against Inductor, on models with no padding.
"""

from __future__ import annotations

import argparse
import functools
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import transformers
from encoder import MeanPooled, peak_bytes
from race import machine, race
from torch import Tensor, nn

import ragged_compile
from ragged_compile import StringTensor, VarLenTensor, backend


def encoder(layers: int, width: int = 128) -> MeanPooled:
    config = transformers.BertConfig(
        vocab_size=100,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=4,
        num_hidden_layers=layers,
    )
    return MeanPooled(transformers.BertModel(config)).eval()


def batch(size: int, length: int) -> tuple[Tensor, Tensor]:
    mask = torch.arange(length) < torch.linspace(1, length, size)[:, None]
    return torch.randint(100, (size, length)), mask.long()


def pass_seconds(model: nn.Module) -> float:
    """The time from Dynamo's graph to the rewritten one."""
    taken = []

    def timed(module: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., object]:
        start = time.perf_counter()
        compiled = backend.ragged(module, inputs, options={"codegen": "aten"})
        taken.append(time.perf_counter() - start)
        return compiled

    torch.compile(model, backend=timed, dynamic=True)(*batch(8, 32))
    return sum(taken)


def growth() -> None:
    pass_seconds(encoder(1))
    few, many = pass_seconds(encoder(4)), pass_seconds(encoder(40))
    print(f"10x the layers: {many / few:.1f}x the pass time, from {few:.1f} s")
    model = encoder(2)
    compiled = ragged_compile.compile(model)
    sizes = {"usual": (32, 48), "10x the batch": (320, 48), "10x the length": (32, 480)}
    runs = {name: functools.partial(compiled, *batch(*size)) for name, size in sizes.items()}
    for run in runs.values():
        torch.testing.assert_close(run(), model(*run.args), atol=1e-4, rtol=1e-4)
    show_growth(runs)
    show_growth(
        {
            "usual": over_sequences(20_000),
            "10x the batch of the tensor classes": over_sequences(200_000),
        }
    )


def over_sequences(count: int) -> Callable[[], object]:
    lengths, padded = torch.randint(1, 17, (count,)), torch.randn(count, 16, 8)
    words = [f"word {number}" for number in range(count)]

    def run() -> object:
        sequences, strings = (
            VarLenTensor.from_padded(padded, lengths=lengths),
            StringTensor.from_list(words),
        )
        return sequences.softmax(1).amax(1), strings == strings.flip(0)

    return run


def show_growth(runs: Mapping[str, Callable[[], object]]) -> None:
    """Each run against the first."""
    seconds = race(runs, rounds=9, unchecked=tuple(runs))
    peaks = {name: peak_bytes(run) for name, run in runs.items()}
    for name in list(runs)[1:]:
        ratios = seconds[name] / seconds["usual"], peaks[name] / peaks["usual"]
        print("{}: {:.1f}x the run time, {:.1f}x the memory".format(name, *ratios))


def memory() -> None:
    compiled, sizes = ragged_compile.compile(encoder(1, 64), freeze=True), random.Random(0)
    compiled(*batch(40, 100))
    for call in range(1, 10_001):
        compiled(*batch(sizes.randint(2, 40), sizes.randint(2, 100)))
        if call in (1000, 5000, 10_000):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"after {call:,} calls: {pages * os.sysconf('SC_PAGESIZE') / 2**20:.0f} MiB")


def plain() -> None:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512]
    )
    resnet = transformers.ResNetForImageClassification(config).eval()
    layers = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    models = {
        "ResNet-18": (lambda x: resnet(x).logits, torch.randn(4, 3, 128, 128)),
        "MLP": (nn.Sequential(*layers), torch.randn(256, 1024)),
    }
    for name, (model, x) in models.items():
        # The first round fills the cache of C++ code, which the two backends share.
        first_calls: dict[str, list[float]] = {"inductor": [], "ragged": []}
        for _ in range(4):
            torch.compiler.reset()
            runs = {b: functools.partial(torch.compile(model, backend=b), x) for b in first_calls}
            for which, run in runs.items():
                with torch.compiler.config.patch(cache_key_tag=os.urandom(8).hex()):
                    start = time.perf_counter()
                    run()
                    first_calls[which].append(time.perf_counter() - start)
        theirs, ours = (statistics.median(times[1:]) for times in first_calls.values())
        seconds = race(runs, rounds=41)
        print(
            f"{name}: {seconds['ragged'] / seconds['inductor']:.2f}x Inductor's run time; "
            f"compiles in {ours:.2f} s against {theirs:.2f} s, and both take "
            f"{first_calls['inductor'][0] - theirs:.0f} s more the first time"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (growth, memory, plain)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    print(machine())
    with torch.no_grad():
        for name in parser.parse_args().parts or parts:
            parts[name]()
