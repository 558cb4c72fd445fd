"""LoRA under the Trainer, on batches of 4 with masked prompts: the wait, a step and the memory.

python benchmarks/fine_tuning.py QUESTIONS.txt [--curve STEPS]

A question's last sentence is its answer, and the rest is the prompt.
"""

from __future__ import annotations

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from encoder import peak_bytes
from generation import MODEL
from race import machine, race, show

from ragged_compile import hf
from ragged_compile._cache_folder import cache_root, make_folder
from ragged_compile._text import ENCODING_HELP, read_lines

BATCH, BATCHES = 4, 4


def make_trainer(arguments: argparse.Namespace, is_accelerated: bool, **more: Any) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.eos_token
    examples = []
    for line in random.Random(0).sample(read_lines(arguments.questions, arguments.encoding), 1200):
        prompt, dot, answer = line.rpartition(". ")
        first, second = tokenizer([prompt + dot, answer]).input_ids
        examples.append({"input_ids": first + second, "labels": [-100] * len(first) + second})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    adapters = peft.LoraConfig(r=16, target_modules=arguments.adapted, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, adapters)
    settings = {"per_device_train_batch_size": BATCH, "save_strategy": "no", "use_cpu": True}
    return transformers.Trainer(
        hf.accelerate(model) if is_accelerated else model,
        transformers.TrainingArguments(tempfile.gettempdir(), **settings, **more),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        examples,
    )


def steps(trainer: Any, count: int = BATCHES) -> torch.Tensor:
    trainer.current_gradient_accumulation_steps, losses = 1, []
    for at in range(0, count * BATCH, BATCH):
        batch = trainer.data_collator(trainer.train_dataset[at : at + BATCH])
        losses.append(trainer.training_step(trainer.model, dict(batch)))
        trainer.model.zero_grad()
    return torch.stack(losses)


def first_steps(arguments: argparse.Namespace) -> None:
    """In a process of its own: the first step's seconds, and the peaks of later ones in MiB."""
    trainer = make_trainer(arguments, arguments.child != "stock")
    start = time.perf_counter()
    steps(trainer, 1)
    seconds = time.perf_counter() - start
    Path("/proc/self/clear_refs").write_text("5")
    steps(trainer, 2)
    status = Path("/proc/self/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    print(seconds, peak, peak_bytes(partial(steps, trainer, 1)) / 2**20)


def curves(arguments: argparse.Namespace) -> None:
    settings = {"max_steps": arguments.curve, "logging_steps": 1, "learning_rate": 2e-4}
    found = []
    for is_accelerated in (False, True):
        trainer = make_trainer(arguments, is_accelerated, **settings, disable_tqdm=True)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        found.append(torch.tensor([log["loss"] for log in trainer.state.log_history[:-1]]))
    for name, losses in zip(("stock", "ragged"), found):
        print(
            f"{name}, the mean loss of each fifth:",
            *(f"{part.mean():.4f}" for part in losses.chunk(5)),
        )
    print(f"The largest difference in one step's loss is {(found[0] - found[1]).abs().max():.1e}.")


def measure(arguments: argparse.Namespace) -> None:
    make_folder(cache_root())
    with tempfile.TemporaryDirectory(dir=cache_root()) as cache:
        os.environ["RAGGED_COMPILE_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        started = {}
        for name in ("stock", "empty caches", "a restart"):
            command = [sys.executable, *sys.argv, "--child", name]
            printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
            started[name] = list(map(float, printed.splitlines()[-1].split()))
        runs = {
            n: partial(steps, make_trainer(arguments, n == "ragged")) for n in ("stock", "ragged")
        }
        each = {name: taken / BATCHES for name, taken in race(runs, rounds=2).items()}
    show("a step", each, "stock")
    columns = "First step, s | Steps until that has paid | Peak MiB of a step's tensors"
    print(f"| | {columns} | Of the process |\n{'|---' * 5}|")
    for name, (seconds, peak, tensors) in started.items():
        paid = (seconds - started["stock"][0]) / (each["stock"] - each["ragged"])
        print(f"| {name} | {seconds:.1f} | {max(paid, 0):.0f} | {tensors:.0f} | {peak:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", type=Path)
    parser.add_argument("--encoding", help=ENCODING_HELP)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--adapted", nargs="+", help="the modules to adapt; peft's by default")
    parser.add_argument("--curve", type=int, help="train both ways for this many steps")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    print(machine())
    (first_steps if arguments.child else curves if arguments.curve else measure)(arguments)


if __name__ == "__main__":
    main()
