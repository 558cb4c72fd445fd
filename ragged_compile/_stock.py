"""What the public functions are on a release of torch that lacks something that they need."""

from __future__ import annotations

import types
from typing import Any

from ._torch.names import ACCELERATION, why_off


def compile(model: Any = None, **options: Any) -> Any:
    return (lambda given: given) if model is None else model


def refresh(model: Any = None) -> None:
    """Nothing is prepacked."""


def accelerate(target: Any, /, **options: Any) -> Any:
    return target


warm_up = restore = accelerate


def status(target: Any, /) -> Any:
    """Ready, since there is nothing to wait for."""
    fallbacks = (why_off(ACCELERATION),)
    return types.SimpleNamespace(accelerated=False, warm=True, graphs=0, fallbacks=fallbacks)


def explain(*inputs: Any, **keywords: Any) -> Any:
    raise RuntimeError(why_off(ACCELERATION))


report = explain
