"""A target made from a Hugging Face checkpoint and, if there is one, a file of text."""

from __future__ import annotations

import functools
import importlib
import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import cached_file

from ..hf.libraries import length_limit
from ..hf.samples import LONGEST, padding_mask, random_ids
from .console import CommandError, Console
from .extras import require
from .target import Example, Target

# A checkpoint with one of these heads is run through it. Any other is run as an encoder.
_TASK_HEADS = {
    "ForSequenceClassification": "sequence classification",
    "ForTokenClassification": "token classification",
    "ForQuestionAnswering": "question answering",
    "ForCausalLM": "next-token logits",
    "LMHeadModel": "next-token logits",
}
_READINGS = {
    "mean": "mean-pooled embedding",
    "first": "first token's embedding",
    "hidden": "every hidden state",
}
RANDOM_LENGTH = 48  # the longest random sequence


class Task(torch.nn.Module):
    """Returns only what the user would read, since that decides which padding may go."""

    def __init__(self, model: Any, read: str) -> None:
        super().__init__()
        self.model, self.read = model, read

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        output = self.model(input_ids=input_ids, attention_mask=attention_mask, return_dict=True)
        if self.read not in _READINGS:
            return output.to_tuple()
        hidden = output.last_hidden_state
        if self.read == "mean":
            weights = attention_mask.unsqueeze(-1).to(hidden.dtype)
            return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)
        return hidden[:, 0] if self.read == "first" else hidden


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # None of the user's code runs here, and each library below has error classes of its own.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise CommandError(f"cannot load {what}: {reason}") from None


def _load_model(name: str, read: str) -> Task:
    with _loading(f"the model {name}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = (config.architectures or [""])[0]
        head = next((task for end, task in _TASK_HEADS.items() if kind.endswith(end)), None)
        if read == "auto" and head and hasattr(transformers, kind):
            model, read = getattr(transformers, kind).from_pretrained(name), head
        else:
            model = transformers.AutoModel.from_pretrained(name, trust_remote_code=False)
            model = model.get_encoder() if config.is_encoder_decoder else model
    if model.main_input_name != "input_ids":
        raise CommandError(
            f"--hf takes text models, but {name} reads {model.main_input_name}. "
            "Write a file.py:function target for it."
        )
    model.config.use_cache = False
    return Task(model.eval(), "mean" if read == "auto" else read)


def _text_batches(model: Any, arguments: Namespace, console: Console, room: int) -> list[Example]:
    with _loading(f"the tokenizer of {arguments.hf}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            arguments.hf, trust_remote_code=False
        )
    # Without its files, a tokenizer loads all the same, and knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise CommandError(f"{arguments.hf} has no tokenizer files, which --text needs")
    if getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = tokenizer.pad_token_id
    stated = tokenizer.model_max_length
    limit = min(stated, length_limit(model) or (stated if stated < 2**31 else LONGEST)) - room

    lines = arguments.lines[: arguments.batch_size * arguments.batches]
    if len(lines) < len(arguments.lines):
        console.note(f"using the first {len(lines)} of {len(arguments.lines)} lines (--batches)")
    uncut = tokenizer(lines, truncation=True, max_length=limit + 1)["input_ids"]
    if cut := sum(len(ids) > limit for ids in uncut):
        console.note(f"cut {cut} of {len(lines)} lines to the model's limit of {limit} tokens")
    tokens = list(filter(None, tokenizer(lines, truncation=True, max_length=limit)["input_ids"]))
    if not tokens:
        raise CommandError(f"the tokenizer of {arguments.hf} finds no tokens in {arguments.text}")
    pad_id, size = _choose_pad_id(model), arguments.batch_size
    return [_batch(tokens[start : start + size], pad_id) for start in range(0, len(tokens), size)]


def _random_batches(model: Any, arguments: Namespace, room: int) -> list[Example]:
    _choose_pad_id(model)
    longest = min(RANDOM_LENGTH, (length_limit(model) or LONGEST) - room)
    shape, generator = (arguments.batches, arguments.batch_size), torch.Generator().manual_seed(0)
    lengths = torch.randint(1 + longest // 8, longest + 1, shape, generator=generator)
    return [(random_ids(model, mask), mask) for mask in map(padding_mask, lengths.tolist())]


def _choose_pad_id(model: Any) -> int:
    """A decoder without a padding token pads with its end token, and must be told so."""
    config, known = model.config, range(model.get_input_embeddings().weight.shape[0])
    choices = [getattr(config, name, None) for name in ("pad_token_id", "eos_token_id")]
    ids = [choice[0] if isinstance(choice, list) else choice for choice in choices]
    config.pad_token_id = next((i for i in ids if i is not None and i in known), 0)
    return config.pad_token_id


def _batch(sequences: list[list[int]], pad_id: int) -> Example:
    ids = pad_sequence(list(map(torch.tensor, sequences)), batch_first=True, padding_value=pad_id)
    return ids, padding_mask(list(map(len, sequences)))


def _quieten(console: Console) -> None:
    # Its table of unused heads would bury the result, and its bars belong on a terminal.
    transformers.logging.set_verbosity_error()
    if not console.stderr.isatty():
        transformers.logging.disable_progress_bar()


def _usual_call(name: str, kind: str) -> str:
    """By the files that sentence-transformers saves, or else by the model's class."""
    find = functools.partial(cached_file, name, _raise_exceptions_for_missing_entries=False)
    if find("modules.json"):
        settings = find("config_sentence_transformers.json")
        saved_as = json.loads(Path(settings).read_bytes()).get("model_type") if settings else None
        return "predict" if saved_as == "CrossEncoder" else "encode"
    can_generate = hasattr(getattr(transformers, kind, None), "generate")
    return "generate" if can_generate else "forward"


def load_as_served(arguments: Namespace, console: Console) -> Target:
    """The object that an application would load, since a stored graph fits no other."""
    _quieten(console)
    name = arguments.hf
    with _loading(f"the model {name}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = (config.architectures or [""])[0]
        call = arguments.call = arguments.call or _usual_call(name, kind)
    library: Any = transformers
    if call in ("encode", "predict"):
        require("sentence_transformers", f"--call {call}")
        library = importlib.import_module("sentence_transformers")
    with _loading(f"the model {name}"):
        if library is transformers:
            model = getattr(library, kind, library.AutoModel).from_pretrained(name)
        else:
            load = library.SentenceTransformer if call == "encode" else library.CrossEncoder
            model = load(name, device="cpu")
    return Target(f"{name} ({type(model).__name__}.{call})", model, [])


def prompts_for(
    model: Any, arguments: Namespace, console: Console, room: int = 0
) -> tuple[list[Any], str]:
    """The batches, and where they are from. They leave room for so many more tokens."""
    if (length_limit(model) or LONGEST) <= room:
        raise CommandError(f"{arguments.hf} has no room for {room} new tokens")
    if arguments.lines is None:
        return _random_batches(model, arguments, room), "random tokens"
    return _text_batches(model, arguments, console, room), Path(arguments.text).name


def load_checkpoint(arguments: Namespace, console: Console) -> Target:
    _quieten(console)
    task = _load_model(arguments.hf, arguments.read)
    batches, origin = prompts_for(task.model, arguments, console)
    reading = _READINGS.get(task.read, task.read)
    return Target(
        f"{arguments.hf} ({reading}) on {origin}", task, batches, task.read not in _READINGS
    )
