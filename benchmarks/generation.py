"""Beam search and greedy decoding with SmolLM2-135M in float32, beside peers and the floor.

python benchmarks/generation.py speed QUESTIONS.txt [--peers ...] [--workloads ...]
python benchmarks/generation.py memory QUESTIONS.txt
python benchmarks/generation.py reorder
python benchmarks/generation.py step
python benchmarks/generation.py first-call QUESTIONS.txt {ragged,inductor}

QUESTIONS.txt has one text a line, such as the GSM8K questions. For a cold first call, point
TORCHINDUCTOR_CACHE_DIR at an empty folder.
"""

from __future__ import annotations

import argparse
import copy
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from race import machine, race, show
from transformers import AutoModelForCausalLM, AutoTokenizer

import ragged_compile
from ragged_compile import PagedCache, hf, ops
from ragged_compile._text import ENCODING_HELP, read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32
# Beams, and the length of each prompt in tokens.
WORKLOADS = {
    "short": (4, [66]),
    "long": (4, [558]),
    "mixed": (4, [91, 453]),
    "greedy": (1, [66, 125, 204, 303]),
}
PEERS = ("transformers", "inductor", "ctranslate2")


def load() -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    return model, AutoTokenizer.from_pretrained(MODEL, padding_side="left")


def prompts_of(
    tokenizer: Any, arguments: argparse.Namespace, lengths: list[int]
) -> list[list[int]]:
    """Join lines until each prompt is long enough, and cut it to its length."""
    lines, prompts = iter(read_lines(arguments.questions, arguments.encoding)), []
    for length in lengths:
        ids: list[int] = []
        while len(ids) < length:
            ids += tokenizer(next(lines) + "\n").input_ids
        prompts.append(ids[:length])
    return prompts


def generating(model: Any, tokenizer: Any, prompts: list[list[int]], beams: int) -> Any:
    inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return partial(model.generate, **inputs, **lengths, num_beams=beams, do_sample=False)


def variant(model: Any, name: str) -> Any:
    if name == "transformers":
        return model
    model = copy.deepcopy(model)
    if name == "inductor":
        model.compile()
    else:
        hf.accelerate(model, freeze=name == "ragged, frozen")
    return model


def ctranslate2_generator(folder: str) -> Any:
    import ctranslate2

    converter = ctranslate2.converters.TransformersConverter(MODEL)
    converter.convert(folder, quantization="float32", force=True)
    threads = torch.get_num_threads()
    return ctranslate2.Generator(folder, compute_type="float32", intra_threads=threads)


def ctranslate2_run(generator: Any, tokenizer: Any, prompts: list[list[int]], beams: int) -> None:
    # One prompt a call: in a batch, it feeds what lies past the shortest prompt token by token.
    for prompt in prompts:
        (result,) = generator.generate_batch(
            [tokenizer.convert_ids_to_tokens(prompt)],
            beam_size=beams,
            min_length=NEW_TOKENS,
            max_length=NEW_TOKENS,
            include_prompt_in_result=False,
        )
        assert len(result.sequences_ids[0]) == NEW_TOKENS


def floor(model: Any, prompts: list[list[int]]) -> Callable[[], None]:
    """The linears once over the real prompt tokens, and one read of the weights for each step."""
    head = model.get_output_embeddings()
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    weights = torch.cat([linear.weight.detach().flatten() for linear in linears])
    tokens = sum(map(len, prompts))
    rows = {linear.in_features: torch.randn(tokens, linear.in_features) for linear in linears}

    @torch.no_grad()
    def run() -> None:
        for linear in linears:
            x = rows[linear.in_features][: len(prompts) if linear is head else None]
            ops.linear(x, [linear.weight], [None], frozen=True)
        for _ in range(NEW_TOKENS - 1):
            weights.sum()

    return run


def speed(arguments: argparse.Namespace) -> None:
    model, tokenizer = load()
    names = ["ragged, frozen", "ragged", *(p for p in arguments.peers if p != "ctranslate2")]
    models = {name: variant(model, name) for name in names}
    with tempfile.TemporaryDirectory() as folder:
        generator = ctranslate2_generator(folder) if "ctranslate2" in arguments.peers else None
    for workload in arguments.workloads:
        beams, lengths = WORKLOADS[workload]
        prompts = prompts_of(tokenizer, arguments, lengths)
        runs = {name: generating(each, tokenizer, prompts, beams) for name, each in models.items()}
        if generator is not None:
            runs["ctranslate2"] = partial(ctranslate2_run, generator, tokenizer, prompts, beams)
        runs["floor"] = floor(models["ragged, frozen"], prompts)
        # CTranslate2 scores beams in its own way, so its tokens may differ.
        seconds = race(runs, rounds=arguments.rounds, unchecked=("ctranslate2", "floor"))
        against = min(arguments.peers, key=seconds.__getitem__, default="floor")
        show(f"{workload}: {beams} beams, prompts of {lengths} tokens", seconds, against)
        print(f"  frozen takes {seconds['ragged, frozen'] / seconds['floor']:.2f}x the floor")


def memory(arguments: argparse.Namespace) -> None:
    """The pool never shrinks, so its size at the end is its largest."""
    model, tokenizer = load()
    beams, lengths = WORKLOADS["long"]
    prompts = prompts_of(tokenizer, arguments, lengths)
    run = generating(hf.accelerate(model), tokenizer, prompts, beams)
    layers = run(return_dict_in_generate=True).cache.layers
    held = {id(part): part for layer in layers for state in layer.states for part in state}
    paged = sum(tensor.nbytes for tensor in held.values())
    dense = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    print(f"paged {paged / 1e6:.1f} MB, dense {dense / 1e6:.1f} MB: {paged / dense:.3f}x")


def reorder(arguments: argparse.Namespace) -> None:
    """One reorder of all of SmolLM2's keys and values, and of one `PagedCache` of two widths."""
    from transformers import DynamicCache

    from ragged_compile.hf.generation.cache import PagedLayers

    beams, layers, heads, width, repeats = torch.tensor([1, 0, 0, 3]), 30, 3, 64, 100

    def repeatedly(step: Callable[[], Any]) -> None:
        for _ in range(repeats):
            step()

    for tokens in (500, 5000):
        past = torch.randn(1, heads, tokens, width).repeat(len(beams), 1, 1, 1)
        dense = DynamicCache([(past, past)] * layers)
        paged = PagedLayers(dense, layers, past.device)
        steps = {"generate, paged": partial(paged.reorder_cache, beams)}
        for times in (1, 16):
            cache = PagedCache.from_dense(past.repeat(1, times, 1, 1))
            steps[f"PagedCache, {heads * times} heads"] = partial(cache.index_select, 0, beams)
        seconds = race({name: partial(repeatedly, step) for name, step in steps.items()})
        seconds = {name: taken / repeats for name, taken in seconds.items()}
        seconds |= race({"generate, dense": partial(dense.reorder_cache, beams)}, rounds=3)
        print(f"\n{tokens} tokens")
        for name, taken in seconds.items():
            print(f"  {name:<22} {taken * 1e6:10.1f} us")


def dense_step(query: Any, key: Any, value: Any, past: Any, beams: Any) -> Any:
    keys, values = (torch.cat([old[beams], new], 2) for old, new in zip(past, (key, value)))
    copies = query.shape[1] // key.shape[1]
    repeated = keys.repeat_interleave(copies, 1), values.repeat_interleave(copies, 1)
    return torch.nn.functional.scaled_dot_product_attention(query, *repeated), (keys, values)


@torch.no_grad()
def step(arguments: argparse.Namespace) -> None:
    """Attention steps in plain torch with SmolLM2's heads, for four beams of one prompt."""
    beams = torch.randint(4, (NEW_TOKENS, 4)).unbind()
    token = [torch.randn(4, heads, 1, 64) for heads in (9, 3, 3)]
    inductor, ragged = torch.compile(dense_step, dynamic=True), ragged_compile.compile(dense_step)

    def decode(run: Callable[..., Any], past: Any) -> torch.Tensor:
        for chosen in beams:
            output, past = run(*token, past, chosen.clone())
        return output

    for tokens in (50, 500, 5000):
        dense = tuple(torch.randn(1, 3, tokens, 64).repeat(4, 1, 1, 1) for _ in range(2))
        runs = {
            "eager": partial(decode, dense_step, dense),
            "inductor": partial(decode, inductor, dense),
            "ragged, paged": partial(decode, ragged, tuple(map(PagedCache.from_dense, dense))),
        }
        show(f"{NEW_TOKENS} steps after {tokens} tokens", race(runs, rounds=3), "inductor")


def first_call(arguments: argparse.Namespace) -> None:
    model, tokenizer = load()
    beams, lengths = WORKLOADS["short"]
    prompts = prompts_of(tokenizer, arguments, lengths)
    model = variant(model, "inductor" if arguments.compiler == "inductor" else "ragged, frozen")
    start, used = time.perf_counter(), sum(os.times()[:4])
    generating(model, tokenizer, prompts, beams)()
    wall, used = time.perf_counter() - start, sum(os.times()[:4]) - used
    print(f"{arguments.compiler}: {wall:.1f} s, and {used:.1f} s of CPU with its subprocesses")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    parsers = {}
    for run in (speed, memory, reorder, step, first_call):
        parsers[run] = commands.add_parser(run.__name__.replace("_", "-"))
        parsers[run].set_defaults(run=run)
        if run not in (reorder, step):
            parsers[run].add_argument("questions", type=Path)
            parsers[run].add_argument("--encoding", help=ENCODING_HELP)
    parsers[speed].add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parsers[speed].add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parsers[speed].add_argument("--rounds", type=int, default=3)
    parsers[first_call].add_argument("compiler", choices=("ragged", "inductor"))
    arguments = parser.parse_args()
    print(machine())
    arguments.run(arguments)


if __name__ == "__main__":
    main()
