"""Time the tensor subclasses: eager overhead, a compiled block, and building strings.

python benchmarks/tensors.py --text banking77_queries.txt
"""

from __future__ import annotations

import argparse
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
import torch.nn.functional as F
from race import machine, race, show
from torch import Tensor, nn

from ragged_compile import StringTensor, VarLenTensor

TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
WIDTH, HEADS = 384, 12
CALLS = 200


class Block(nn.Module):
    """A plain pre-norm transformer block; only padded input needs the mask."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        normed = self.norm1(x)
        q, k, v = (
            project(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        x = x + self.out(mixed)
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def jagged(rows: list[Tensor]) -> Tensor:
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


def repeat(op: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    for _ in range(CALLS):
        result = op(x)
    return result.values() if isinstance(result, VarLenTensor) or result.is_nested else result


def overhead(options: argparse.Namespace) -> None:
    rows, weight = [torch.randn(n, 16) for n in (3, 5, 2, 6)], torch.randn(16, 16)
    ops: dict[str, Callable[[Tensor], Tensor]] = {
        "sin": lambda x: x.sin(),
        "add": lambda x: x + x,
        "linear": lambda x: F.linear(x, weight),
        "layer_norm": lambda x: F.layer_norm(x, (16,)),
        "transpose": lambda x: x.transpose(1, 2),
        "unflatten": lambda x: x.unflatten(-1, (2, 8)),
        "sum of rows": lambda x: x.sum(1),
        "softmax of rows": lambda x: x.softmax(1),
    }
    print("\nEager, microseconds a call, on 4 short rows: jagged / VarLenTensor")
    print(f"  {'':<16}{'no gradient':>18}{'with gradient':>18}")
    for name, op in ops.items():
        cells = []
        for training in (False, True):
            inputs = {"jagged": jagged(rows), "ours": VarLenTensor.from_list(rows)}
            runs = {k: partial(repeat, op, x.requires_grad_(training)) for k, x in inputs.items()}
            seconds = race(runs, rounds=3)
            cells.append(" / ".join(f"{taken / CALLS * 1e6:.0f}" for taken in seconds.values()))
        print(f"  {name:<16}{cells[0]:>18}{cells[1]:>18}", flush=True)


def token_counts(text: Path | None, count: int) -> list[int]:
    rng = random.Random(0)
    if text is None:
        return [4 + int(rng.expovariate(1 / 10)) for _ in range(count)]
    from transformers import AutoTokenizer

    lines = rng.sample(text.read_text().splitlines(), count)
    return [len(ids) for ids in AutoTokenizer.from_pretrained(TOKENIZER)(lines)["input_ids"]]


@torch.no_grad()
def block(options: argparse.Namespace) -> None:
    lengths = token_counts(options.text, options.batches * options.batch_size)
    rows = [torch.randn(length, WIDTH) for length in lengths]
    batches = [rows[i : i + options.batch_size] for i in range(0, len(rows), options.batch_size)]
    ours = [VarLenTensor.from_list(batch) for batch in batches]
    masks = [torch.arange(x.shape[1]) < x.lengths()[:, None] for x in ours]
    padded = [(x.to_padded(), mask[:, None, None]) for x, mask in zip(ours, masks)]
    model = Block().eval()

    def contender(calls: list[Any], real_rows: Callable[[Any], Tensor], **how: Any) -> Any:
        compiled = torch.compile(model, dynamic=True, isolate_recompiles=True, **how)
        return lambda: real_rows([compiled(*call) for call in calls][-1])

    values = lambda x: x.values()  # noqa: E731
    contenders = {
        "padded, Inductor": contender(padded, lambda x: x[masks[-1]]),
        "jagged, Inductor": contender([(jagged(batch),) for batch in batches], values),
        "VarLenTensor, Inductor": contender([(x,) for x in ours], values, fullgraph=True),
        "VarLenTensor, ragged": contender([(x,) for x in ours], values, backend="ragged"),
    }
    seconds = race(contenders, rounds=options.rounds)
    share = sum(lengths) / sum(mask.numel() for mask in masks)
    title = f"One block, {len(batches)} batches of {options.batch_size}, {share:.0%} real tokens"
    show(title, seconds, min(list(contenders)[:2], key=seconds.__getitem__))


def strings(options: argparse.Namespace) -> None:
    rng = random.Random(0)
    for count in (100_000, 1_000_000):
        words = [f"{rng.choice(['item', 'élément'])} {rng.getrandbits(32)}" for _ in range(count)]
        words[::100] = [None] * len(words[::100])  # type: ignore[list-item]
        assert StringTensor.from_list(words).to_arrow().to_pylist() == words
        contenders = {
            "pyarrow": partial(pa.array, words, pa.large_string()),
            "from_list": partial(StringTensor.from_list, words),
        }
        seconds = race(contenders, rounds=options.rounds, unchecked=("from_list",))
        show(f"{count:,} strings", seconds, "pyarrow")


def main() -> None:
    parts = {part.__name__: part for part in (overhead, block, strings)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--text", type=Path, help="one text a line; without it, random lengths")
    parser.add_argument("--batches", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(machine())
    torch.manual_seed(0)
    for name in [options.only] if options.only else parts:
        parts[name](options)


if __name__ == "__main__":
    main()
