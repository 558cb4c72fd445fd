"""Int4 beside llama.cpp's Q4_0: the KL divergence, the time of a step, and private memory.

python benchmarks/four_bits.py QUESTIONS.txt [--model NAME]

It reads /proc, so it needs Linux.
"""

from __future__ import annotations

import argparse
import gc
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import llama_cpp_peer
import torch
from generation import NEW_TOKENS, load, prompts_of
from race import machine, race, show

from ragged_compile import hf
from ragged_compile._text import ENCODING_HELP
from ragged_compile.cli.accuracy import divergence


def private_mib() -> float:
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


@contextmanager
def sampling_memory() -> Iterator[list[float]]:
    """Linux keeps no peak of private memory alone."""
    samples: list[float] = []
    is_over = threading.Event()

    def sample() -> None:
        while not is_over.wait(0.005):
            samples.append(private_mib())

    (sampler := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        is_over.set()
        sampler.join()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", type=Path)
    parser.add_argument("--encoding", help=ENCODING_HELP)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--precision", default="int4", choices=("int4", "int8"))
    arguments = parser.parse_args()
    print(machine())

    with sampling_memory() as loading:
        model, tokenizer = load(arguments.model)
    prompt, *texts = prompts_of(tokenizer, arguments, [8] + [128] * 6)
    expected = model(torch.tensor(texts)).logits.flatten(0, 1)
    weights = sum(weight.nbytes for weight in model.parameters()) / 2**20
    gc.collect()
    others = private_mib() - weights
    with sampling_memory() as starting:
        hf.accelerate(model, freeze=True, precision=arguments.precision)
        ours = partial(model.generate, torch.tensor([prompt]), do_sample=False)
        ours(max_new_tokens=3)
    gc.collect()
    print(
        f"Private memory for the weights falls from {weights:.0f} MiB to "
        f"{private_mib() - others:.0f}. Its peak is {max(loading + starting) - others:.0f}."
    )

    kind = "Q4_0" if arguments.precision == "int4" else "Q8_0"
    found = {"ragged": model(torch.tensor(texts), use_cache=False).logits.flatten(0, 1)}
    scorer, scores = llama_cpp_peer.load(model, kind, logits_all=True), []
    for text in texts:
        scorer.reset()
        scorer.eval(text)
        scores.append(torch.tensor(scorer.scores[: len(text)]))
    found[kind] = torch.cat(scores)
    for name, logits in found.items():
        same = (logits.argmax(1) == expected.argmax(1)).float().mean()
        print(f"{name}: KL {divergence(logits, expected).mean():.4f}, same top token {same:.1%}")

    theirs, runs = partial(llama_cpp_peer.generate, scorer, [prompt]), {}
    scorer._logits_all = False  # as when it only generates
    for count in (1, NEW_TOKENS + 1):
        runs[f"ragged {count}"] = partial(ours, min_new_tokens=count, max_new_tokens=count)
        runs[f"{kind} {count}"] = partial(theirs, count)
    seconds = race(runs, rounds=3, unchecked=tuple(runs))
    each = {n: (seconds[f"{n} {NEW_TOKENS + 1}"] - seconds[f"{n} 1"]) / NEW_TOKENS for n in found}
    show("a step", each, kind)


if __name__ == "__main__":
    main()
