"""Batches whose sequences begin alike: python benchmarks/sharing.py QUESTIONS.txt

The floor is the model's linear layers alone, on the distinct rows.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from encoder import peak_bytes
from generation import MODEL, load, prompts_of
from race import machine, race, show
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import ragged_compile
from ragged_compile import ops
from ragged_compile._text import ENCODING_HELP


def padded(rows: list[list[int]]) -> tuple[Tensor, Tensor]:
    tensors = list(map(torch.tensor, rows))
    return pad_sequence(tensors, True), pad_sequence(list(map(torch.ones_like, tensors)), True)


def count_distinct(rows: list[list[int]]) -> int:
    return len({tuple(row[: at + 1]) for row in rows for at in range(len(row))})


def next_token(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    hidden = model.model(ids, attention_mask=mask, use_cache=False).last_hidden_state
    return model.lm_head(hidden[torch.arange(len(ids)), mask.sum(1) - 1])


def preference_loss(model: Any, ids: Tensor, mask: Tensor, is_answer: Tensor) -> Tensor:
    logits = model(ids, attention_mask=mask, use_cache=False).logits
    scores = logits.log_softmax(-1).gather(2, ids.roll(-1, 1)[..., None])[..., 0]
    chosen, rejected = (scores * is_answer).sum(1).chunk(2)
    return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()


def contenders(function: Callable[..., Tensor], **options: Any) -> dict[str, Callable[..., Tensor]]:
    return {
        "without sharing": ragged_compile.compile(function, skip_passes="sharing", **options),
        "ragged": ragged_compile.compile(function, **options),
    }


@torch.no_grad()
def scoring(model: Any, tokenizer: Any, arguments: argparse.Namespace) -> None:
    shared, *own = prompts_of(tokenizer, arguments, [200] + [16 + n % 9 for n in range(32)])
    unrelated = prompts_of(tokenizer, arguments, [40 + n for n in range(16)])
    unrelated = [[100 + at, *row] for at, row in enumerate(unrelated)]
    compiled = contenders(next_token, freeze=True)
    weights = [m.weight for m in model.model.modules() if isinstance(m, torch.nn.Linear)]
    for title, rows, rounds in (
        ("32 prompts that share 200 tokens", [shared + row for row in own], 2),
        ("16 prompts with nothing in common", unrelated, 7),
    ):
        runs = {name: partial(run, model, *padded(rows)) for name, run in compiled.items()}
        x = {w.shape[1]: torch.randn(count_distinct(rows), w.shape[1]) for w in weights}
        runs["floor"] = partial(floor, x, weights)
        seconds = race(runs, rounds=rounds, tolerance=1e-3, unchecked=("floor",))
        show(title, seconds, "without sharing")


def floor(x: dict[int, Tensor], weights: list[Tensor]) -> None:
    for weight in weights:
        ops.linear(x[weight.shape[1]], [weight], [None], frozen=True)


def training(model: Any, tokenizer: Any, arguments: argparse.Namespace) -> None:
    parts = prompts_of(tokenizer, arguments, [160] * 2 + [20, 24, 28, 18])
    rows = [parts[at % 2] + answer for at, answer in enumerate(parts[2:])]
    ids, mask = padded(rows)
    is_answer = mask.roll(-1, 1) * (torch.arange(ids.shape[1]) >= 159)
    is_answer[:, -1] = 0
    weight = model.model.layers[0].mlp.up_proj.weight

    def step(loss: Callable[..., Tensor]) -> Tensor:
        model.zero_grad()
        loss(model, ids, mask, is_answer).backward()
        return weight.grad.clone()

    compiled = contenders(preference_loss, codegen=arguments.codegen)
    seconds = race({n: partial(step, f) for n, f in compiled.items()}, rounds=2, tolerance=1e-3)
    share = count_distinct(rows) / mask.sum()
    show(f"a preference step, {share:.0%} distinct rows", seconds, "without sharing")
    before, after = (peak_bytes(partial(f, model, ids, mask, is_answer)) for f in compiled.values())
    print(f"  activation memory: {after / before:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions")
    parser.add_argument("--encoding", help=ENCODING_HELP)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--layers", type=int, help="keep only so many, to compile sooner")
    parser.add_argument("--codegen", default="auto", help="for training")
    parser.add_argument("--only", choices=("scoring", "training"))
    arguments = parser.parse_args()
    model, tokenizer = load(arguments.model)
    model.model.layers = model.model.layers[: arguments.layers]
    print(machine())
    for run in (scoring, training):
        if arguments.only in (None, run.__name__):
            run(model, tokenizer, arguments)


if __name__ == "__main__":
    main()
