"""The linear and attention kernels alone, beside what torch has for the same job.

python benchmarks/raw_kernels.py [encoder] [decoder] [training] [attention] [overhead]
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from race import Contenders, machine, race, show
from torch import Tensor

from ragged_compile import ops

# Inputs, the outputs of each weight, activation, gated.
Layer = tuple[int, tuple[int, ...], str, bool]
# One layer of all-MiniLM-L6-v2, and one of SmolLM2-135M.
ENCODER: list[Layer] = [
    (384, (384, 384, 384), "none", False),
    (384, (384,), "none", False),
    (384, (1536,), "gelu", False),
    (1536, (384,), "none", False),
]
DECODER: list[Layer] = [
    (576, (576, 192, 192), "none", False),
    (576, (576,), "none", False),
    (576, (1536, 1536), "silu", True),
    (1536, (576,), "none", False),
]
SHORTEST_TIMING_SECONDS = 0.04
READ_ONCE = "reading them once"


def report(title: str, contenders: Contenders, dtype: torch.dtype = torch.float32) -> None:
    """Race the contenders, each repeated often enough to be timed."""

    def repeated(run: Callable[[], object], repeats: int) -> object:
        for _ in range(repeats - 1):
            run()
        return run()

    repeats = {}
    for name, run in contenders.items():
        run()
        start = time.perf_counter()
        run()
        repeats[name] = 1 + int(SHORTEST_TIMING_SECONDS / (time.perf_counter() - start))
    seconds = race(
        {name: partial(repeated, run, repeats[name]) for name, run in contenders.items()},
        tolerance=1e-4 if dtype == torch.float32 else 5e-2,
        unchecked=(READ_ONCE,),
    )
    show(title, {name: seconds[name] / repeats[name] for name in seconds}, next(iter(seconds)))


def race_linears(
    name: str,
    layers: list[Layer],
    row_counts: list[int],
    dtype: torch.dtype,
    saved_as: torch.dtype = torch.float32,
) -> None:
    """A whole model's layers in turn, so that the weights come from memory as they do in use."""
    weights = [
        [torch.empty(n, k).uniform_(-0.05, 0.05).to(saved_as).to(dtype) for n in widths]
        for k, widths, _, _ in layers
    ]
    merged = [torch.cat(group) for group in weights]
    flat = torch.cat([matrix.flatten() for matrix in merged])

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
        if torch.backends.mkldnn.is_available() and dtype == torch.float32:
            prepacked = [torch.ops.mkldnn._reorder_linear_weight(weight, rows) for weight in merged]
            contenders["oneDNN"] = partial(library, inputs, merged, onednn)
            contenders["oneDNN, prepacked"] = partial(library, inputs, prepacked, onednn)
        contenders["ragged"] = partial(ours, inputs, False)
        contenders["ragged, frozen"] = partial(ours, inputs, True)
        if rows <= 8:
            contenders[READ_ONCE] = flat.sum
        report(f"{name}, {rows} rows, {dtype}", contenders, dtype)


def encoder() -> None:
    race_linears("6 encoder layers' weights", 6 * ENCODER, [14, 100], torch.float32)
    race_linears("1 encoder layer's weights", ENCODER, [450, 3000], torch.float32)
    race_linears("1 encoder layer's weights", ENCODER, [450], torch.bfloat16)


def decoder() -> None:
    race_linears("30 decoder layers' weights", 30 * DECODER, [1, 4, 8], torch.float32)
    race_linears("the same, saved as bfloat16", 30 * DECODER, [4], torch.float32, torch.bfloat16)


def training() -> None:
    x, upstream = torch.randn(2, 450, 384)
    up, down = torch.randn(1536, 384) / 20, torch.randn(384, 1536) / 400
    leaves = [tensor.requires_grad_() for tensor in (x, up, down)]

    def stock() -> tuple[Tensor, ...]:
        return torch.autograd.grad(F.linear(F.gelu(F.linear(x, up)), down), leaves, upstream)

    def ours() -> tuple[Tensor, ...]:
        hidden = ops.linear(x, [up], [None], activation="gelu")
        return torch.autograd.grad(ops.linear(hidden, [down], [None]), leaves, upstream)

    report("feed-forward block and its backward, 450 rows", {"F.linear": stock, "ragged": ours})
    for dropout_p in (0.0, 0.1):
        race_sequences(6, 24, training=True, dropout_p=dropout_p)


def race_dense(title: str, queries: tuple[int, ...], keys: tuple[int, ...], mask: Tensor) -> None:
    query, key, value = torch.randn(queries), torch.randn(keys), torch.randn(keys)
    contenders = {
        "SDPA": lambda: F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True),
        "ragged": lambda: ops.dense_attention(query, key, value, mask=mask),
    }
    if queries[2] == 1:
        contenders[READ_ONCE] = lambda: (key.sum(), value.sum())
    report(title, contenders)


def race_beams(beams: int, prompt: int, own: int) -> None:
    """Thirty layers of one-token pages. SDPA gets a dense cache, and is not charged for it."""
    tails = prompt + torch.arange(own * beams).view(own, beams).t()
    table = torch.cat([torch.arange(prompt).expand(beams, -1), tails], 1)
    pools = [tuple(torch.randn(2, prompt + own * beams, 3, 64)) for _ in range(30)]
    dense = [[pages[table].transpose(1, 2).contiguous() for pages in pool] for pool in pools]
    query, steps = torch.randn(beams, 9, 64), torch.arange(beams + 1)
    offsets, rows = steps * (prompt + own), table.flatten()

    def sdpa() -> list[Tensor]:
        attend = partial(F.scaled_dot_product_attention, query[:, :, None], enable_gqa=True)
        return [attend(*cache)[:, :, 0] for cache in dense]

    def ours() -> list[Tensor]:
        return [ops.attention(query, *pool, steps, offsets, key_rows=rows) for pool in pools]

    title = f"{beams} beams that share {prompt} of {prompt + own} keys, 30 layers"
    report(title, {"SDPA": sdpa, "ragged": ours})


def race_sequences(shortest: int, longest: int, training: bool, dropout_p: float = 0.0) -> None:
    """SDPA gets its inputs already padded, and is charged only for picking the real rows."""
    lengths = torch.linspace(shortest, longest, 32).int().tolist()
    real = torch.arange(longest) < torch.tensor(lengths)[:, None]
    padded = [torch.randn(*real.shape, 12, 32, requires_grad=training) for _ in range(3)]
    packed = [part.detach()[real].requires_grad_(training) for part in padded]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)])

    # Two dropouts draw differently, so only their shapes can be compared.
    def checked(output: Tensor) -> object:
        return output.shape if dropout_p else output

    def sdpa() -> object:
        heads_first = (part.transpose(1, 2) for part in padded)
        output = F.scaled_dot_product_attention(*heads_first, real[:, None, None], dropout_p)
        output = output.transpose(1, 2)[real]
        return checked(torch.autograd.grad(output.sum(), padded)[0][real] if training else output)

    def ours() -> object:
        output = ops.attention(*packed, offsets, offsets, dropout_p=dropout_p)
        return checked(torch.autograd.grad(output.sum(), packed)[0] if training else output)

    title = f"32 sequences of {shortest} to {longest}, 12 heads of 32"
    title += f", with backward, dropout {dropout_p}" if training else ""
    report(title, {"SDPA": sdpa, "ragged": ours})


def attention() -> None:
    race_sequences(6, 24, training=False)
    race_sequences(30, 100, training=False)
    causal = torch.ones(550, 550, dtype=torch.bool).tril()
    race_dense("prefill, 9 heads on 3, causal mask", (1, 9, 550, 64), (1, 3, 550, 64), causal)
    keep = torch.rand(4, 1, 1, 2048) > 0.1
    race_dense("decode, 32 heads on 8, 2048 keys", (4, 32, 1, 128), (4, 8, 2048, 128), keep)
    race_beams(4, 550, 16)


def overhead() -> None:
    """The raw op, as a compiled graph calls it, on too little work to matter."""
    x, weight, bias = torch.randn(1, 16), torch.randn(16, 16), torch.randn(16)
    raw = torch.ops.ragged._linear.default
    contenders = {
        "F.linear": lambda: [F.linear(x, weight, bias) for _ in range(1000)][-1],
        "ragged": lambda: [raw(x, [weight], [bias], "none", False, True) for _ in range(1000)][-1],
    }
    report("1000 calls of a 16 x 16 linear", contenders)


def main() -> None:
    parts = {part.__name__: part for part in (encoder, decoder, training, attention, overhead)}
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
