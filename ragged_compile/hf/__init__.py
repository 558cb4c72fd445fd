"""Hugging Face models, sped up in place."""

from typing import TYPE_CHECKING

from .._torch import names as _names

if TYPE_CHECKING or _names.is_on(_names.ACCELERATION):
    from .accelerating import accelerate, restore
    from .serving import report, status, warm_up
else:
    from .._stock import accelerate, report, restore, status, warm_up

__all__ = ["accelerate", "report", "restore", "status", "warm_up"]
