"""``torch.compile(model, backend="ragged")``. Torch imports this when it looks up that name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from ._torch import names
from ._torch.patches import install
from .options import Options


def ragged(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    parsed = Options.parse({"mode": mode, **(options or {})})
    if not names.is_on(names.ACCELERATION):
        return module.forward
    return compile_graph(module, inputs, parsed, load_or_generate)


if names.is_on(names.ACCELERATION):
    from .cache import load_or_generate
    from .compiling import attend_frames, compile_graph

    attend_frames(ragged, None)
    install("the backend's name")
