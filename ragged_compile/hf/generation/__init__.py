"""``generate`` over a paged KV cache, with transformers' own search loops and model code."""

from .call import PagedGenerate

__all__ = ["PagedGenerate"]
