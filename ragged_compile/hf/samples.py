"""Make an object's usual call on made-up inputs of chosen lengths."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import libraries

# Longer inputs would make a warm-up slow. Also the limit of a model that states none.
LONGEST = 512
# Enough for the step that reads the prompt and for two that read the cache.
NEW_TOKENS = 3

# Each is one token in the usual vocabularies. Rows differ, as generate runs equal prompts once.
_WORDS = ("the", "and", "to", "of", "in", "is", "for", "on", "that", "with", "it")


class TextCall:
    """``encode``, ``predict`` or a pipeline."""

    def __init__(self, target: Any, method: str | None) -> None:
        self.takes_pairs = libraries.is_cross_encoder(target)
        self.call = method_of(target, method)
        if not hasattr(getattr(target, "tokenizer", None), "num_special_tokens_to_add"):
            raise ValueError(
                f"This {type(target).__name__} has no transformers tokenizer, so no inputs can be "
                "made up for it. Call it on examples of your own."
            )
        self.tokenizer = target.tokenizer
        self.fills_mask = getattr(target, "task", None) == "fill-mask"
        self.generates = getattr(target, "task", None) == "text-generation"
        self.fixed = self.tokenizer.num_special_tokens_to_add(pair=self.takes_pairs)
        self.shortest = max(1, self.fixed + self.fills_mask)
        limits = (getattr(target, "max_seq_length", None), self.tokenizer.model_max_length)
        self.longest = min(LONGEST, *filter(None, limits))
        # encode and predict truncate, whereas a pipeline raises, and may add words of its own.
        if libraries.is_pipeline(target):
            self.longest = min(self.longest, _longest_for(target.model)) * 3 // 4
        self.can_batch = self.tokenizer.pad_token is not None

    def __call__(self, lengths: Sequence[int], keywords: Mapping[str, Any]) -> Any:
        texts = [self._text(row, length) for row, length in enumerate(lengths)]
        inputs = [("", text) for text in texts] if self.takes_pairs else texts
        settings: dict[str, Any] = {"batch_size": len(texts)}
        if self.generates:
            settings |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return self.call(inputs, **{**keywords, **settings})

    def _text(self, row: int, length: int) -> str:
        words = [_WORDS[(row + at) % len(_WORDS)] for at in range(length - self.fixed)]
        if self.fills_mask:
            words[-1:] = [self.tokenizer.mask_token]
        return " ".join(words)


class TensorCall:
    """A bare model's ``generate`` or forward. Tensors among the keywords are resized to fit."""

    def __init__(self, model: Any, method: str | None) -> None:
        if getattr(model, "main_input_name", None) != "input_ids":
            raise ValueError(
                f"{type(model).__name__} is not a transformers text model, so no inputs can be "
                "made up for it. Call it on examples of your own."
            )
        self.model, self.call = model, method_of(model, method)
        self.generates = (method or libraries.usual_method(model)) == "generate"
        self.shortest, self.can_batch = 1, True
        self.longest = _longest_for(model) - (NEW_TOKENS if self.generates else 0)
        self.has_targets = model.config.is_encoder_decoder and not self.generates

    def __call__(
        self, lengths: Sequence[int], keywords: Mapping[str, Any], target_length: int | None = None
    ) -> Any:
        model, batch, width = self.model, len(lengths), max(lengths)
        mask = padding_mask(lengths)
        if self.generates and not model.config.is_encoder_decoder:
            mask = mask.flip(1)
        made_up = {"input_ids": random_ids(model, mask), "attention_mask": mask}
        is_example = any(name in keywords for name in ("input_ids", "inputs_embeds"))
        inputs = dict(keywords) if is_example else {**made_up, **keywords}
        for name, given in inputs.items():
            if isinstance(given, Tensor):
                is_target = self.has_targets and (name == "labels" or name.startswith("decoder_"))
                sizes = (batch, (is_target and target_length) or width)
                is_made_up = name in made_up and given.dim() == 2
                inputs[name] = made_up[name] if is_made_up else _resized(given, sizes)
                inputs[name] = inputs[name].to(model.device, given.dtype)
        if self.generates:
            inputs |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return self.call(**inputs)


def continue_from_a_cache(model: Any, keywords: Mapping[str, Any]) -> None:
    """Several tokens after a past: the next turn of a chat, a known prefix, or a draft."""
    from .versions import CACHE

    has_own_cache = keywords.keys() & {"cache_implementation", "use_cache"}
    if (
        model.config.is_encoder_decoder
        or has_own_cache
        or model.generation_config.cache_implementation
    ):
        return
    settings = {"min_new_tokens": 2, "max_new_tokens": 2, "num_beams": 1, "num_return_sequences": 1}
    for lengths in ([7], [7, 7], [7, 4]):
        mask = padding_mask(lengths).flip(1).to(model.device)
        ids = random_ids(model, mask.cpu()).to(model.device)
        first = model.generate(
            input_ids=ids, attention_mask=mask, return_dict_in_generate=True, **settings
        )
        ids, mask = torch.cat([first.sequences, ids[:, -3:]], 1), pad(mask, (0, 5), value=1)
        model.generate(input_ids=ids, attention_mask=mask, **{CACHE: first[CACHE]}, **settings)


def padding_mask(lengths: Sequence[int]) -> Tensor:
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()


def random_ids(model: Any, mask: Tensor) -> Tensor:
    vocabulary = model.get_input_embeddings().num_embeddings
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary // 2, vocabulary, mask.shape, generator=generator)
    return ids.masked_fill(mask == 0, getattr(model.config, "pad_token_id", None) or 0)


def usual_call(target: Any, method: str | None) -> TextCall | TensorCall:
    takes_text = libraries.is_pipeline(target) or libraries.is_text_encoder(target)
    return TextCall(target, method) if takes_text else TensorCall(target, method)


def method_of(target: Any, name: str | None) -> Any:
    name = name or libraries.usual_method(target)
    if not callable(getattr(target, name, None)):
        raise ValueError(f"method is {name!r}, but {type(target).__name__} has no such method.")
    return getattr(target, name)


def _longest_for(model: Any) -> int:
    return min(libraries.length_limit(model) or LONGEST, LONGEST)


def _resized(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
    for dim, size in enumerate(sizes[: tensor.dim()]):
        repeated = torch.arange(size, device=tensor.device) % tensor.shape[dim]
        tensor = tensor.index_select(dim, repeated)
    return tensor
