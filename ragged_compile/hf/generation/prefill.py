"""Find the distinct prompts among the sequences of a prefill, and where each one starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..libraries import with_first
from ..versions import CACHE
from .checks import OTHER_MODALITIES, PER_TOKEN_INPUTS, Unsupported

# The inputs, apart from tensors, that are known not to count tokens.
_FLAGS = (CACHE, "logits_to_keep", "return_dict", "use_cache")
# A speech encoder shortens its mask with its input, and returns both.
_ENCODER_MASK = "encoder_outputs.attention_mask"
ENCODED = frozenset({"encoder_outputs", _ENCODER_MASK})


def new_tokens(inputs: Mapping[str, Any]) -> Tensor:
    for name in ("decoder_input_ids", "input_ids", "inputs_embeds"):
        if inputs.get(name) is not None:
            return inputs[name]
    raise Unsupported("the model is given neither input_ids nor inputs_embeds")


def has_other_modalities(inputs: Mapping[str, Any], config: Any) -> bool:
    """Whether the model reads more than text, so that its inputs have to stay as they are."""
    is_composite = not config.is_encoder_decoder and config.get_text_config() is not config
    return is_composite or any(inputs.get(name) is not None for name in OTHER_MODALITIES)


def per_sequence(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The inputs that differ between sequences. Any that is not understood is refused."""
    sequences, found = len(new_tokens(inputs)), {}
    for name, given in inputs.items():
        mask = getattr(given, "attention_mask", None) if name == "encoder_outputs" else None
        is_record = name == "encoder_outputs" and isinstance(given, Mapping | tuple)
        if is_record and len(given) == 1 + (mask is not None):
            if mask is not None:
                found[_ENCODER_MASK] = mask.expand(sequences, -1)
            given = given[0]
        elif given is None or name == CACHE or isinstance(given, bool | int | float | str):
            continue
        elif name not in PER_TOKEN_INPUTS or not isinstance(given, Tensor):
            raise Unsupported(f"the model is given {name}")
        rank = 3 if name in ("inputs_embeds", "encoder_outputs") else 2
        if given.dim() != rank or len(given) not in (1, sequences):
            raise Unsupported(f"{name} has the shape {list(given.shape)}")
        found[name] = given.expand(sequences, *given.shape[1:])
    return found


def unknown_input(inputs: Mapping[str, Any]) -> str | None:
    """Why the inputs cannot be taken apart by sequence, if they cannot."""
    try:
        per_sequence(inputs)
    except Unsupported as reason:
        return str(reason)
    return None


def distinct_sequences(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The first of each run of equal sequences, and for every sequence, which run it is in."""
    starts_run = torch.zeros(len(tensors[0]), dtype=torch.bool, device=tensors[0].device)
    starts_run[0] = True
    for tensor in tensors:
        starts_run[1:] |= (tensor[1:] != tensor[:-1]).flatten(1).any(1)
    return starts_run.nonzero().flatten(), starts_run.cumsum(0) - 1


def left_padding(inputs: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[int] | None:
    """How many pads each sequence starts with, if the inputs stay valid without them."""
    mask = tensors.get("attention_mask")
    # Without position_ids, a model may count positions from the start of the padding.
    if mask is None or "position_ids" not in tensors or "encoder_outputs" in tensors:
        return None
    if any(given for name, given in inputs.items() if name not in (*tensors, *_FLAGS)):
        return None
    real = mask != 0
    if real.shape != tensors["position_ids"].shape or not real[:, -1].all():
        return None
    return None if (real[:, :-1] > real[:, 1:]).any() else (~real).sum(1).tolist()


def plain_prompts(tensors: Mapping[str, Tensor], paddings: Sequence[int]) -> list[list[int]] | None:
    """The tokens of each sequence, if those are all that its keys and values depend on."""
    if tensors.keys() != {"input_ids", "attention_mask", "position_ids"}:
        return None
    places = tensors["position_ids"].tolist()
    if any(row[n:] != list(range(len(row) - n)) for row, n in zip(places, paddings)):
        return None
    return [row[n:] for row, n in zip(tensors["input_ids"].tolist(), paddings)]


def select(
    inputs: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    sequences: slice | list[int] | Tensor,
    padding: int | None,
) -> dict[str, Any]:
    """The model's inputs for some sequences, less the padding that they all start with."""
    chosen: dict[str, Any] = {
        name: tensor[sequences, padding:].contiguous() for name, tensor in tensors.items()
    }
    if padding is not None:
        chosen["attention_mask"] = None
    if "encoder_outputs" in chosen:
        fields = chosen["encoder_outputs"], chosen.pop(_ENCODER_MASK, None)
        chosen["encoder_outputs"] = with_first(inputs["encoder_outputs"], *fields)
    return {**inputs, **chosen}
