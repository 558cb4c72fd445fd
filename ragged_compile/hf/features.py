"""Bring the calls of a sentence-transformers model to one form, so that one graph serves them."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from ragged_compile._torch.modules import children_of, forward_hooks_of

from . import libraries
from .outputs_used import Features

# The library's own steps that treat each sequence by itself, and of which only Pooling and
# Transformer can read the prompt's length.
_STEPS = frozenset({"Transformer", "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout"})
# Where the package kernels is installed, it wraps some of transformers' forward methods.
_LIBRARIES = ("sentence_transformers.", "transformers.", "kernels.", "torch.nn.modules.")
_PER_TOKEN = frozenset({"input_ids", "attention_mask", "token_type_ids"})


def _is_stock(module: nn.Module, homes: tuple[str, ...]) -> bool:
    """Whether it is of a class in one of these packages, and a call runs no code of the user's."""
    forward = type(module).forward
    # A wrapper may copy the function's __module__, but not its globals.
    home = getattr(forward, "__globals__", {}).get("__name__", "")
    is_own = type(module).__module__.startswith(homes) and home.startswith(homes)
    return is_own and "forward" not in vars(module) and not forward_hooks_of(module)


def _has_stock_steps(model: nn.Module) -> bool:
    return libraries.takes_features(model) and all(
        type(step).__name__ in _STEPS and _is_stock(step, ("sentence_transformers.",))
        for step in children_of(model).values()
    )


def is_stock_encoder(model: Any) -> bool:
    """Whether only the library's own code lies between the texts and the model, and takes text."""
    if not _has_stock_steps(model) or not {*model.modalities} <= {"text", "message"}:
        return False
    first = next(iter(children_of(model).values()))
    is_inherited = type(model).preprocess is libraries.library_class(model).preprocess  # type: ignore[union-attr]
    return is_inherited and not any("preprocess" in vars(owner) for owner in (model, first))


def drop_unused(model: Any, features: Features, settings: dict[str, Any]) -> None:
    """Remove what ``encode_query`` and ``prompt=`` add, where no step would see it."""
    if ("task" not in settings and "prompt_length" not in features) or not _has_stock_steps(model):
        return
    steps = children_of(model).values()
    passed = [*(model.module_kwargs or {}).values(), *(step.forward_kwargs for step in steps)]
    if not any("task" in names for names in passed):
        settings.pop("task", None)
    if not any(map(_reads_prompt_length, steps)):
        features.pop("prompt_length", None)


def _reads_prompt_length(step: Any) -> bool:
    if type(step).__name__ != "Transformer":
        return not getattr(step, "include_prompt", True)
    declared = step.model_forward_params or getattr(step, "_declared_forward_params", None)
    kept_back = getattr(sys.modules[type(step).__module__], "_NON_MODEL_FEATURE_KEYS", ())
    return declared is None or "prompt_length" in declared or "prompt_length" not in kept_back


def _sequences(features: Features) -> int:
    """How many there are, or 0 unless the features are those of plain text."""
    mask = features.get("attention_mask")
    if type(mask) is not Tensor or mask.dim() != 2 or not mask.is_cpu:
        return 0
    return len(mask) * all(
        given.shape == mask.shape if name in _PER_TOKEN else type(given) is str
        for name, given in features.items()
    )


def is_lone_sequence(features: Features) -> bool:
    return _sequences(features) == 1


def is_batch(features: Features) -> bool:
    return _sequences(features) > 1


def runs_only_library_code(model: nn.Module) -> bool:
    """So that no code of the user's sees a trial call, and no random number is drawn."""
    inner = [module for module in model.modules() if module is not model]
    is_stock = all(_is_stock(module, _LIBRARIES) and not module.training for module in inner)
    return is_stock and libraries.takes_features(model)


def with_dummy(features: Features) -> Features:
    """A second sequence, of one token. Torch gives a batch of one a graph of its own."""
    found = dict(features)
    for name in _PER_TOKEN & features.keys():
        found[name] = torch.cat((features[name], features[name]))
    found["attention_mask"][1, 1:].zero_()
    return found


def shortest_sequence(features: Features) -> tuple[int, Features]:
    """Its place in the batch, and its features without the padding."""
    mask = features["attention_mask"] != 0
    at = int(mask.sum(1).argmin())
    own = {name: features[name][at, mask[at]][None] for name in _PER_TOKEN & features.keys()}
    return at, features | own
