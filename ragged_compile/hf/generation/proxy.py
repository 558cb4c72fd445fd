"""A view of a model in which some modules run other code.

The view shares every attribute with the model, and lasts for one call. The model's own methods
never change, which keeps it safe to save, copy or call from another thread.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from ragged_compile._torch.modules import children_of, proxy_of


def with_forwards(
    root: nn.Module,
    forwards: Mapping[str, Callable[..., Any]],
    *bases: type,
    direct: Collection[str] = (),
) -> Any:
    """A proxy of ``root``, through which the modules at these paths have these forwards.

    A call of a ``direct`` one goes straight to its forward, which has to call the module itself.
    """
    proxies = {"": proxy_of(root, *bases)}

    def proxy_at(path: str) -> Any:
        if path not in proxies:
            parent, _, name = path.rpartition(".")
            children = children_of(proxy_at(parent))
            proxies[path] = children[name] = proxy_of(children[name], direct=path in direct)
        return proxies[path]

    for path, forward in forwards.items():
        proxy = proxy_at(path)
        # generate reads the signature to decide what to pass.
        forward = functools.partial(forward)
        forward.__wrapped__ = proxy.forward  # type: ignore[attr-defined]
        proxy.forward = forward
    return proxies[""]


def path_of(modules: Mapping[str, nn.Module], wanted: nn.Module | None) -> str | None:
    return next((path for path, module in modules.items() if module is wanted), None)
