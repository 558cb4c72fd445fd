"""Whether a graph rounds a sequence's values in the same way in any batch.

This is about the order of sums and the choice of code alone. That no sequence reads another, or its
own padding, is proven in hf/independence.py. A batch has up to `program.MOST_SEQUENCES`.
"""

from __future__ import annotations

import math
import operator
import sys
from typing import Any

import torch
from torch.fx import Graph, Node

from .._torch.graphs import arguments, tensors_in
from .._torch.shapes import expression, symbols_in
from ..aten import CASTS, COPIES, MASKED_FILLS, MATMULS, SHAPE_ONLY, WHERES, overloads
from ..kernels.build import has_bf16_matrix_unit
from ..ops import layer_marks
from ..rewrite.match import fake_value, is_one, op_name, operand, shape

aten, ragged = torch.ops.aten, torch.ops.ragged

_MOVES = """cat stack pad constant_pad_nd index.Tensor index_select index_copy index_copy_ gather
    embedding copy_ arange arange.start full zeros ones scalar_tensor repeat amax amin max.dim"""
# Torch computes the last elements of a run with scalar code, which agrees only for these.
_EXACT = """neg abs sqrt rsqrt reciprocal relu clamp clamp_min clamp_max maximum minimum
    mul.Tensor mul.Scalar div.Tensor div.Scalar eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar
    ge.Scalar eq.Tensor ne.Tensor cos sin tanh exp log"""
_ALWAYS = {*overloads(f"{_MOVES} {_EXACT}"), *CASTS, *COPIES, *MASKED_FILLS, *SHAPE_ONLY, *WHERES}
_ALWAYS |= {operator.getitem, layer_marks.ENTER, layer_marks.LEAVE, layer_marks.REPEAT}
_ALWAYS |= {
    getattr(ragged, name).default for name in "_norm _rotary _pooled_sum _equal_rows".split()
}
_SUMS = overloads("add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Scalar")
_ALONG_A_ROW = overloads("sum.dim_IntList mean.dim linalg_vector_norm softmax.int")
_WIDEST_ROW = 32768  # torch may share a wider one among its threads


def op_that_varies(graph: Graph) -> str | None:
    """The first op whose rounding may depend on the batch, in a graph that is ready to run."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    batch = {_sequences_of_a_step(node) for node in calls} - {None}
    return next((op_name(node) for node in calls if not _is_invariant(node, batch)), None)


def _sequences_of_a_step(node: Node) -> Any:
    """Their number, if this is attention with one query for each."""
    sizes = shape(operand(node)) if node.target is ragged._attention.default else ()
    return expression(sizes[0]) if len(sizes) == 4 and is_one(sizes[1]) else None


def _is_invariant(node: Node, batch: set[Any]) -> bool:
    tensors = tensors_in([fake_value(value) for value in (node, *node.all_input_nodes)])
    if node.target in _ALWAYS or getattr(node.target, "is_view", False):
        return True
    is_exact = not any(x.is_floating_point() or x.is_complex() for x in tensors)
    if is_exact or not any(symbols_in(x.numel()) for x in tensors):
        return True
    if node.target in _SUMS:
        return arguments(node)["alpha"] == 1
    if node.target in (aten.index_put_.default, aten.index_put.default):
        return not arguments(node)["accumulate"]
    if node.target in MATMULS:  # An outer product, as of rotary angles, sums nothing.
        return is_one(shape(operand(node))[-1])
    if node.target is aten.pow.Tensor_Scalar:
        return arguments(node)["exponent"] == 2
    if node.target in _ALONG_A_ROW:
        x, dims = fake_value(operand(node)), arguments(node)["dim"]
        is_last = dims in (-1, x.dim() - 1, [-1], [x.dim() - 1]) and is_one(x.stride(-1))
        return is_last and isinstance(x.shape[-1], int) and x.shape[-1] < _WIDEST_ROW
    if node.target is ragged._linear.default:
        return _has_one_order(node, batch)
    if node.target is ragged._attention.default:
        # kernels/cpu/attention/plan.h says which calls it sums in one order.
        named = arguments(node)
        is_step = _sequences_of_a_step(node) is not None
        hides_keys = named["mask"] is not None and named["fill"] == -torch.inf
        return named["key_positions"] is not None or (is_step and hides_keys)
    return False


def _has_one_order(linear: Node, batch: set[Any]) -> bool:
    """The kernel has one for few rows, and one for a prepacked weight. Torch's library has none."""
    x, (*_, is_frozen, precision) = fake_value(operand(linear)), arguments(linear).values()
    is_bf16 = precision == "bfloat16" or x.dtype == torch.bfloat16
    has_library = sys.platform == "darwin" or (is_bf16 and has_bf16_matrix_unit())
    has_a_row_each = expression(math.prod(x.shape[:-1])) in batch
    return has_a_row_each or precision in ("int8", "int4") or (is_frozen and not has_library)
