"""Tell the libraries' objects apart, without importing a library that the user has not."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from .methods import Encode, Entry, Predict, TokenStep

_SENTENCES, _PIPELINES = "sentence_transformers", "transformers.pipelines"

# Library, class, its call, our stand-in, and the methods that handle the model's output.
_ENTRIES: tuple[tuple[str, str, str, type[Entry], tuple[str, ...]], ...] = (
    (_SENTENCES, "SentenceTransformer", "encode", Encode, ("_inference",)),
    (_SENTENCES, "CrossEncoder", "predict", Predict, ("_inference",)),
    (_PIPELINES, "TokenClassificationPipeline", "forward", TokenStep, ("_forward", "postprocess")),
    (_PIPELINES, "FillMaskPipeline", "forward", TokenStep, ("_forward", "postprocess")),
)


def _class(library: str, name: str) -> Any:
    return getattr(sys.modules.get(library), name, ())


def is_pipeline(target: Any) -> bool:
    return isinstance(target, _class(_PIPELINES, "Pipeline"))


def is_cross_encoder(target: Any) -> bool:
    return isinstance(target, _class(_SENTENCES, "CrossEncoder"))


def is_text_encoder(target: Any) -> bool:
    return isinstance(target, _class("sentence_transformers.base.model", "BaseModel"))


def can_generate(module: Any) -> bool:
    is_model = isinstance(module, _class("transformers.modeling_utils", "PreTrainedModel"))
    return is_model and module.can_generate()


def usual_method(target: Any) -> str:
    if is_text_encoder(target):
        return "predict" if is_cross_encoder(target) else "encode"
    return "generate" if can_generate(target) else "__call__"


def module_of(target: Any) -> nn.Module:
    module = target.model if is_pipeline(target) else target
    if not isinstance(module, nn.Module):
        raise TypeError(
            "Expected a SentenceTransformer, a CrossEncoder, a pipeline or a PyTorch model, but "
            f"got {type(module).__name__}."
        )
    return module


def length_limit(model: Any) -> int | None:
    """The most tokens that a model takes, if it says."""
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    for name, module in model.named_modules():
        # Some models number their positions from just past the padding index.
        offset = getattr(module, "padding_idx", None)
        if limit and offset is not None and name.endswith("position_embeddings"):
            return limit - offset - 1
    return limit if limit and limit > 0 else None


def entry_for(target: Any) -> Entry | None:
    """None for a subclass with code of its own, which may read any output."""
    for library, class_name, call, kind, others in _ENTRIES:
        base = _class(library, class_name)
        if isinstance(target, base) and all(
            name not in vars(target) and getattr(type(target), name, 0) is getattr(base, name, None)
            for name in (call, *others)
        ):
            return kind(target, call)
    return None
