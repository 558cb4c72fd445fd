"""Keep a wrapper subclass's own sizes out of AOTAutograd's calling convention.

AOTAutograd counts an output's symbolic sizes before the trace and emits them after. If a guard
fixes one in between, as ``x.sum(1)[1:]`` does for a batch of two, the outputs are misaligned. A
class that unflattens from its inner tensors needs none of these sizes, so it reports constants.

No upstream issue was found.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch._aot_autograd import subclass_utils

from ragged_compile._torch.subclasses import never_traced, without_torch_function


def hidden_from_calling_convention(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap ``Tensor.size`` or ``Tensor.stride``."""

    @never_traced
    def read(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        with without_torch_function():
            found = method(self, *args, **kwargs)
        if sys._getframe(1).f_code.co_filename != subclass_utils.__file__:
            return found
        return tuple(-1 if isinstance(size, torch.SymInt) else size for size in found)

    return read
