"""Models that are quantised already. Our kernels read torchao's int8 weights as they are."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from .._torch.inner_inputs import add_inner_input, example_inputs, inner_tensors
from .._torch.reporting import running_for_real
from ..options import Options
from ..rewrite import Remark

_STATIC_PARTS = ("act_quant_scale", "act_quant_zero_point", "act_pre_scale")

Formula = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def _with_int8_weight(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    y = F.linear(x, weight.to(x.dtype)) * scale.to(x.dtype).flatten()
    return y if bias is None else y + bias


def _with_int8_rows(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """The integers are multiplied as floats, which gives the same sums."""
    step = (x.abs().amax(-1, keepdim=True) / 127.5).clamp(min=torch.finfo().eps).float()
    rows = (x * (1 / step)).round().clamp(-128, 127)
    y = (F.linear(rows, weight.float()) * step).to(x.dtype) * scale.flatten()
    return (y if bias is None else y + bias).to(x.dtype)


FORMULAS = (_with_int8_weight, _with_int8_rows)


def _formula_for(weight: Any) -> Formula | None:
    """The settings choose it, and a trial shows that this release of torchao means the same."""
    kind = type(weight)
    if kind.__name__ != "Int8Tensor" or not kind.__module__.startswith("torchao."):
        return None
    if any(getattr(weight, name, None) is not None for name in _STATIC_PARTS):
        return None
    if not weight.is_cpu or weight.dim() != 2 or weight.scale.shape[1:] != (1,):
        return None
    formula: Formula = _with_int8_weight
    if (rows := weight.act_quant_kwargs) is not None:
        settings = type(rows.granularity).__name__, rows.mapping_type.name, rows.reduce_range
        if settings != ("PerRow", "SYMMETRIC", False):
            return None
        formula = _with_int8_rows
    with running_for_real():
        x = torch.arange(2 * weight.shape[1]).sin().view(2, -1).to(weight.dtype)
        expected, found = F.linear(x, weight), formula(x, weight.qdata, weight.scale, None)
        error = (found - expected).abs().max() / expected.abs().max()
        return formula if error <= 8 * torch.finfo(weight.dtype).eps else None


def _is_weight_of_linear(weight: Node, user: Node) -> bool:
    if user.target is not F.linear or user.kwargs or user.args.count(weight) != 1:
        return False
    operands = [given.meta["example_value"] for given in user.all_input_nodes]
    is_plain = sum(bool(inner_tensors(tensor)) for tensor in operands) == 1
    is_one_dtype = len({tensor.dtype for tensor in (*operands, user.meta["example_value"])}) == 1
    return (
        user.args[1] is weight
        and is_plain
        and is_one_dtype
        and not torch.is_autocast_enabled("cpu")
    )


def unwrap_int8_weights(
    module: GraphModule, inputs: Sequence[Any], options: Options
) -> tuple[Sequence[Any], list[Remark]]:
    """Edit Dynamo's graph, and return its inputs as they now are."""
    counts: Counter[str | None] = Counter()
    for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs):
        if not _is_quantised(given):
            continue
        is_usable = "linear" not in options.skip_passes and "grapharg" in node.meta
        is_usable = is_usable and not any(_result_needs_grad(user) for user in node.users)
        is_usable = is_usable and all(_is_weight_of_linear(node, user) for user in node.users)
        formula = _formula_for(given) if is_usable else None
        counts[None if formula else type(given).__name__] += 1
        if formula is None:
            continue
        parts = add_inner_input(node, "qdata"), add_inner_input(node, "scale")
        for user in list(node.users):
            x, bias = user.args[0], user.args[2] if len(user.args) > 2 else None
            # Under int8, the kernel quantises the rows by itself.
            user.target = _with_int8_weight if options.precision in ("int8", "int4") else formula
            user.args = (x, *parts, bias)
        module.graph.erase_node(node)
    if counts[None]:
        module.recompile()
        inputs = example_inputs(module)
    return inputs, [_remark(kind, count) for kind, count in counts.items()]


def _result_needs_grad(node: Node) -> bool:
    return getattr(node.meta.get("example_value"), "requires_grad", False)


def _is_quantised(given: Any) -> bool:
    stored = inner_tensors(given) if isinstance(given, nn.Parameter) else []
    return any(part.itemsize == 1 or not part.is_floating_point() for part in stored)


def _remark(kind: str | None, count: int) -> Remark:
    if kind is None:
        return Remark("linear", True, f"read the integers of {count} of torchao's int8 weights")
    message = f"{count} quantised weights of the type {kind} run as they are, with their padding"
    return Remark(
        "linear", False, message, 'Load the model unquantised, and pass precision="int8".'
    )


def untraceable_layer(values: Iterable[Any]) -> str | None:
    """The class of a layer from ``torch.ao.quantization`` in any of these models, or methods.

    Each such layer breaks the graph, and the pieces together run slower than eager does.
    """
    owners = (given.__self__ if isinstance(given, MethodType) else given for given in values)
    layers = (
        m for owner in owners if isinstance(owner, nn.Module) for m in nn.Module.modules(owner)
    )
    kinds: Iterable[type] = map(type, layers)
    return next(filter(None, map(_name_if_untraceable, kinds)), None)


@functools.lru_cache(maxsize=1024)
def _name_if_untraceable(kind: type) -> str | None:
    is_quantised = kind.__module__.startswith("torch.ao.nn.quantized.")
    is_reference = ".reference." in kind.__module__  # which computes in floats
    return kind.__name__ if is_quantised and not is_reference else None
