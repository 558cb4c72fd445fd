"""The linear and attention kernels alone, beside what torch has for the same job.

python benchmarks/raw_ops.py [linear] [attention]
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from race import machine, race, show
from torch import Tensor

from ragged_compile import ops

# Inputs, the outputs of each weight, activation, gated.
Layer = tuple[int, tuple[int, ...], str, bool]
ENCODER: list[Layer] = 6 * [
    (384, (384, 384, 384), "none", False),
    (384, (384,), "none", False),
    (384, (1536,), "gelu", False),
    (1536, (384,), "none", False),
]
DECODER: list[Layer] = 30 * [
    (576, (576, 192, 192), "none", False),
    (576, (576,), "none", False),
    (576, (1536, 1536), "silu", True),
    (1536, (576,), "none", False),
]


def race_linears(name: str, layers: list[Layer], row_counts: list[int], dtype: torch.dtype) -> None:
    """A whole model's layers in turn, so that the weights come from memory as they do in use."""
    weights = [
        [torch.empty(n, k).uniform_(-0.05, 0.05).to(dtype) for n in widths]
        for k, widths, _, _ in layers
    ]
    merged = [torch.cat(group) for group in weights]

    def ours(inputs: dict[int, Tensor], frozen: bool) -> Tensor:
        for (k, _, activation, gated), group in zip(layers, weights):
            biases = [None] * len(group)
            y = ops.linear(
                inputs[k], group, biases, activation=activation, gated=gated, frozen=frozen
            )
        return y

    def library(
        inputs: dict[int, Tensor], matrices: list[Tensor], product: Callable[..., Tensor]
    ) -> Tensor:
        for (k, _, activation, gated), matrix in zip(layers, matrices):
            y = product(inputs[k], matrix, "none" if gated else activation)
            if gated:
                gate, up = y.chunk(2, -1)
                y = ops.ACTIVATIONS[activation](gate) * up
        return y

    def blas(x: Tensor, weight: Tensor, activation: str) -> Tensor:
        return ops.ACTIVATIONS[activation](F.linear(x, weight))

    def onednn(x: Tensor, weight: Tensor, activation: str) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, activation, [], "none")

    for rows in row_counts:
        inputs = {k: torch.randn(rows, k).to(dtype) for k, _, _, _ in layers}
        contenders = {"F.linear": partial(library, inputs, merged, blas)}
        if torch.backends.mkldnn.is_available():
            packed = [torch.ops.mkldnn._reorder_linear_weight(weight, rows) for weight in merged]
            contenders["oneDNN"] = partial(library, inputs, merged, onednn)
            contenders["oneDNN, packed"] = partial(library, inputs, packed, onednn)
        contenders["ragged"] = partial(ours, inputs, False)
        contenders["ragged, frozen"] = partial(ours, inputs, True)
        repeats = max(1, 1000 // (len(layers) * max(rows // 16, 1) * 4))
        report(f"{name}, {rows} rows, {dtype}", contenders, repeats, dtype)


def report(title: str, contenders: dict, repeats: int, dtype: torch.dtype = torch.float32) -> None:
    def repeated(run: Callable[[], object]) -> object:
        for _ in range(repeats - 1):
            run()
        return run()

    seconds = race(
        {name: partial(repeated, run) for name, run in contenders.items()},
        tolerance=1e-4 if dtype == torch.float32 else 5e-2,
    )
    show(title, {name: taken / repeats for name, taken in seconds.items()}, next(iter(seconds)))


def linear() -> None:
    race_linears("encoder linears", ENCODER, [14, 450, 2000], torch.float32)
    race_linears("encoder linears", ENCODER, [450], torch.bfloat16)
    race_linears("decoder linears", DECODER, [4], torch.float32)


def race_dense(title: str, queries: tuple[int, ...], keys: tuple[int, ...], mask: Tensor) -> None:
    query, key, value = torch.randn(queries), torch.randn(keys), torch.randn(keys)
    contenders = {
        "SDPA": lambda: F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True),
        "ragged": lambda: ops.dense_attention(query, key, value, mask=mask),
    }
    report(title, contenders, 10)


def race_sequences(lengths: list[int], training: bool) -> None:
    """SDPA gets its inputs already padded, and is charged only for picking the real rows."""
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    padded = torch.randn(3, *real.shape, 12, 32, requires_grad=training)
    packed = padded.detach()[:, real].requires_grad_(training)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)])

    def sdpa() -> Tensor:
        output = F.scaled_dot_product_attention(*padded.transpose(2, 3), real[:, None, None])
        output = output.transpose(1, 2)[real]
        return torch.autograd.grad(output.sum(), padded)[0][:, real] if training else output

    def ours() -> Tensor:
        output = ops.attention(*packed, offsets, offsets)
        return torch.autograd.grad(output.sum(), packed)[0] if training else output

    title = f"{len(lengths)} sequences of {min(lengths)} to {max(lengths)}, 12 heads of 32"
    report(title + (", with backward" if training else ""), {"SDPA": sdpa, "ragged": ours}, 5)


def attention() -> None:
    keep = torch.rand(4, 1, 1, 2048) > 0.1
    race_dense("decode, 32 heads on 8, 2048 keys", (4, 32, 1, 128), (4, 8, 2048, 128), keep)
    causal = torch.ones(550, 550, dtype=torch.bool).tril()
    race_dense("prefill, 9 heads on 3, causal mask", (1, 9, 550, 64), (1, 3, 550, 64), causal)
    for training in (False, True):
        race_sequences(torch.linspace(30, 100, 32).int().tolist(), training)


def main() -> None:
    parts = {"linear": linear, "attention": attention}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {list(parts)}; all by default")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {list(parts)}")
    torch.manual_seed(0)
    print(machine())
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
