"""The warm start: graphs that an earlier process traced. See docs/deployment.md."""

from .warm_start import Outcome, load_or_trace, outcomes

__all__ = ["Outcome", "load_or_trace", "outcomes"]
