"""Calls from several threads, beside the same work in ready-made batches.

python benchmarks/concurrent_calls.py encode TEXTS.txt
python benchmarks/concurrent_calls.py chat QUESTIONS.txt [--llama-cpp]
"""

from __future__ import annotations

import argparse
import copy
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import generation
import llama_cpp_peer
import numpy as np
from race import machine, race, show

from ragged_compile import hf
from ragged_compile._text import ENCODING_HELP, read_lines

ENCODER = "sentence-transformers/all-MiniLM-L12-v2"
TEXTS, ENCODING_THREADS = 256, 16
CHATS, NEW_TOKENS, SECONDS_APART = 8, 64, 0.02


def from_threads(call: Callable[[Any], Any], jobs: Sequence[Any], threads: int) -> list[Any]:
    """The threads end with the run. While they live, OpenMP would slow the other contenders."""
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(call, jobs))


def contenders(
    model: Any, call: Callable[[Any, Any], Any], jobs: Sequence[Any], threads: int, precision: str
) -> tuple[Any, dict[str, Callable[[], Any]]]:
    def twin() -> Any:
        """With the same weights, since where those lie in memory moves the time."""
        return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})

    calls = {
        name: partial(call, hf.accelerate(twin(), freeze=True, **options))
        for name, options in (
            ("merged", {"precision": precision}),
            ("merge=False", {"precision": precision, "merge": False}),
        )
    }
    some = jobs[: len(jobs) // 8]
    alone = {name: lambda run=run: list(map(run, some)) for name, run in calls.items()}
    show(f"one call after another, {precision}", race(alone, rounds=25, tolerance=0), "merge=False")
    runs = {name: partial(from_threads, run, jobs, threads) for name, run in calls.items()}
    return calls["merged"].args[0], runs


def encode(arguments: argparse.Namespace, precision: str) -> None:
    from sentence_transformers import SentenceTransformer

    texts = random.Random(0).sample(read_lines(arguments.questions, arguments.encoding), TEXTS)
    stock = SentenceTransformer(ENCODER, device="cpu")
    model, runs = contenders(stock, SentenceTransformer.encode, texts, ENCODING_THREADS, precision)
    runs["batches"] = partial(model.encode, texts)
    np.testing.assert_allclose(runs["batches"](), runs["merged"](), atol=1e-5)
    seconds = race(runs, rounds=arguments.rounds, tolerance=0, unchecked=("batches",))
    show(f"{TEXTS} texts from {ENCODING_THREADS} threads, {precision}", seconds, "batches")


def chat(arguments: argparse.Namespace, precision: str) -> None:
    stock, tokenizer = generation.load(arguments.model)
    prompts = generation.prompts_of(tokenizer, arguments, [30 + 8 * at for at in range(CHATS)])
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}

    def answer(model: Any, batch: list[list[int]]) -> Any:
        return model.generate(
            **tokenizer.pad({"input_ids": batch}, return_tensors="pt"), **settings
        )

    def arriving(model: Any, at: int) -> Any:
        time.sleep(at * SECONDS_APART)
        return answer(model, [prompts[at]])

    model, runs = contenders(stock, arriving, range(CHATS), CHATS, precision)
    runs["batches"] = partial(answer, model, prompts)
    if arguments.llama_cpp:
        kind = "Q8_0" if precision == "int8" else "BF16"
        generate = llama_cpp_peer.batched_generator(stock, kind, CHATS)
        runs["llama.cpp"] = partial(generate, prompts, NEW_TOKENS)
        ours = runs["batches"]()[:, -NEW_TOKENS:].tolist()
        same = sum(a[:4] == b[:4] for a, b in zip(runs["llama.cpp"](), ours))
        print(f"In {kind}, llama.cpp begins {same} of {CHATS} answers as we do")
    seconds = race(runs, rounds=arguments.rounds, tolerance=0, unchecked=("batches", "llama.cpp"))
    show(f"{CHATS} chats of {NEW_TOKENS} tokens, {precision}", seconds, "batches")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=("encode", "chat"))
    parser.add_argument("questions", type=Path)
    parser.add_argument("--encoding", help=ENCODING_HELP)
    parser.add_argument("--model", default=generation.MODEL, help="to chat with")
    parser.add_argument("--precisions", nargs="+", default=["int8", "full"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-cpp", action="store_true")
    arguments = parser.parse_args()
    print(machine())
    for precision in arguments.precisions:
        (encode if arguments.job == "encode" else chat)(arguments, precision)


if __name__ == "__main__":
    main()
