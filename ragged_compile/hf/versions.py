"""What differs between the supported versions of transformers."""

from __future__ import annotations

import dataclasses

from transformers import cache_utils
from transformers.generation.utils import GenerateDecoderOnlyOutput

_OUTPUTS = {field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput)}
# The name under which a model takes its KV cache, and `generate` returns it.
CACHE = "cache" if "cache" in _OUTPUTS else "past_key_values"
# The layers that also hold compressed keys, without and with a window. Older releases have none.
COMPRESSED: tuple[type, ...] = tuple(
    getattr(cache_utils, name)
    for name in ("DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer")
    if hasattr(cache_utils, name)
)


def is_stateless(layer: object) -> bool:
    """Whether this layer of a cache stands for one that stores nothing. Older caches have none."""
    return type(layer) is getattr(cache_utils, "DummyLayer", None)
