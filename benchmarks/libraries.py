"""Race encode and predict end to end, on a whole file: python benchmarks/libraries.py TEXT_FILE

Every contender goes through the library's own call, with its tokenising and its sorting by length.
ONNX Runtime and OpenVINO stand in for the model's forward, pooling included.
"""

from __future__ import annotations

import argparse
import copy
import functools
from typing import Any

import numpy
import peers
import torch
from race import machine, race, show
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer
from torch import Tensor

from ragged_compile import hf
from ragged_compile._text import ENCODING_HELP, read_lines

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# The class, its checkpoint, and the output that the call reads.
CALLS = {
    "encode": (SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2", "sentence_embedding"),
    "predict": (CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2", "scores"),
}


class Exported(torch.nn.Module):
    def __init__(self, model: Any, output: str) -> None:
        super().__init__()
        self.model, self.output = model, output

    def forward(self, ids: Tensor, mask: Tensor, types: Tensor) -> Tensor:
        return self.model(dict(zip(INPUTS, (ids, mask, types))))[self.output]


def on_runtime(model: Any, runner: peers.Runner, output: str) -> Any:
    twin = copy.copy(model)
    twin.forward = lambda features: {output: runner(*(features[name] for name in INPUTS))}
    return twin


def measure(call: str, inputs: list[Any], arguments: argparse.Namespace) -> None:
    kind, checkpoint, output = CALLS[call]
    model = kind(checkpoint, device="cpu").eval()
    example = model.preprocess(inputs[:8])
    with torch.no_grad():
        runtimes = peers.onnx_runtimes(Exported(model, output).eval(), [example[n] for n in INPUTS])
    others = {"torch": model} | {n: on_runtime(model, r, output) for n, r in runtimes.items()}
    ours = {"ragged, freeze": hf.accelerate(copy.deepcopy(model), freeze=True)}
    if arguments.unfrozen:
        ours["ragged"] = hf.accelerate(copy.deepcopy(model))

    models = others | ours
    runs = {name: functools.partial(getattr(m, call), inputs) for name, m in models.items()}
    seconds = race(runs, rounds=arguments.rounds)
    title = f"{kind.__name__}.{call}, {len(inputs)} inputs"
    show(title, seconds, against=min(others, key=seconds.__getitem__))


def one_at_a_time(texts: list[str], rounds: int) -> None:
    """A whole ``encode(text)``, against a tokenizer and a runtime that are called by hand."""
    kind, checkpoint, output = CALLS["encode"]
    model, tokenizer = kind(checkpoint, device="cpu").eval(), Tokenizer.from_pretrained(checkpoint)
    tokenizer.no_padding()
    example = [model.preprocess(texts[:32])[name] for name in INPUTS]
    with torch.no_grad():
        runtimes = peers.onnx_runtimes(Exported(model, output).eval(), example, [example])

    def by_hand(runner: peers.Runner, text: str) -> Any:
        found = tokenizer.encode(text)
        inputs = torch.from_numpy(
            numpy.array([[found.ids], [found.attention_mask], [found.type_ids]])
        )
        return runner(*inputs).numpy()[0]

    calls = {n: functools.partial(by_hand, r) for n, r in runtimes.items() if "OpenVINO" not in n}
    for name, precision in (("ragged, freeze", "full"), ("ragged, int8", "int8")):
        calls[name] = hf.accelerate(copy.deepcopy(model), freeze=True, precision=precision).encode
    runs = {
        name: lambda call=call: numpy.stack([*map(call, texts)]) for name, call in calls.items()
    }
    rounded = tuple(name for name in runs if "int8" in name)
    seconds = race(runs, rounds=rounds, unchecked=rounded)
    for name in rounded:
        cosines = (runs[name]() * runs["ONNX Runtime"]()).sum(1)
        print(f"{name}: cosine {cosines.mean():.4f}")
    show(f"{len(texts)} calls of one text", seconds, against="ONNX Runtime")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a file with one text a line")
    parser.add_argument("--encoding", help=ENCODING_HELP)
    parser.add_argument("--calls", nargs="+", choices=[*CALLS, "single"], default=CALLS)
    parser.add_argument("--lines", type=int, help="use only the first lines")
    parser.add_argument("--unfrozen", action="store_true", help="also race without freeze=True")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    lines = read_lines(arguments.text, arguments.encoding)[: arguments.lines]
    half = len(lines) // 2
    print(machine())
    for call in arguments.calls:
        if call == "single":
            one_at_a_time(lines[:: max(len(lines) // 128, 1)], arguments.rounds)
        else:
            pairs = [*zip(lines[:half], lines[half:])]
            measure(call, lines if call == "encode" else pairs, arguments)


if __name__ == "__main__":
    main()
