"""How long the first calls wait: python benchmarks/startup.py [--cases ...] [MODEL ...]

Each case runs in a new process, and makes a batch call and then a single one. A sentence encoder
goes through SentenceTransformer.encode, and with --generate a language model through generate.

  cold         empty caches
  restart      the caches that "cold" left, which is therefore run too
  no-compiler  empty caches, and nothing on the PATH
  inductor     torch's own compile with dynamic=True, on empty caches
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

COLUMNS = ("Import and load, s", "First batch, s", "First single text, s")
COLUMNS += ("Texts until the wait has paid, in batches", "One at a time")
CASES = ("cold", "restart", "no-compiler", "inductor")
ENCODERS = [f"sentence-transformers/all-MiniLM-L{depth}-v2" for depth in (6, 12)]
GENERATORS = ["distilbert/distilgpt2", "openai-community/gpt2"]
TEXTS = Path(__file__).parents[1] / "examples" / "sentences.txt"
BATCH, GENERATED_BATCH, NEW_TOKENS = 32, 4, 4

Call = Callable[[list[str]], Any]


def load_encoder(name: str) -> tuple[Any, Call]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device="cpu")
    return model, lambda texts: model.encode(texts, convert_to_tensor=True)


def load_generator(name: str) -> tuple[Any, Call]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    settings["pad_token_id"] = tokenizer.pad_token_id

    def generate(texts: list[str]) -> Any:
        return model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), **settings)

    return model, generate


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def measure(case: str, name: str, arguments: argparse.Namespace) -> dict[str, float]:
    """In a process that has not imported torch yet. Our own imports count as waiting."""
    load, (model, call) = timed(load_generator if arguments.generate else load_encoder, name)
    import torch

    texts = TEXTS.read_text().splitlines()[: GENERATED_BATCH if arguments.generate else BATCH]

    def first_batch() -> Any:
        if case != "inductor":
            from ragged_compile import hf

            hf.accelerate(model, freeze=not arguments.no_freeze)
        elif arguments.generate:
            model.forward = torch.compile(model.forward, dynamic=True)
        else:
            model.compile(dynamic=True)
        return call(texts)

    def seconds_for_a_text() -> list[float]:
        """In a batch, and alone."""
        batched = min(timed(call, texts)[0] for _ in range(3))
        alone = min(sum(timed(call, [text])[0] for text in texts) for _ in range(2))
        return [batched / len(texts), alone / len(texts)]

    batch, found = timed(first_batch)
    figures = {"load": load, "batch": batch, "single": timed(call, texts[:1])[0]}
    if case != "inductor":
        from ragged_compile import hf

        figures["ours"] = seconds_for_a_text()
        hf.restore(model)
        torch.testing.assert_close(found, call(texts), rtol=1e-4, atol=1e-4)
        figures["eager"] = seconds_for_a_text()
    return figures


def in_new_process(case: str, name: str, caches: Path, arguments: argparse.Namespace) -> Any:
    from ragged_compile._cache_folder import VARIABLE, cache_root, make_folder

    if not caches.exists():
        make_folder(caches)
        if not arguments.build_kernels:
            make_folder(cache_root() / "kernels")
            (caches / "kernels").symlink_to(cache_root() / "kernels")
    changes = {VARIABLE: str(caches), "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor")}
    environment = os.environ | changes
    if case == "no-compiler":
        environment["PATH"] = str(caches / "empty")
        environment.pop("CXX", None)
    flags = [
        f for f in ("--generate", "--no-freeze") if getattr(arguments, f[2:].replace("-", "_"))
    ]
    command = [sys.executable, __file__, name, "--child", case, *flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{name}, {case}: {done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def describe(case: str, figures: dict[str, Any]) -> str:
    """A row of the table under `COLUMNS`."""
    cells = [f"{figures[part]:.1f}" for part in ("load", "batch", "single")]
    wait = figures["batch"] + figures["single"]
    for ours, eager in zip(figures.get("ours", ()), figures.get("eager", ())):
        paid = f"{wait / (eager - ours):,.0f}" if ours < eager else "never"
        cells.append(f"{paid} ({ours * 1e3:.1f} ms each, for {eager * 1e3:.1f})")
    return row(case, *cells, *[""] * (len(COLUMNS) - len(cells)))


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="(default: one of 6 layers and one of 12)")
    add("--cases", nargs="+", choices=CASES, default=CASES)
    add("--generate", action="store_true", help="measure language models")
    add("--no-freeze", action="store_true", help="leave out freeze=True")
    add(
        "--build-kernels",
        action="store_true",
        help="empty the kernels' cache too, which matters if they did not come with the package",
    )
    add("--json", type=Path, help="also write each case's wait here, in seconds")
    add("--child", choices=CASES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(measure(arguments.child, arguments.models[0], arguments)))
        return

    wanted = {*arguments.cases, *(["cold"] if "restart" in arguments.cases else [])}
    results: dict[str, dict[str, float]] = {}
    for name in arguments.models or (GENERATORS if arguments.generate else ENCODERS):
        print(row(Path(name).name, *COLUMNS), "|---" * (len(COLUMNS) + 1) + "|", sep="\n")
        waits = results[name] = {}
        with tempfile.TemporaryDirectory() as folder:
            for case in (case for case in ("inductor", *CASES[:-1]) if case in wanted):
                caches = Path(folder, "cold" if case == "restart" else case)
                figures = in_new_process(case, name, caches, arguments)
                waits[case] = figures["batch"] + figures["single"]
                print(describe(case, figures), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
