"""Find the distinct prompts among the rows that ``generate`` passes, and where each one starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from .proxy import Unsupported

# Each has a row for each sequence, and then a column for each token.
_PER_TOKEN = (
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "token_type_ids",
    "decoder_input_ids",
    "decoder_attention_mask",
    "decoder_position_ids",
)


def new_tokens(inputs: Mapping[str, Any]) -> Tensor:
    for name in ("decoder_input_ids", "input_ids", "inputs_embeds"):
        if inputs.get(name) is not None:
            return inputs[name]
    raise Unsupported("the model is given neither input_ids nor inputs_embeds")


def per_sequence(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The inputs that differ between sequences. Any that is not understood is refused."""
    sequences, found = len(new_tokens(inputs)), {}
    for name, given in inputs.items():
        if name == "encoder_outputs" and isinstance(given, Mapping | tuple) and len(given) == 1:
            given = given[0]
        elif given is None or name == "cache" or isinstance(given, bool | int | float | str):
            continue
        elif name not in _PER_TOKEN or not isinstance(given, Tensor):
            raise Unsupported(f"the model is given {name}")
        rank = 3 if name in ("inputs_embeds", "encoder_outputs") else 2
        if given.dim() != rank or len(given) not in (1, sequences):
            raise Unsupported(f"{name} has the shape {list(given.shape)}")
        found[name] = given.expand(sequences, *given.shape[1:])
    return found


def distinct_rows(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The first row of each run of equal rows, and for every row, which run it is in."""
    starts_run = torch.zeros(len(tensors[0]), dtype=torch.bool, device=tensors[0].device)
    starts_run[0] = True
    for tensor in tensors:
        starts_run[1:] |= (tensor[1:] != tensor[:-1]).flatten(1).any(1)
    return starts_run.nonzero().flatten(), starts_run.cumsum(0) - 1


def left_padding(tensors: Mapping[str, Tensor], config: Any) -> list[int] | None:
    """How many tokens each row may lose at its start without changing its result, if any may."""
    mask = tensors.get("attention_mask")
    # Without position_ids, a model may count positions from the start of the padded row.
    if mask is None or "position_ids" not in tensors or "encoder_outputs" in tensors:
        return None
    # These kinds of rotary embedding depend on the longest row of the batch.
    rotary = str(getattr(config.get_text_config(), "rope_parameters", ""))
    if "dynamic" in rotary or "longrope" in rotary:
        return None
    real = mask != 0
    if real.shape != tensors["position_ids"].shape or not real[:, -1].all():
        return None
    return None if (real[:, :-1] > real[:, 1:]).any() else (~real).sum(1).tolist()


def select(
    inputs: Mapping[str, Any], tensors: Mapping[str, Tensor], rows: Any, padding: int | None
) -> dict[str, Any]:
    """The model's inputs for some rows, less the padding that they all start with."""
    chosen: dict[str, Any] = {
        name: tensor[rows, padding:].contiguous() for name, tensor in tensors.items()
    }
    if padding is not None:
        chosen["attention_mask"] = None
    if "encoder_outputs" in chosen:
        chosen["encoder_outputs"] = BaseModelOutput(last_hidden_state=chosen["encoder_outputs"])
    return {**inputs, **chosen}
