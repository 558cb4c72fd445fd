"""Beam search and greedy decoding in float32 and int8, beside peers and the floor.

python benchmarks/generation.py speed QUESTIONS.txt [--peers ...] [--workloads ...]
python benchmarks/generation.py steps QUESTIONS.txt
python benchmarks/generation.py accuracy QUESTIONS.txt
python benchmarks/generation.py lookup QUESTIONS.txt
python benchmarks/generation.py prefix QUESTIONS.txt
python benchmarks/generation.py memory QUESTIONS.txt
python benchmarks/generation.py reorder
python benchmarks/generation.py step

QUESTIONS.txt has one text a line, such as the GSM8K questions. The model is SmolLM2-135M-Instruct,
unless --model comes before the command.
"""

from __future__ import annotations

import argparse
import copy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp_peer
import torch
from race import machine, race, show
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import ragged_compile
from ragged_compile import PagedCache, hf, ops
from ragged_compile._text import ENCODING_HELP, read_lines
from ragged_compile.cli.accuracy import divergence

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32
# Beams, and the length of each prompt in tokens.
WORKLOADS = {
    "one": (1, [66]),
    "short": (4, [66]),
    "long": (4, [558]),
    "mixed": (4, [91, 453]),
    "greedy": (1, [66, 125, 204, 303]),
}
OURS: dict[str, dict[str, Any]] = {
    "ragged, frozen": {"freeze": True},
    "ragged": {},
    "ragged, int8": {"freeze": True, "precision": "int8"},
}
PEERS = ("transformers", "inductor", "ctranslate2")
PORTED = ("ctranslate2", "llama.cpp")  # the second has no beams, and takes only Llama models


def load(name: str) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    return model, tokenizer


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
        hf.accelerate(model, **OURS[name])
    return model


def ctranslate2_generators(name: str) -> dict[str, Any]:
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        load = partial(ctranslate2.Generator, folder, intra_threads=torch.get_num_threads())
        return {
            "ctranslate2": load(compute_type="float32"),
            "ctranslate2, int8": load(compute_type="int8"),
        }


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
    layers = [m for m in model.modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    linears = {m: m.weight.detach().T if isinstance(m, Conv1D) else m.weight for m in layers}
    weights = torch.cat([weight.detach().flatten() for weight in linears.values()])
    tokens = sum(map(len, prompts))
    rows = {weight.shape[1]: torch.randn(tokens, weight.shape[1]) for weight in linears.values()}

    @torch.no_grad()
    def run() -> None:
        for layer, weight in linears.items():
            x = rows[weight.shape[1]][: len(prompts) if layer is head else None]
            ops.linear(x, [weight], [None], frozen=True)
        for _ in range(NEW_TOKENS - 1):
            weights.sum()

    return run


def speed(arguments: argparse.Namespace) -> None:
    model, tokenizer = load(arguments.model)
    names = [*OURS, *(p for p in arguments.peers if p not in PORTED)]
    models = {name: variant(model, name) for name in names}
    generators = ctranslate2_generators(arguments.model) if "ctranslate2" in arguments.peers else {}
    llamas = llama_cpp_peer.generators(model) if "llama.cpp" in arguments.peers else {}
    for workload in arguments.workloads:
        beams, lengths = WORKLOADS[workload]
        prompts = prompts_of(tokenizer, arguments, lengths)
        runs = {name: generating(each, tokenizer, prompts, beams) for name, each in models.items()}
        for name, generator in generators.items():
            runs[name] = partial(ctranslate2_run, generator, tokenizer, prompts, beams)
        for name, generate in llamas.items() if beams == 1 else ():
            runs[name] = partial(generate, prompts, NEW_TOKENS)
            answer = runs[name]()[0]
            chosen = (
                model(torch.tensor([prompts[0] + answer[:-1]])).logits[0, -NEW_TOKENS:].argmax(1)
            )
            same = int((chosen == torch.tensor(answer)).sum())
            print(f"{name}: {same} of {NEW_TOKENS} tokens are eager's choice after the same text")
        runs["floor"] = floor(models["ragged, frozen"], prompts)
        # CTranslate2 scores beams in its own way, and `accuracy` checks int8.
        unchecked = (*generators, *llamas, "ragged, int8", "floor")
        seconds = race(runs, rounds=arguments.rounds, unchecked=unchecked)
        peers = [name for name in arguments.peers if name in seconds]
        against = min(peers, key=seconds.__getitem__, default="floor")
        show(f"{workload}: {beams} beams, prompts of {lengths} tokens", seconds, against)


def steps(arguments: argparse.Namespace) -> None:
    """A step is the difference between a search and its prefill, shared among the later tokens."""
    model, tokenizer = load(arguments.model)
    prompt = torch.tensor(prompts_of(tokenizer, arguments, WORKLOADS["one"][1]))
    size = sum(weight.numel() for weight in model.parameters())
    sampled = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
    for name in OURS:
        weights = torch.ones(size // 4 if "int8" in name else size)
        generate = partial(variant(model, name).generate, prompt, do_sample=False)
        search = partial(generate, min_new_tokens=NEW_TOKENS + 1, max_new_tokens=NEW_TOKENS + 1)
        runs = {
            "prefill": partial(generate, max_new_tokens=1),
            "greedy": search,
            "sampled": partial(search, **sampled),
            "sampled without top-k": partial(search, **sampled, top_k=0),
            "one read of the weights": lambda w=weights: [w.sum() for _ in range(NEW_TOKENS)],
        }
        seconds = race(runs, rounds=7, unchecked=tuple(runs))
        prefill = seconds.pop("prefill")
        each = {n: (t - prefill * ("read" not in n)) / NEW_TOKENS for n, t in seconds.items()}
        show(f"a step: {name}", each, "one read of the weights")


@torch.no_grad()
def accuracy(arguments: argparse.Namespace) -> None:
    """Each step's distribution, beside the float32 model's after the same tokens."""
    model, tokenizer = load(arguments.model)
    halved = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    contenders = {"ragged, int8": variant(model, "ragged, int8"), "loaded in bfloat16": halved}
    contenders["ragged, loaded in bfloat16"] = variant(halved, "ragged")
    settings = {"max_new_tokens": 48, "return_dict_in_generate": True, "output_logits": True}
    for name, rounded in contenders.items():
        found, expected = [], []
        for question in read_lines(arguments.questions, arguments.encoding)[:24]:
            inputs = tokenizer(question + "\n", return_tensors="pt")
            result = rounded.generate(**inputs, **settings, do_sample=False)
            found.append(torch.cat(result.logits))
            expected.append(model(result.sequences[:, :-1]).logits[0, -len(result.logits) :])
        ours, eager = torch.cat(found), torch.cat(expected)
        same, loss = (ours.argmax(1) == eager.argmax(1)).float(), divergence(ours, eager)
        print(f"{name}: {len(ours)} steps, KL {loss.mean():.4f}, same top token {same.mean():.1%}")


def lookup(arguments: argparse.Namespace) -> None:
    """A passage that is repeated until the model goes on copying it."""
    model, tokenizer = load(arguments.model)
    (passage,) = prompts_of(tokenizer, arguments, [80])
    fast = variant(model, "ragged, frozen")
    prompt = torch.tensor([passage + passage[:10]])
    run = partial(fast.generate, prompt, max_new_tokens=64)
    runs = {
        "ragged": run,
        "ragged, lookup": partial(run, prompt_lookup_num_tokens=8),
        "transformers, lookup": partial(
            model.generate, prompt, max_new_tokens=64, prompt_lookup_num_tokens=8
        ),
    }
    show("64 tokens that copy the prompt", race(runs, rounds=3), "ragged")


def prefix(arguments: argparse.Namespace) -> None:
    model, tokenizer = load(arguments.model)
    system, *questions = prompts_of(tokenizer, arguments, [450] + [50] * 8)
    caching = hf.accelerate(copy.deepcopy(model), freeze=True, prefix_cache_tokens=4096)

    def first_token(each: Any) -> Callable[[], Any]:
        prompts = (torch.tensor([system + question]) for question in questions)
        return lambda: each.generate(next(prompts), max_new_tokens=1)

    runs = {
        "ragged": first_token(variant(model, "ragged, frozen")),
        "prefix cache": first_token(caching),
    }
    race(runs, rounds=1)  # which fills the cache, and compiles the graph for a known prefix
    show("the first token, with 450 of 500 tokens known", race(runs), "ragged")


def memory(arguments: argparse.Namespace) -> None:
    """The pool never shrinks, so its size at the end is its largest."""
    model, tokenizer = load(arguments.model)
    beams, lengths = WORKLOADS["long"]
    prompts = prompts_of(tokenizer, arguments, lengths)
    run = generating(hf.accelerate(model), tokenizer, prompts, beams)
    layers = run(return_dict_in_generate=True).cache.layers
    held = layers[0].held
    paged = sum(tensor.nbytes for tensor in (*held.pool.buffers, held.table))
    dense = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    print(f"paged {paged / 1e6:.1f} MB, dense {dense / 1e6:.1f} MB: {paged / dense:.3f}x")


def reorder(arguments: argparse.Namespace) -> None:
    """One reorder of all of SmolLM2's keys and values, and of one `PagedCache` of two widths."""
    from transformers import DynamicCache

    from ragged_compile.hf.generation.cache import PagedState

    beams, layers, heads, width, repeats = torch.tensor([1, 0, 0, 3]), 30, 3, 64, 100

    def repeatedly(step: Callable[[], Any]) -> None:
        for _ in range(repeats):
            step()

    for tokens in (500, 5000):
        past = torch.randn(1, heads, tokens, width).repeat(len(beams), 1, 1, 1)
        dense = DynamicCache([(past, past)] * layers)
        paged = DynamicCache([(past, past)] * layers)
        PagedState(paged, layers, past.device, is_drafted=False).show()
        steps = {"generate, paged": partial(paged.reorder_cache, beams)}
        for times in (1, 16):
            cache = PagedCache.from_dense(past.repeat(1, times, 1, 1))
            steps[f"PagedCache, {heads * times} heads"] = partial(cache.index_select, 0, beams)
        seconds = race({name: partial(repeatedly, step) for name, step in steps.items()})
        seconds = {name: taken / repeats for name, taken in seconds.items()}
        seconds |= race({"generate, dense": partial(dense.reorder_cache, beams)}, rounds=3)
        show(f"one reordering after {tokens} tokens", seconds, "generate, dense")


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    commands = parser.add_subparsers(required=True)
    parsers = {}
    for run in (speed, steps, accuracy, lookup, prefix, memory, reorder, step):
        parsers[run] = commands.add_parser(run.__name__)
        parsers[run].set_defaults(run=run)
        if run not in (reorder, step):
            parsers[run].add_argument("questions", type=Path)
            parsers[run].add_argument("--encoding", help=ENCODING_HELP)
    parsers[speed].add_argument("--peers", nargs="*", choices={*PEERS, *PORTED}, default=PEERS)
    parsers[speed].add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parsers[speed].add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(machine())
    arguments.run(arguments)


if __name__ == "__main__":
    main()
