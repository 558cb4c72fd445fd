"""Quicker forms of the logits processors that ban a fixed set of tokens.

The stock ones search the whole vocabulary for those tokens at every step, whether or not they ban
them there, which takes a tenth of a small model's step.
"""

from __future__ import annotations

import math
from typing import Any

import transformers as stock
from torch import Tensor


def _banning(scores: Tensor, tokens: Tensor, is_active: bool) -> Tensor:
    if not is_active:
        return scores.clone()
    tokens = tokens.flatten().to(scores.device).long()
    return scores.index_fill(-1, tokens[(tokens >= 0) & (tokens < scores.shape[-1])], -math.inf)


class _MinLength(stock.MinLengthLogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return _banning(scores, self.eos_token_id, input_ids.shape[-1] < self.min_length)


class _MinNewTokens(stock.MinNewTokensLengthLogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        new_tokens = input_ids.shape[-1] - self.prompt_length_to_skip
        return _banning(scores, self.eos_token_id, new_tokens < self.min_new_tokens)


class _Suppress(stock.SuppressTokensLogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return _banning(scores, self.suppress_tokens, True)


class _SuppressAtBegin(stock.SuppressTokensAtBeginLogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return _banning(scores, self.begin_suppress_tokens, input_ids.shape[-1] == self.begin_index)


_QUICKER: dict[type, type] = {
    kind.__mro__[1]: kind for kind in (_MinLength, _MinNewTokens, _Suppress, _SuppressAtBegin)
}


def quicker(processor: Any) -> Any:
    """It shares the original's settings, so that a change to those reaches it."""
    if type(processor) not in _QUICKER:
        return processor
    found: Any = object.__new__(_QUICKER[type(processor)])
    found.__dict__ = vars(processor)
    return found
