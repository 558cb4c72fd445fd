"""Tell the libraries' objects apart, without importing a library that the user has not."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn


def _is_a(target: Any, module: str, name: str) -> bool:
    return isinstance(target, getattr(sys.modules.get(module), name, ()))


def is_pipeline(target: Any) -> bool:
    return _is_a(target, "transformers.pipelines", "Pipeline")


def is_cross_encoder(target: Any) -> bool:
    return _is_a(target, "sentence_transformers", "CrossEncoder")


def is_text_encoder(target: Any) -> bool:
    return _is_a(target, "sentence_transformers.base.model", "BaseModel")


def library_class(target: Any) -> type | None:
    """The nearest of the object's classes that is a library's own, and not the user's."""
    libraries = ("transformers.", "sentence_transformers.")
    return next((c for c in type(target).__mro__ if c.__module__.startswith(libraries)), None)


def takes_features(module: nn.Module) -> bool:
    """Whether its forward is sentence-transformers' own, from a dict of features to the same."""
    base: Any = is_text_encoder(module) and library_class(module)
    return bool(base) and type(module).forward is base.forward


def generator_of(module: Any) -> Any:
    """The transformers model that runs ``module.generate``, if any. A PeftModel wraps one."""
    if isinstance(module, nn.Module) and hasattr(module, "generate"):
        for inner in module.modules():
            if _is_a(inner, "transformers.generation.utils", "GenerationMixin"):
                return inner
    return None


def encoder_of(generator: Any) -> nn.Module | None:
    return generator.get_encoder() if generator.config.is_encoder_decoder else None


def usual_method(target: Any) -> str:
    if is_text_encoder(target):
        return "predict" if is_cross_encoder(target) else "encode"
    return "__call__" if generator_of(target) is None else "generate"


def module_of(target: Any) -> nn.Module:
    module = target if isinstance(target, nn.Module) or not is_pipeline(target) else target.model
    if not isinstance(module, nn.Module):
        raise TypeError(
            "Expected a SentenceTransformer, a CrossEncoder, a pipeline or a PyTorch model, but "
            f"got {type(module).__name__}."
        )
    return module


def with_first(outputs: Any, hidden: Tensor, mask: Tensor | None = None) -> Any:
    """An encoder's outputs with another first field, and another mask if they can hold one."""
    if isinstance(outputs, tuple):
        return hidden, *outputs[1:]
    has_mask = mask is not None and hasattr(outputs, "attention_mask")
    fields = {**outputs, next(iter(outputs)): hidden}
    return type(outputs)(**fields | ({"attention_mask": mask} if has_mask else {}))


def length_limit(model: Any) -> int | None:
    """The most tokens that a model takes, if it says."""
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if not limit or limit < 0:
        return None
    for table in model.modules():
        # Some models number their positions from just past the padding index of their table.
        is_positions = isinstance(table, nn.Embedding) and table.num_embeddings == limit
        if is_positions and table.padding_idx is not None and not _is_vocabulary(table, model):
            return limit - table.padding_idx - 1
    return limit


def _is_vocabulary(table: nn.Embedding, model: Any) -> bool:
    has_same_size = table.num_embeddings == getattr(model.config, "vocab_size", None)
    return has_same_size and table is model.get_input_embeddings()
