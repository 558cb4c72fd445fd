"""The arguments of the raw attention ops, and their checks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from ragged_compile._torch.shapes import provably
from ragged_compile.ops.scoring import SCORING_SCHEMA, SETTINGS, Scoring, named_settings

_TABLES = (
    "query_offsets",
    "key_offsets",
    "key_rows",
    "value_rows",
    "query_positions",
    "key_positions",
)


@dataclass(frozen=True)
class AttentionCall(Scoring):
    """The raw ops take these tensors in this order, and then the settings."""

    query: Tensor
    key: Tensor
    value: Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    key_rows: Tensor | None = None
    value_rows: Tensor | None = None
    query_positions: Tensor | None = None
    key_positions: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    seeds: Tensor | None = None  # for dropout: [sequences, heads, 1, 1]

    @classmethod
    def from_arguments(cls, arguments: Sequence[Any]) -> AttentionCall:
        return cls(*arguments[: len(OPERANDS)], **named_settings(arguments[len(OPERANDS) :]))

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return count_rows(self.query), self.query.shape[-2], self.value.shape[-1]

    @property
    def accumulator(self) -> torch.dtype:
        return torch.promote_types(self.query.dtype, torch.float32)

    @property
    def entries(self) -> int:
        return count_rows(self.key) if self.key_rows is None else self.key_rows.shape[0]

    def inputs(self, with_bias: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """What the backward gives gradients for. An empty tensor stands in for no bias."""
        bias = self.bias if with_bias and self.bias is not None else self.query.new_empty(0)
        return self.query, self.key, self.value, bias

    @property
    def score_operands(self) -> dict[str, Tensor]:
        named = {"mask": self.mask, "bias": self.bias}
        return {name: tensor for name, tensor in named.items() if tensor is not None}


_OPERAND_FIELDS = [field for field in fields(AttentionCall) if field.name not in SETTINGS]
OPERANDS = tuple(field.name for field in _OPERAND_FIELDS)
# The arguments after the offsets, in their order.
CALL_DEFAULTS = {f.name: None for f in _OPERAND_FIELDS if f.default is None} | Scoring().settings
CALL_SCHEMA = ", ".join(
    [f"Tensor{'?' if field.default is None else ''} {field.name}" for field in _OPERAND_FIELDS]
    + [SCORING_SCHEMA]
)


def count_rows(tensor: Tensor) -> int:
    """Rows of a ``[rows, heads, width]`` tensor or a ``[pages, page, heads, width]`` pool."""
    return math.prod(tensor.shape[:-2])


def check_shapes(call: AttentionCall) -> None:
    """Reject what the shapes and dtypes prove wrong, without a guard on a symbolic size."""
    _check_heads(call.query, call.key, call.value)
    if not 0 <= call.dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, but got {call.dropout_p}")
    if call.softcap is not None and not 0 < call.softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, but got {call.softcap}")
    if call.window is not None and call.window < 0:
        raise ValueError(f"window must not be negative, but got {call.window}")

    for name in _TABLES:
        table = getattr(call, name)
        if table is not None and (table.dtype != torch.int64 or table.dim() != 1):
            raise TypeError(
                f"{name} must be a 1-D int64 tensor, but got {table.dim()}-D {table.dtype}"
            )
    sequences = call.query_offsets.shape[0] - 1
    if provably(sequences < 0) or provably(call.key_offsets.shape[0] != sequences + 1):
        raise ValueError(
            "query_offsets and key_offsets each need one more entry than there are sequences, "
            f"but they have {sequences + 1} and {call.key_offsets.shape[0]}"
        )
    for name, each, count in (
        ("query_positions", "query", count_rows(call.query)),
        ("key_positions", "key", call.entries),
        ("value_rows", "key", call.entries),
    ):
        table = getattr(call, name)
        if table is not None and provably(table.shape[0] != count):
            raise ValueError(
                f"{name} needs {count} entries, one for each {each}, but it has {table.shape[0]}"
            )
    keys, values = count_rows(call.key), count_rows(call.value)
    if call.value_rows is None and provably(keys != values):
        raise ValueError(f"key has {keys} rows, but value has {values}")

    if call.mask is not None and call.mask.dtype != torch.bool:
        raise TypeError(f"mask must be bool, but it is {call.mask.dtype}. Pass floats as bias.")
    if call.bias is not None and not call.bias.is_floating_point():
        raise TypeError(f"bias must be floating point, but it is {call.bias.dtype}")
    heads = call.query.shape[-2]
    if call.dropout_p and (call.seeds is None or provably(call.seeds.numel() != sequences * heads)):
        raise ValueError(f"dropout needs seeds of shape [{sequences}, {heads}, 1, 1]")
    for name, tensor in call.score_operands.items():
        sizes = zip(tensor.shape, (sequences, heads))
        if tensor.dim() != 4 or any(
            provably(got != 1) and provably(got != full) for got, full in sizes
        ):
            raise ValueError(
                f"{name} must have shape [{sequences} or 1, {heads} or 1, queries or 1, keys or 1]"
                f", but got {list(tensor.shape)}"
            )


def _check_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() not in (3, 4):
            raise ValueError(
                f"{name} must be [rows, heads, width] or [pages, page, heads, width], "
                f"but got shape {list(tensor.shape)}"
            )
        if tensor.dtype != query.dtype or not tensor.is_floating_point():
            raise TypeError(
                "query, key and value need one floating-point dtype, but got "
                f"{query.dtype}, {key.dtype} and {value.dtype}"
            )
        heads = tensor.shape[-2]
        if provably(heads == 0) or provably(query.shape[-2] % heads != 0):
            raise ValueError(
                f"{name} has {heads} heads, which must divide the query's {query.shape[-2]}"
            )
    if provably(query.shape[-1] != key.shape[-1]):
        raise ValueError(f"query heads are {query.shape[-1]} wide, but key heads {key.shape[-1]}")


def check_tables(call: AttentionCall) -> None:
    """Reject offsets, rows and positions that point outside their tensors."""
    sides = (
        ("query", call.query_offsets, count_rows(call.query), call.query_positions, 2),
        ("key", call.key_offsets, call.entries, call.key_positions, 3),
    )
    for side, offsets, count, positions, dim in sides:
        first, last = int(offsets[0]), int(offsets[-1])
        if first < 0 or last > count or bool((offsets[1:] < offsets[:-1]).any()):
            raise ValueError(
                f"{side}_offsets must never decrease and must lie between 0 and {count}, "
                f"but got {offsets}"
            )
        if first == last:
            continue
        for name, rows in (("key", call.key_rows), ("value", call.value_rows)):
            if side == "key" and rows is not None:
                size = count_rows(getattr(call, name))
                _check_range(f"{name}_rows", rows[first:last], size, f"rows of {name}")
        read = (offsets.diff() - 1).clamp(min=0) if positions is None else positions[first:last]
        for name, tensor in call.score_operands.items():
            if tensor.shape[dim] != 1:
                where = f"places in dimension {dim} of {name}"
                _check_range(f"{side}_positions", read, tensor.shape[dim], where)


def _check_range(name: str, indices: Tensor, size: int, where: str) -> None:
    low, high = int(indices.min()), int(indices.max())
    if low < 0 or high >= size:
        bad = low if low < 0 else high
        raise IndexError(f"index {bad} in {name} is out of range for the {size} {where}")
