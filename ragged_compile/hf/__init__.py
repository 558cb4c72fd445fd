"""Hugging Face models, sped up in place."""

from .accelerating import accelerate, restore
from .serving import report, warm_up

__all__ = ["accelerate", "report", "restore", "warm_up"]
