"""Race a mean-pooled encoder over a text file: python benchmarks/encoder.py TEXT_FILE

The floor is the model's linear layers alone, on the real tokens, by the fastest of three routes.
In int8, it is oneDNN's products, on rows that are already quantised.
"""

from __future__ import annotations

import argparse
import copy
import functools
import itertools
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peers
import torch
import transformers
from race import machine, race, show
from torch import Tensor

import ragged_compile
from ragged_compile import ops
from ragged_compile._text import ENCODING_HELP, read_lines
from ragged_compile.cli.accuracy import LEAST_COSINE

Batch = tuple[Tensor, Tensor]
WORKLOADS = ("shuffled", "sorted", "single")


def mean_pool(hidden: Tensor, mask: Tensor) -> Tensor:
    weights = mask.unsqueeze(-1).to(hidden.dtype)
    return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)


class MeanPooled(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        output = self.model(input_ids=input_ids, attention_mask=attention_mask, return_dict=True)
        return mean_pool(output.last_hidden_state, attention_mask)


def make_batches(name: str, texts: list[str], workload: str, lines: int) -> list[Batch]:
    """Batch the whole file, then take batches from all over it that hold about so many lines."""
    texts = list(texts)
    random.Random(0).shuffle(texts)
    if workload == "sorted":
        texts.sort(key=len)  # by characters, as sentence-transformers sorts
    size = 1 if workload == "single" else 32
    groups = [texts[start : start + size] for start in range(0, len(texts), size)]
    step = max(len(texts) // lines, 1)
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    encoded = [
        tokenize(group, padding=True, truncation=True, return_tensors="pt")
        for group in groups[min(step, len(groups)) // 2 :: step]
    ]
    return [(batch["input_ids"], batch["attention_mask"]) for batch in encoded]


def linear_work(model: MeanPooled, batches: list[Batch]) -> tuple[list[Any], list[int]]:
    """The weight and bias of each linear layer, and the real tokens of each batch."""
    modules = model.model.encoder.modules()
    layers = [(m.weight, m.bias) for m in modules if isinstance(m, torch.nn.Linear)]
    return layers, [int(mask.sum()) for _, mask in batches]


def floors(model: MeanPooled, batches: list[Batch]) -> dict[str, Callable[[], None]]:
    layers, counts = linear_work(model, batches)
    rows = {w.shape[1]: torch.randn(max(counts), w.shape[1]) for w, _ in layers}
    mkldnn = torch.ops.mkldnn
    reordered = {w: mkldnn._reorder_linear_weight(w, max(counts)) for w, _ in layers}
    routes = {
        "BLAS": torch.nn.functional.linear,
        "oneDNN": lambda x, w, b: mkldnn._linear_pointwise(x, reordered[w], b, "none", [], ""),
        "our kernel": lambda x, w, b: ops.linear(x, [w], [b], frozen=True),
    }

    def run(linear: Callable[..., Tensor]) -> None:
        for count, (weight, bias) in itertools.product(counts, layers):
            linear(rows[weight.shape[1]][:count], weight, bias)

    return {f"floor, {name}": functools.partial(run, route) for name, route in routes.items()}


def int8_floor(model: MeanPooled, batches: list[Batch]) -> Callable[[], None]:
    linears, counts = linear_work(model, batches)
    layers, onednn = [], torch.ops.onednn
    for outputs, inputs in (weight.shape for weight, _ in linears):
        x = torch.randint(128, (max(counts), inputs), dtype=torch.uint8)
        weight = torch.randint(-64, 64, (outputs, inputs), dtype=torch.int8)
        scaling = torch.ones(outputs), torch.zeros(outputs, dtype=torch.int64)
        layers.append((x, onednn.qlinear_prepack(weight, x.shape), *scaling))

    def run() -> None:
        result = 1.0, 0, torch.float32, "none", [], ""  # its scale, zero, dtype and activation
        for count, (x, *weight) in itertools.product(counts, layers):
            onednn.qlinear_pointwise(x[:count], 1.0, 0, *weight, None, *result)

    return run


def peak_bytes(run: Callable[[], object]) -> int:
    """The most memory that torch's allocator has handed out at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def embed(runner: peers.Runner, batches: list[Batch]) -> Tensor:
    return torch.cat([runner(*batch) for batch in batches])


def translated(checkpoint: str, dtype: str) -> peers.Runner:
    encode = peers.ctranslate2_encoder(checkpoint, dtype)
    return lambda ids, mask: mean_pool(encode(ids, mask), mask)


def measure(
    title: str,
    model: MeanPooled,
    runners: dict[str, peers.Runner],
    batches: list[Batch],
    rounds: int,
) -> dict[str, float]:
    contenders = {name: functools.partial(embed, run, batches) for name, run in runners.items()}
    floor = floors(model, batches)
    rounded = [name for name in runners if name.endswith(("int8", "bfloat16"))]
    products = {"floor, int8": int8_floor(model, batches)} if rounded else {}
    unchecked = (*floor, *products, *rounded)
    seconds = race(contenders | floor | products, rounds=rounds, unchecked=unchecked)
    seconds["floor"] = min(seconds.pop(name) for name in floor)
    for is_int8 in {"int8" in name for name in runners}:
        own = {name: taken for name, taken in seconds.items() if ("int8" in name) == is_int8}
        others = [name for name in own if not name.startswith(("ragged", "floor"))]
        show(title, own, min(others, key=own.__getitem__))
    expected, notes = contenders["eager"](), []
    for name in rounded:
        cosines = torch.cosine_similarity(contenders[name]().float(), expected)
        notes.append(f"  {name}: mean cosine {cosines.mean():.4f}, least {cosines.min():.4f}")
        assert cosines.min() >= LEAST_COSINE or not name.startswith("ragged"), notes[-1]
    eager, ours = (peak_bytes(contenders[name]) for name in ("eager", "ragged"))
    print(f"{title}: our activations peak at {ours / eager:.2f}x eager's {eager / 2**20:.1f} MiB")
    # Once is enough, since the batching hardly changes them.
    print(*notes * ("sorted" in title), sep="\n")
    return seconds


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", help="files with one text a line")
    parser.add_argument("--encoding", help=ENCODING_HELP)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--lines", type=int, default=320, help="how many to draw from each file")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--int8", action="store_true", help="add the low precisions")
    parser.add_argument("--no-inductor", action="store_true", help="spare its long compiles")
    parser.add_argument("--json", type=Path, help="also write the times here")
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    arguments = parse()
    texts = {path: read_lines(path, arguments.encoding) for path in arguments.texts}
    model = MeanPooled(transformers.AutoModel.from_pretrained(arguments.model)).eval()
    example = make_batches(arguments.model, texts[arguments.texts[0]], "shuffled", 32)[0]
    first = texts[arguments.texts[0]]
    calibration = make_batches(arguments.model, first, "shuffled", 320) if arguments.int8 else ()
    runners: dict[str, peers.Runner] = {"eager": model}
    if not arguments.no_inductor:
        runners["Inductor"] = peers.inductor(model)
        runners["Inductor, frozen"] = peers.inductor(model, frozen=True)
    runners |= peers.onnx_runtimes(model, example, calibration)
    runners["CTranslate2"] = translated(arguments.model, "float32")
    runners["ragged, plain"] = torch.compile(copy.deepcopy(model), backend="ragged")
    runners["ragged"] = ragged_compile.compile(model)
    runners["ragged, freeze"] = ragged_compile.compile(model, freeze=True)
    if arguments.int8:
        runners["CTranslate2, int8"] = translated(arguments.model, "int8")
        for name in ("bfloat16", "int8"):
            runners[f"ragged, {name}"] = ragged_compile.compile(model, freeze=True, precision=name)
    # All of these compile one function, and Dynamo counts their graphs together.
    torch._dynamo.config.recompile_limit = 64
    print(machine())
    results = {}
    for path, workload in itertools.product(arguments.texts, arguments.workloads):
        batches = make_batches(arguments.model, texts[path], workload, arguments.lines)
        real = sum(int(mask.sum()) for _, mask in batches) / sum(m.numel() for _, m in batches)
        title = f"{Path(path).stem}, " * (len(texts) > 1) + workload
        label = f"{title}, {real:.0%} real tokens"
        results[title] = measure(label, model, runners, batches, arguments.rounds)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
