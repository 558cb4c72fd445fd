"""Keep the sizes of a wrapper subclass's inner tensors out of AOTAutograd's calling convention.

From torch 2.14 it passes these too, and miscounts them as ``outer_sizes`` describes. The inner
tensors are not ours to override, so the three functions that count are wrapped, for our class only.

No upstream issue was found.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch._functorch._aot_autograd import graph_capture_wrappers, subclass_utils
from torch._subclasses.fake_tensor import get_plain_tensors


def hide_inner_sizes(cls: type[Tensor]) -> None:
    if not hasattr(subclass_utils.PlainTensorMeta, "arg_count"):
        return
    describe = subclass_utils.create_subclass_metadata
    unwrap = graph_capture_wrappers.unwrap_tensor_subclasses
    remap = graph_capture_wrappers.remap_unwrapped_subclass_arg_indices

    @functools.wraps(describe)
    def describe_one(a: Any, start_idx: int, count_symints: bool, **options: Any) -> Any:
        if not isinstance(a, cls):
            return describe(a, start_idx, count_symints, **options)
        meta, end = describe(a, start_idx, False, **options)
        meta.included_subclass_symints = count_symints
        return meta, end

    def unwrap_each(args: Any, names: Any, *, append_symints: bool) -> tuple[list[Any], list[Any]]:
        parts = [
            unwrap([arg], [name], append_symints=append_symints and not isinstance(arg, cls))
            for arg, name in zip(args, names, strict=True)
        ]
        return [a for flat, _ in parts for a in flat], [n for _, named in parts for n in named]

    def remap_flat(args: Any, static_indices: list[int]) -> list[int]:
        flat: list[Any] = []
        static: list[int] = []
        for index, arg in enumerate(args):
            parts = get_plain_tensors(arg, out=[]) if isinstance(arg, cls) else [arg]
            if index in static_indices:
                static += range(len(flat), len(flat) + len(parts))
            flat += parts
        return remap(flat, static)

    vars(subclass_utils).update(create_subclass_metadata=describe_one)
    vars(graph_capture_wrappers).update(
        unwrap_tensor_subclasses=unwrap_each, remap_unwrapped_subclass_arg_indices=remap_flat
    )
