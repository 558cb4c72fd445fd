"""Repeated heads, beam gathers and matmul chains, beside eager, Inductor and plain torch.

python benchmarks/rewrites.py [heads] [beams] [chains]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from race import machine, race, show
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as attention

import ragged_compile

BATCH, QUERY_HEADS, KEY_HEADS, KEYS, WIDTH = 4, 32, 8, 2048, 128

Function = Callable[..., Any]


def repeat_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    wide = x[:, :, None].expand(batch, heads, QUERY_HEADS // KEY_HEADS, length, width)
    return wide.reshape(batch, -1, length, width)


def decode(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return attention(q, repeat_heads(k), repeat_heads(v), mask)


def decode_with_gqa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return attention(q, k, v, mask, enable_gqa=True)


def decode_folded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return attention(q.reshape(*k.shape[:2], -1, WIDTH), k, v, mask).reshape(q.shape)


def compare(
    title: str,
    function: Function,
    by_hand: dict[str, Function],
    inputs: tuple[Tensor, ...],
    rounds: int,
    calls: int = 1,
) -> None:
    """Times are for ``calls`` calls in a row, which steadies those of a quick function."""

    def run(contender: Function) -> Any:
        for _ in range(calls):
            result = contender(*inputs)
        return result

    torch.compiler.reset()
    functions = {
        "eager": function,
        "Inductor": torch.compile(function, dynamic=False),
        "Inductor, dynamic": torch.compile(function, dynamic=True),
        **by_hand,
        "ragged": torch.compile(function, backend="ragged", dynamic=False),
        "ragged, dynamic": ragged_compile.compile(function),
    }
    seconds = race({name: partial(run, f) for name, f in functions.items()}, rounds=rounds)
    show(title, {name: taken / calls for name, taken in seconds.items()}, "Inductor")


def decode_inputs(cached: int, visible: int) -> tuple[Tensor, ...]:
    """A left-padded batch, of which a few keys in each row are padding."""
    k, v = (torch.randn(BATCH, KEY_HEADS, cached, WIDTH) for _ in range(2))
    mask = torch.arange(visible) >= torch.arange(BATCH)[:, None, None, None] * 3
    return torch.randn(BATCH, QUERY_HEADS, 1, WIDTH), k, v, mask


def heads(rounds: int) -> None:
    by_hand: dict[str, Function] = {"enable_gqa": decode_with_gqa, "heads folded": decode_folded}
    compare("masked decode attention", decode, by_hand, decode_inputs(KEYS, KEYS), rounds)


def beams(rounds: int) -> None:
    def gather_and_attend(attend: Function) -> Function:
        return lambda q, k, v, mask, order: attend(q, k[order], v[order], mask)

    def step(attend: Function) -> Function:
        def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, order: Tensor, new: Tensor) -> Any:
            k = torch.cat([k.index_select(0, order), new[0]], 2)
            v = torch.cat([v.index_select(0, order), new[1]], 2)
            return attend(q, k, v, mask), k, v

        return run

    def step_by_hand(
        q: Tensor, k: Tensor, v: Tensor, mask: Tensor, order: Tensor, new: Tensor
    ) -> Any:
        caches = [k.new_empty(BATCH, KEY_HEADS, KEYS + 1, WIDTH) for _ in range(2)]
        for cache, old, token in zip(caches, (k, v), new):
            torch.index_select(old, 0, order, out=cache[:, :, :KEYS])
            cache[:, :, KEYS:] = token
        return decode_folded(q, *caches, mask), *caches

    order, new = torch.tensor([2, 0, 3, 2]), torch.randn(2, BATCH, KEY_HEADS, 1, WIDTH)
    by_hand = {"heads folded": gather_and_attend(decode_folded)}
    inputs = (*decode_inputs(KEYS, KEYS), order)
    compare("gather and attend", gather_and_attend(decode), by_hand, inputs, rounds)
    by_hand = {"one copy, heads folded": step_by_hand}
    inputs = (*decode_inputs(KEYS, KEYS + 1), order, new)
    compare("gather, append, attend and return the cache", step(decode), by_hand, inputs, rounds)


def chains(rounds: int) -> None:
    def factors(*widths: int) -> tuple[Tensor, ...]:
        return tuple(torch.randn(a, b) / a**0.5 for a, b in zip(widths[:-1], widths[1:]))  # noqa: RUF007

    by_hand = {"torch.linalg.multi_dot": lambda *given: torch.linalg.multi_dot(given)}
    title, inputs = "x[32, 2048] @ (a[2048, 16] @ b[16, 2048])", factors(32, 2048, 16, 2048)
    compare(title, lambda x, a, b: x @ (a @ b), by_hand, inputs, rounds, calls=10)
    for rows, calls in ((2, 50), (20_000, 1)):
        title = f"x[{rows}, 128] @ a[128, 1024] @ b[1024, 128]"
        inputs = factors(rows, 128, 1024, 128)
        compare(title, lambda x, a, b: x @ a @ b, by_hand, inputs, rounds, calls)


FAMILIES = {"heads": heads, "beams": beams, "chains": chains}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.families) - FAMILIES.keys():
        parser.error(f"unknown family {unknown.pop()}; choose from {', '.join(FAMILIES)}")
    print(machine())
    torch.manual_seed(0)
    with torch.no_grad():
        for name in options.families or FAMILIES:
            FAMILIES[name](options.rounds)


if __name__ == "__main__":
    main()
