"""The functions that get compiled: a model's forward, cut down to the outputs that a caller uses.

Padding can be removed only from values that nobody uses, and a graph's outputs count as used.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

Forward = Callable[..., Any]
Selection = Callable[..., Any]
Keywords = dict[str, Any]
Features = dict[str, Any]  # the input and the output of a sentence-transformers model

# The features that have a row for each token.
_PER_TOKEN = ("token_embeddings", "all_layer_embeddings", "causal_logits")


def unknown(forward: Forward, args: Sequence[Any], inputs: Keywords) -> Any:
    """The only selection to which the option ``padding`` applies. The others stay exact."""
    return forward(*args, **inputs)


def everything(forward: Forward, args: Sequence[Any], inputs: Keywords) -> Any:
    return forward(*args, **inputs)


# The model stores every intermediate in the dict that it is given, which would make each an output.
# Hence the copies.
def sentence_embedding(forward: Forward, features: Features, settings: Keywords) -> Features:
    return {"sentence_embedding": forward(dict(features), **settings)["sentence_embedding"]}


def scores(forward: Forward, features: Features, settings: Keywords) -> Features:
    return {"scores": forward(dict(features), **settings)["scores"]}


def token_embeddings(forward: Forward, features: Features, settings: Keywords) -> Features:
    found = forward(dict(features), **settings)
    used = {name: found[name] for name in ("attention_mask", "sentence_embedding") if name in found}
    tokens = _zero_padding(found["token_embeddings"], found["attention_mask"])
    return {**used, "token_embeddings": tokens}


def unpadded_features(forward: Forward, args: Sequence[Any], inputs: Keywords) -> Features:
    """``padding="ignore"`` for a sentence-transformers model, which says itself what is padding.

    The mask that it returns may hold tokens that attention does not see, as in query expansion.
    """
    given = (args[0] if args else inputs["input"]).get("attention_mask")
    found = forward(*args, **inputs)
    mask = found.get("attention_mask")
    if mask is None:
        return found
    if given is not None and given is not mask and given.shape == mask.shape:
        mask = (given != 0) | (mask != 0)
    for name in _PER_TOKEN:
        if name in found:
            found[name] = _zero_padding(found[name], mask)
    return found


def logits(forward: Forward, args: Sequence[Any], inputs: Keywords) -> Any:
    output = forward(*args, **inputs)
    return {"logits": output["logits"]} if isinstance(output, dict) else output


def loss(forward: Forward, args: Sequence[Any], inputs: Keywords) -> Any:
    output = forward(*args, **inputs)
    return {"loss": output["loss"]} if isinstance(output, dict) and "loss" in output else output


def token_logits(forward: Forward, args: Sequence[Any], inputs: Keywords) -> Any:
    output = forward(*args, **inputs)
    mask = inputs.get("attention_mask")
    if mask is None or not isinstance(output, dict):
        return output
    return {"logits": _zero_padding(output["logits"], mask)}


def _zero_padding(tokens: Any, mask: Tensor) -> Any:
    if isinstance(tokens, tuple | list):
        return type(tokens)([_zero_padding(layer, mask) for layer in tokens])
    if tokens is None or tokens.dim() != 3 or tokens.shape[:2] != mask.shape:
        return tokens
    return tokens.masked_fill(mask.unsqueeze(-1) == 0, 0)


DROP_FEATURES = (sentence_embedding, scores, token_embeddings)
