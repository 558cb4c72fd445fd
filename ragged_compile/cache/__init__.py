"""What a trace leaves: a `Captured` that can be stored, and a `Bound` that runs."""

from .bound import Bound, Shelf
from .captured import Outcome, capture, outcomes
from .programs import load_or_generate, remember

__all__ = ["Bound", "Outcome", "Shelf", "capture", "load_or_generate", "outcomes", "remember"]
