"""Hugging Face models, sped up in place."""

from .accelerating import accelerate, restore
from .serving import report, warm_up
from .trainer import register_backend_name as _register_backend_name

__all__ = ["accelerate", "report", "restore", "warm_up"]

_register_backend_name()
