"""The values inside arguments and results, each under the expression that reaches it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import SUPPORTED_NODES, keystr, tree_flatten_with_path, tree_map_only


def _has_no_keys(node: Any) -> bool:
    """True for a named tuple too, which then gets the same paths as a plain one."""
    handler = SUPPORTED_NODES.get(type(node))
    return handler is None or handler.flatten_with_keys_fn is None


def named_leaves(
    tree: Any, path: str, object_depth: int = 0, mapping: type[Any] = Mapping
) -> Iterator[tuple[str, Any]]:
    """Pytree's leaves, also inside the dataclasses and containers that it does not know.

    The attributes of other objects are followed through at most ``object_depth`` objects.
    With ``mapping=dict``, no mapping is read that might compute its values on demand.
    """
    for keys, leaf in tree_flatten_with_path(tree, is_leaf=_has_no_keys)[0]:
        name = path + keystr(keys)
        if isinstance(leaf, (mapping, list, tuple)):
            known = dict(leaf) if isinstance(leaf, mapping) else list(leaf)
            yield from named_leaves(known, name, object_depth, mapping)
        elif dataclasses.is_dataclass(type(leaf)):
            for field in dataclasses.fields(leaf):
                value = getattr(leaf, field.name, None)
                yield from named_leaves(value, f"{name}.{field.name}", object_depth, mapping)
        else:
            yield name, leaf
            if object_depth and not isinstance(leaf, torch.Tensor | type | ModuleType):
                for attribute, value in list(getattr(leaf, "__dict__", {}).items()):
                    yield from named_leaves(value, f"{name}.{attribute}", object_depth - 1, mapping)


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return tree_map_only(torch.Tensor, function, tree)
