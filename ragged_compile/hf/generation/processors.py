"""Quicker forms of transformers' logits processors, with the same results.

The stock ones search or sort the whole vocabulary at every step, which takes as long as half of a
small model's step.
"""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
import transformers as stock
from torch import Tensor


def _banning(scores: Tensor, tokens: Tensor, is_active: bool) -> Tensor:
    is_plain = scores.is_cpu and scores.dtype == torch.float32
    # Torch would wake its threads for this copy.
    found = torch.from_numpy(scores.numpy().copy()) if is_plain else scores.clone()
    if not is_active:
        return found
    known = [int(token) for token in tokens.flatten().tolist() if 0 <= token < scores.shape[-1]]
    if known:
        found.index_fill_(-1, found.new_tensor(known, dtype=torch.int64), -math.inf)
    return found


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


class _TopP(stock.TopPLogitsWarper):
    """Sorts only the tokens that could be kept. All the others together are too unlikely."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if scores.dtype != torch.float32 or not scores.is_cpu:
            return super().__call__(input_ids, scores)
        found = torch.full_like(scores, self.filter_value)
        for row, own in enumerate(scores):
            if (tokens := self._kept(own)) is None:
                return super().__call__(input_ids, scores)
            found[row, tokens] = own[tokens]
        return found

    def _kept(self, scores: Tensor) -> Tensor | None:
        """None where rounding or the order of equal scores could decide."""
        probabilities, cut = scores.softmax(-1), 1 - self.top_p
        may_stay = probabilities > cut / (2 * len(scores))
        tokens = may_stay.nonzero().flatten()
        ranked, order = scores[tokens].sort()
        tokens = tokens[order]
        below = probabilities.masked_fill(may_stay, 0).sum(dtype=torch.float64)
        totals = probabilities[tokens].double().cumsum(0) + below
        totals /= totals[-1:].clone()  # a sum in float32 loses the smallest terms
        first, surely = (int((totals <= cut * factor).sum()) for factor in (1 - 1e-5, 1 + 1e-5))
        is_clear = first == surely and len(tokens) - first >= self.min_tokens_to_keep
        if not is_clear or (first and ranked[first - 1] == ranked[first]):
            return None
        return tokens[first:]


class _Each(stock.LogitsProcessorList):
    """The stock list reads each processor's signature at every step."""

    def __call__(self, input_ids: Tensor, scores: Tensor, **unused: Any) -> Tensor:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


_QUICKER: dict[type, type] = {
    kind.__mro__[1]: kind
    for kind in (_MinLength, _MinNewTokens, _Suppress, _SuppressAtBegin, _TopP)
}


def quicker(processors: Any) -> Any:
    found = list(map(_quicker, processors))
    takes_more = any(len(inspect.signature(each.__call__).parameters) > 2 for each in found)
    is_stock = type(processors) is stock.LogitsProcessorList
    return (_Each if is_stock and not takes_more else type(processors))(found)


def _quicker(processor: Any) -> Any:
    """It shares the original's settings, so that a change to those reaches it."""
    if type(processor) not in _QUICKER:
        return processor
    found: Any = object.__new__(_QUICKER[type(processor)])
    found.__dict__ = vars(processor)
    return found
