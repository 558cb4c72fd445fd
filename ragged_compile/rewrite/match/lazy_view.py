"""Views of a node that are not in the graph yet, so that those which cancel are never added."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile.aten import COPIES, RESHAPES
from ragged_compile.rewrite import Size, hint, provably
from ragged_compile.rewrite.match import (
    calls,
    data_users,
    fake_value,
    is_one,
    operand,
    permutation,
    same_sizes,
    shape,
    without_copies,
)

aten = torch.ops.aten


class Step(NamedTuple):
    op: Any
    arguments: tuple[Any, ...]
    shape: tuple[Size, ...]  # of its result


def run_steps(tensor: Tensor, steps: Sequence[Step]) -> Tensor:
    for step in steps:
        if step.op is not aten.reshape.default or not same_sizes(tensor.shape, step.shape):
            tensor = step.op(tensor, *step.arguments)
    return tensor


class View(NamedTuple):
    """As an input of a replacement, it arrives with a tensor for its source and can be built."""

    source: Any
    steps: tuple[Step, ...] = ()

    @staticmethod
    def of_result(sizes: Sequence[Size]) -> View:
        """Stands for a tensor that a replacement computes, and later gives to `run_steps`."""
        return View(None).then(lambda result: result, sizes=sizes)

    def build(self) -> Tensor:
        return run_steps(self.source, self.steps)

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.steps[-1].shape if self.steps else shape(self.source)

    @property
    def is_transposed(self) -> bool:
        """Whether the entries of a row lie apart in the example. For costs, never for legality."""
        dim = -1
        for step in reversed(self.steps):
            dim = step.arguments[0][dim] if step.op is aten.permute.default else -1
        return hint(self.shape[-1]) > 1 and hint(fake_value(self.source).stride(dim)) > 1

    def then(self, op: Any, *arguments: Any, sizes: Sequence[Size] | None = None) -> View:
        step = Step(op, arguments, self.shape if sizes is None else tuple(sizes))
        return View(self.source, (*self.steps, step))

    def reshape(self, sizes: Sequence[Size]) -> View:
        if same_sizes(self.shape, sizes):
            return self
        if self.steps and self.steps[-1].op is aten.reshape.default:
            return View(self.source, self.steps[:-1]).reshape(sizes)
        if not self.steps and (base := without_copies(self.source)) is not self.source:
            return View(base).reshape(sizes)
        if not self.steps and calls(self.source, RESHAPES):
            return View(operand(self.source)).reshape(sizes)
        return self.then(aten.reshape.default, list(sizes), sizes=sizes)

    def permute(self, order: Sequence[int]) -> View:
        if list(order) == sorted(order):
            return self
        if self.steps and self.steps[-1].op is aten.permute.default:
            (earlier,) = self.steps[-1].arguments
            return View(self.source, self.steps[:-1]).permute([earlier[dim] for dim in order])
        if not self.steps and (earlier := permutation(base := without_copies(self.source))):
            return View(operand(base)).permute([earlier[dim] for dim in order])
        return self.then(aten.permute.default, list(order), sizes=[self.shape[d] for d in order])

    def transpose(self) -> View:
        """Swap the last two dimensions."""
        *batch, rows, columns = range(len(self.shape))
        return self.permute([*batch, columns, rows])

    def expand(self, sizes: Sequence[Size]) -> View:
        if provably(math.prod(self.shape) == math.prod(sizes)):
            return self.reshape(sizes)
        return self.then(aten.expand.default, list(sizes), sizes=sizes)

    def regroup(self, batch: Sequence[Size], groups: Sequence[Size]) -> View:
        """From matrices that broadcast to ``batch``, to ones that broadcast to two ``groups``."""
        *own, rows, columns = (1,) * (len(batch) + 2 - len(self.shape)) + self.shape
        cuts = range(len(batch) + 1)
        cut = next((cut for cut in cuts if provably(math.prod(batch[:cut]) == groups[0])), None)
        if all(map(is_one, own)):
            groups = (1, 1)
        elif cut is None:
            own = list(batch)
        else:
            parts = (slice(cut), slice(cut, None))
            kept = [own[part] if all(map(is_one, own[part])) else batch[part] for part in parts]
            own = [*kept[0], *kept[1]]
            groups = [full if not all(map(is_one, k)) else 1 for full, k in zip(groups, kept)]
        return self.expand([*own, rows, columns]).reshape([*groups, rows, columns])


def with_later_views(node: Node, result: View) -> tuple[Node, tuple[Step, ...]]:
    """Extend ``result``, which stands for ``node``, over the views that make it contiguous.

    Attention leaves its heads side by side, which is what the usual transpose and copy are for.
    """
    best = (node, result.steps)
    while len(found := data_users(node)) == 1:
        node = found[0]
        if order := permutation(node):
            result = result.permute(order)
        elif calls(node, RESHAPES):
            result = result.reshape(shape(node))
        elif not calls(node, COPIES):
            break
        if provably_contiguous(node):
            best = (node, result.steps)
    return best


def provably_contiguous(node: Node) -> bool:
    expected: Size = 1
    for size, stride in zip(reversed(shape(node)), reversed(fake_value(node).stride())):
        if not (is_one(size) or provably(stride == expected)):
            return False
        expected = expected * size
    return True
