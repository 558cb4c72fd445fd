"""Whether a graph runs as fast in the runner as under Inductor.

Both call the same libraries for products and attention. Inductor fuses the other ops, and so saves
the trips that their values make through memory. The runner saves the Python around each call.
Every cost here is in bytes of memory traffic that take as long.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from .._torch.graphs import arguments, schema, tensors_in
from .._torch.shapes import SizeGuess
from ..aten import MATMULS, SHAPE_ONLY, overloads
from ..ops.head_loss import HEAD_LOSS
from ..rewrite.effects import viewed_by, written_by
from ..rewrite.match import fake_value, is_tensor, nodes_in, operand, rank

aten, ragged = torch.ops.aten, torch.ops.ragged

_MULTIPLY_ADDS_PER_BYTE = 2
_DISPATCH = 15_000
_CALL_FROM_PYTHON = 75_000
_INDUCTORS_WRAPPERS = 300_000
# Inductor also chooses the memory layout of images.
_GAIN_ON_CONVOLUTIONS = 0.25
# The estimate is no finer than this, and Inductor's compile is not free.
_TOLERANCE = 0.05
# With a backward pass it takes minutes, which a smaller gain repays only after thousands of steps.
_TOLERANCE_IN_TRAINING = 0.25
# A graph that is traced on a small call may go on to serve large ones.
_LEAST_SYMBOLIC_SIZE = 32

_CONVOLUTIONS = frozenset(
    overloads("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding convolution")
)
# For each product, the operand whose last dimension is summed over.
_PRODUCTS = dict.fromkeys([*MATMULS, aten.linear.default, ragged._linear.default], 0)
_PRODUCTS |= dict.fromkeys((ragged._grouped_linear.default, ragged.linear.default), 0)
_PRODUCTS |= dict.fromkeys(overloads("addmm baddbmm"), 1)
_ATTENTIONS = (aten.scaled_dot_product_attention.default, ragged._attention.default)
# Inductor generates no code for these either.
_OTHER_LIBRARY_CALLS = frozenset(overloads("einsum nonzero sort sort.stable topk lstm.input"))


class Estimate(NamedTuple):
    inductor: float
    runner: float
    tolerance: float

    @property
    def favours_runner(self) -> bool:
        return self.runner <= self.inductor * (1 + self.tolerance)


def estimate(graph: Graph, has_backward: bool = False) -> Estimate:
    """For a graph that `lowering.prepare` has made."""
    guess = SizeGuess(_LEAST_SYMBOLIC_SIZE)
    shared, inductor, runner = 0.0, float(_INDUCTORS_WRAPPERS), 0.0
    for node in graph.nodes:
        if schema(node.target) is None or not tensors_in(fake_value(node)):
            continue
        if node.target is aten.nonzero.default:
            for symbol in node.meta.get("unbacked_bindings", ()):
                guess.assume(symbol, guess(fake_value(operand(node)).numel()))
        runner += _DISPATCH
        if _is_view(node):
            continue
        reads = [] if node.target in SHAPE_ONLY else list(filter(is_tensor, node.all_input_nodes))
        if _is_library_call(node):
            work = _multiply_adds(node, guess) / _MULTIPLY_ADDS_PER_BYTE
            shared += work + sum(_bytes(value, guess) for value in (node, *reads))
            inductor += _CALL_FROM_PYTHON
            if node.target in _CONVOLUTIONS and rank(node) == 4:
                runner += work * _GAIN_ON_CONVOLUTIONS
        else:
            runner += sum(_bytes(read, guess) for read in reads if _is_fusible(_base(read)))
            if _stays_in_a_loop(node):
                runner += _bytes(node, guess)
            else:
                shared += 2 * _bytes(node, guess)
    tolerance = _TOLERANCE_IN_TRAINING if has_backward else _TOLERANCE
    return Estimate(shared + inductor, shared + runner, tolerance)


def _is_view(node: Node) -> bool:
    return bool(viewed_by(node)) and not written_by(node)


def _is_library_call(node: Node) -> bool:
    if getattr(node.target, "namespace", "aten") not in ("aten", "prims"):
        return True
    tables = (_PRODUCTS, _ATTENTIONS, _CONVOLUTIONS, _OTHER_LIBRARY_CALLS)
    return any(node.target in table for table in tables)


def _is_fusible(node: Node) -> bool:
    return node.op == "call_function" and not _is_library_call(node)


def _base(node: Node) -> Node:
    while _is_view(node):
        node = viewed_by(node)[0]
    return node


def _stays_in_a_loop(node: Node) -> bool:
    """Whether Inductor need not store the value."""
    return all(_stays_in_a_loop(u) if _is_view(u) else _is_fusible(u) for u in node.users)


def _bytes(node: Node, guess: Callable[[Any], int]) -> int:
    def stored(tensor: torch.Tensor) -> int:
        sizes = [size for size, step in zip(tensor.shape, tensor.stride()) if guess(step)]
        return math.prod(map(guess, sizes)) * tensor.element_size()

    return sum(map(stored, tensors_in(fake_value(node))))


def _multiply_adds(node: Node, guess: Callable[[Any], int]) -> float:
    given = [fake_value(read) for read in nodes_in(node.args)]
    outputs = sum(guess(result.numel()) for result in tensors_in(fake_value(node)))
    if node.target in _PRODUCTS:
        gated = arguments(node).get("gated", False)
        return outputs * guess(given[_PRODUCTS[node.target]].shape[-1]) * (1 + gated)
    if node.target is HEAD_LOSS:
        return guess(given[0].numel()) * guess(given[1].shape[0])
    if node.target in _CONVOLUTIONS:
        return outputs * math.prod(map(guess, given[1].shape[1:]))
    if node.target is aten.scaled_dot_product_attention.default:
        return 2 * outputs * guess(given[1].shape[-2])
    if node.target in (ragged._attention.default, ragged.attention.default):
        _, key, _, _, offsets, *_ = given
        table: Any = arguments(node)["key_rows"]
        entries = math.prod(key.shape[:-2]) if table is None else fake_value(table).shape[0]
        return 2 * outputs * guess(entries) / max(guess(offsets.shape[0]) - 1, 1)
    return 0
