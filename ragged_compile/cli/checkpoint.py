"""A target made from a Hugging Face checkpoint and, if there is one, a file of text."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..hf.libraries import length_limit
from .console import CommandError, Console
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
# The longest random sequence, and the limit for a model that states none.
RANDOM_LENGTH, DEFAULT_LIMIT = 48, 512


class Reader(torch.nn.Module):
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


def _load_model(transformers: Any, name: str, read: str) -> Reader:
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
    return Reader(model.eval(), "mean" if read == "auto" else read)


def _tokenize(transformers: Any, arguments: Namespace, model: Any, console: Console) -> list[Any]:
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
    limit = min(stated, length_limit(model) or (stated if stated < 2**31 else DEFAULT_LIMIT))

    lines = arguments.lines[: arguments.batch_size * arguments.batches]
    if len(lines) < len(arguments.lines):
        console.note(f"using the first {len(lines)} of {len(arguments.lines)} lines (--batches)")
    uncut = tokenizer(lines, truncation=True, max_length=limit + 1)["input_ids"]
    if cut := sum(len(ids) > limit for ids in uncut):
        console.note(f"cut {cut} of {len(lines)} lines to the model's limit of {limit} tokens")
    rows = [row for row in tokenizer(lines, truncation=True, max_length=limit)["input_ids"] if row]
    if not rows:
        raise CommandError(f"the tokenizer of {arguments.hf} finds no tokens in {arguments.text}")
    return rows


def _random_tokens(model: Any, count: int) -> list[Any]:
    generator = torch.Generator().manual_seed(0)
    longest = min(RANDOM_LENGTH, length_limit(model) or RANDOM_LENGTH)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(vocabulary, (count, longest), generator=generator)
    ids[ids == _pad_id(model)] = (_pad_id(model) + 1) % vocabulary
    lengths = torch.randint(1 + longest // 8, longest + 1, (count,), generator=generator)
    return [row[:length] for row, length in zip(ids.tolist(), lengths.tolist())]


def _pad_id(model: Any) -> int:
    """A decoder without a padding token pads with its end token, and must be told so."""
    config, known = model.config, range(model.get_input_embeddings().weight.shape[0])
    choices = [getattr(config, name, None) for name in ("pad_token_id", "eos_token_id")]
    ids = [choice[0] if isinstance(choice, list) else choice for choice in choices]
    config.pad_token_id = next((i for i in ids if i is not None and i in known), 0)
    return config.pad_token_id


def _batch(rows: list[list[int]], pad_id: int) -> Example:
    lengths = torch.tensor([len(row) for row in rows])
    longest = int(lengths.max())
    ids = torch.tensor([row + [pad_id] * (longest - len(row)) for row in rows])
    return ids, (torch.arange(longest) < lengths[:, None]).long()


def load_checkpoint(arguments: Namespace, console: Console) -> Target:
    name, size = arguments.hf, arguments.batch_size
    if Path(name).is_absolute() or name.startswith(".") or Path(name).exists():
        if not Path(name).is_dir():
            raise CommandError(f"there is no folder {name}")
        if not Path(name, "config.json").is_file():
            raise CommandError(f"{name} has no config.json, so it is not a saved model")
    try:
        import transformers
    except ImportError:
        raise CommandError("--hf needs transformers: pip install 'ragged-compile[hf]'") from None
    # Its table of unused heads would bury the result, and its bars belong on a terminal.
    transformers.logging.set_verbosity_error()
    if not console.stderr.isatty():
        transformers.logging.disable_progress_bar()

    reader = _load_model(transformers, name, arguments.read)
    if arguments.lines is None:
        rows, origin = _random_tokens(reader.model, size * arguments.batches), "random tokens"
    else:
        rows = _tokenize(transformers, arguments, reader.model, console)
        origin = Path(arguments.text).name
    pad_id = _pad_id(reader.model)
    batches = [_batch(rows[start : start + size], pad_id) for start in range(0, len(rows), size)]
    return Target(
        f"{name} ({_READINGS.get(reader.read, reader.read)}) on {origin}", reader, batches
    )
