"""The functions that get compiled: a model's forward, cut down to what one caller reads.

Padding can be removed only from values that nobody reads, and a graph's outputs count as read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

Forward = Callable[..., Any]
Reader = Callable[..., Any]


def everything(forward: Forward, /, *args: Any, **inputs: Any) -> Any:
    return forward(*args, **inputs)


# A sentence-transformers model stores every intermediate in the dict that it is given, hence the
# copies.
def sentence_embedding(forward: Forward, features: dict[str, Any], /, **settings: Any) -> Any:
    return {"sentence_embedding": forward(dict(features), **settings)["sentence_embedding"]}


def scores(forward: Forward, features: dict[str, Any], /, **settings: Any) -> Any:
    return {"scores": forward(dict(features), **settings)["scores"]}


def token_embeddings(forward: Forward, features: dict[str, Any], /, **settings: Any) -> Any:
    found = forward(dict(features), **settings)
    read = {name: found[name] for name in ("attention_mask", "sentence_embedding") if name in found}
    tokens = _zero_padding(found["token_embeddings"], found["attention_mask"])
    return {**read, "token_embeddings": tokens}


def token_logits(forward: Forward, /, **inputs: Any) -> Any:
    output = forward(**inputs)
    mask = inputs.get("attention_mask")
    if mask is None or not isinstance(output, dict):
        return output
    return {"logits": _zero_padding(output["logits"], mask)}


def _zero_padding(tokens: Tensor, mask: Tensor) -> Tensor:
    if tokens.dim() != 3 or tokens.shape[:2] != mask.shape:
        return tokens
    return tokens.masked_fill(mask.unsqueeze(-1) == 0, 0)


TAKE_FEATURES = (sentence_embedding, scores, token_embeddings)
