"""Keep Dynamo from importing its minifier for a backend that may never be called.

It wraps every backend in that debugging tool, whose imports (AOTAutograd, Inductor's caches and
networkx) take about as long as all the rest of a start from stored graphs. A backend with a frame
hook goes without the wrapper, unless the minifier is switched on. No upstream issue was found.
"""

from __future__ import annotations

from typing import Any

import torch._dynamo
from torch._dynamo import eval_frame

_stock = eval_frame.get_compiler_fn


def _get_compiler_fn(compiler_fn: Any) -> Any:
    if hasattr(compiler_fn, "ragged_frame_hook") and torch._dynamo.config.repro_after is None:
        return compiler_fn
    return _stock(compiler_fn)


def spare_minifier_import() -> None:
    eval_frame.get_compiler_fn = _get_compiler_fn
