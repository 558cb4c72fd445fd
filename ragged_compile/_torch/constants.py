"""Running ops on real tensors while a graph is being compiled."""

from torch.utils._python_dispatch import _disable_current_modes as real_tensors

__all__ = ["real_tensors"]
