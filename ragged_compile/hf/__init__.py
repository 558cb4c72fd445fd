"""Hugging Face models, sped up in place."""

from .accelerating import accelerate, restore
from .serving import report, status, warm_up

__all__ = ["accelerate", "report", "restore", "status", "warm_up"]
