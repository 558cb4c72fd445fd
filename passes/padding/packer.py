"""Rewrite the graph so that each region runs on its rows alone."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ragged_compile import ops
from ragged_compile.aten import RESHAPES, overloads
from ragged_compile.rewrite import Editor, arguments
from ragged_compile.rewrite.effects import viewed_by
from ragged_compile.rewrite.match import needs_grad, operand, rank
from ragged_compile.rewrite.match.attention import Attention
from ragged_compile.rewrite.replace import align, with_strides_of

from . import pack_ops as build
from .axes import attention_layout
from .hoisting import is_costly
from .layouts import Layout, sizes
from .liveness import Analysis, Region
from .pack_ops import Rows
from .partial_reads import label_layout, label_sizes
from .row_maps import LOSSES, NO_REDUCTION, PRODUCTS, Rule, broadcasts
from .row_sets import RegionRows

aten = torch.ops.aten

# Torch's formulas for these ask whether there are rows, which a graph cannot know. So they run
# padded, on zeros, at which they and their gradients are finite.
_ASK_FOR_ROWS = frozenset(overloads("logsumexp log_sigmoid"))
_BACKWARD_ASKS = frozenset(overloads("cumsum cumprod prod.dim_int"))


class Packer:
    def __init__(self, editor: Editor, analysis: Analysis) -> None:
        self.editor, self.analysis = editor, analysis
        self.grids, self.regions = analysis.grids, analysis.regions
        self.rows = RegionRows(editor, analysis)
        self.packed: dict[Node, tuple[Node, Rows]] = {}
        # Padded values whose unread rows are wrong. Only ops that are finite at zero may run on
        # them, since any other could make a NaN that a mask would not remove.
        self.partial: set[Node] = set()
        self.saved: dict[Region, Counter[str]] = {}
        self.first: dict[Region, Node] = {}
        self._padded: dict[Node, Node] = {}
        self._gathered: dict[tuple[Any, ...], Node] = {}
        self._worthwhile = {region for node, region in self.regions.items() if is_costly(node)}

    def run(self) -> None:
        # Masks move up the graph on the way, but never one that reads a packed value.
        nodes = list(self.editor.graph.nodes)
        replaced = []
        for node in nodes:
            with self.editor.before(node):
                if self._rewrite(node):
                    replaced.append(node)
                    continue
                for given in node.all_input_nodes:
                    if given in self.packed or given in self._padded:
                        node.replace_input_with(given, self._as_padded(given))
        for node in reversed(replaced):
            self.editor.graph.erase_node(node)

    def _rewrite(self, node: Node) -> bool:
        if node in self.grids.attention:
            return self._rewrite_attention(node, self.grids.attention[node])
        if node.target is operator.getitem and operand(node) in self.packed:
            results, rows = self.packed[operand(node)]
            self.packed[node] = self.editor.emit(operator.getitem, results, node.args[1]), rows
            return True
        region, rule = self.regions.get(node), self.grids.rules.get(node)
        if region is None and node.target in LOSSES:
            return self._rewrite_loss(node)
        if region is None:
            return False
        follows = any(
            given in self.packed or given in self.partial for given in node.all_input_nodes
        )
        starts = is_costly(node) or (
            node.target is aten.embedding.default and region in self._worthwhile
        )
        if node in self.analysis.masks.early or not (follows or starts):
            return False
        if rule is None or not self._can_pack(node, rule):
            if follows:
                self.partial.add(node)
            return False

        rows, layout = self.rows.of(region, node), self.grids.layouts[node]
        shape = list(layout.packed_sizes(sizes(node), rows.count))

        def convert(given: Node) -> Node:
            if given not in rule.operands or rule.is_shared(given, layout):
                return self._as_padded(given)
            if own := rule.backward(node, given, layout):
                return self._as_packed(given, own, rows)
            return self._as_packed_broadcast(given, node, rows)

        if node.target in RESHAPES:
            result = self.editor.emit(aten.reshape.default, convert(operand(node)), shape)
        elif node.target is aten.expand.default:
            result = self.editor.emit(aten.expand.default, convert(operand(node)), shape)
        elif node.target in LOSSES:
            result = self._emit_loss(node, convert)
        else:
            args, kwargs = map_arg((node.args, node.kwargs), convert)
            result = self.editor.emit(node.target, *args, **kwargs)  # type: ignore[arg-type]
        self._record(node, result, rows)
        return True

    def _can_pack(self, node: Node, rule: Rule) -> bool:
        layout = self.grids.layouts[node]
        if node.target is operator.getitem or rule.mixed & layout.dims:
            return False
        if node.target in _ASK_FOR_ROWS or (node.target in _BACKWARD_ASKS and needs_grad(node)):
            return False
        # Views that are returned must share their memory as they did.
        if (
            viewed_by(node)
            and self.editor.effects.escapes(node)
            and node.target is not aten.contiguous.default
        ):
            return False
        if not any(rule.backward(node, given, layout) for given in rule.operands):
            return broadcasts(node)
        return broadcasts(node) or all(
            rule.backward(node, given, layout)
            or (node.target in PRODUCTS and rule.is_shared(given, layout))
            for given in rule.operands
        )

    def _record(self, node: Node, result: Node, rows: Rows) -> None:
        """Check the packed value against the padded one that it stands for."""
        layout = self.grids.layouts[node]
        old, new = node.meta["val"], result.meta["val"]
        if isinstance(old, Tensor):
            assert old.dtype == new.dtype and len(sizes(node)) == rank(result), node
            wanted = layout.packed_sizes(sizes(node), rows.count)
            assert sizes(result)[layout.length.dim] == wanted[layout.length.dim], node
        self.packed[node] = result, rows
        if is_costly(node):
            self._count(self.regions[node], node)

    def _count(self, region: Region, node: Node) -> None:
        self.first.setdefault(region, node)
        kind = "attention call" if node in self.grids.attention else "matrix product"
        self.saved.setdefault(region, Counter())[kind] += 1

    def _as_padded(self, node: Node) -> Node:
        if node in self.packed and node not in self._padded:
            (packed, rows), layout = self.packed[node], self.grids.layouts[node]
            if rows.keep is None and not self.editor.effects.escapes(node):
                padded = build.repeat_row(self.editor, packed, layout, sizes(node), rows)
            else:
                padded = build.unpack(self.editor, packed, layout, sizes(node), rows)
                padded = with_strides_of(self.editor, padded, node)
            self._padded[node] = padded
        return self._padded.get(node, node)

    def _as_packed(self, node: Node, layout: Layout, rows: Rows) -> Node:
        key = (node, layout, rows)
        if key in self._gathered:
            return self._gathered[key]
        if node in self.packed and self.grids.layouts[node] == layout:
            result, own = self.packed[node]
            if own is not rows and rows.keep is None:
                result = build.repack(self.editor, result, layout, sizes(node), own, rows)
            elif own is not rows:
                result = build.pack(self.editor, self._as_padded(node), layout, rows)
        else:
            result = build.pack(self.editor, self._as_padded(node), layout, rows)
        if self.editor.effects.is_stable(node):
            self._gathered[key] = result
        return result

    def _as_packed_broadcast(self, given: Node, node: Node, rows: Rows) -> Node:
        """An operand that has the batch or the length, but not both, is repeated for each row."""
        layout, full = self.grids.layouts[node], sizes(node)
        own = (*[1] * (len(full) - rank(given)), *sizes(given))
        shape = tuple(full[dim] if dim in layout.dims else size for dim, size in enumerate(own))
        key = (given, layout, shape, rows)
        if key not in self._gathered or not self.editor.effects.is_stable(given):
            wide = self.editor.emit(aten.expand.default, self._as_padded(given), list(shape))
            self._gathered[key] = build.pack(self.editor, wide, layout, rows)
        return self._gathered[key]

    def _rewrite_loss(self, node: Node) -> bool:
        """Rows with an ignored label add nothing to a loss, so it can take the packed scores."""
        named = arguments(node)
        scores, labels = named["self"], named["target"]
        if scores not in self.packed:
            return False
        (packed, rows), layout = self.packed[scores], label_layout(self.grids.layouts[scores])
        assert layout is not None
        shape = label_sizes(scores)
        packed_labels = build.pack(self.editor, self._as_padded(labels), layout, rows, shape)
        given = {scores: packed, labels: packed_labels}
        loss = self._emit_loss(node, lambda read: given.get(read, read))
        if named["reduction"] == NO_REDUCTION:
            loss = build.unpack(self.editor, loss, layout, shape, rows)
        self._padded[node] = align(self.editor, loss, node)
        return True

    def _emit_loss(self, node: Node, convert: Callable[[Node], Node]) -> Node:
        """As ``[rows, classes]``: at any higher rank, torch asks whether there are rows."""
        op: Any = node.target

        def flat(args: list[Any], kwargs: dict[str, Any]) -> Tensor:
            scores, labels, *others = args
            loss = op(scores.movedim(1, -1).flatten(0, -2), labels.flatten(), *others, **kwargs)
            return loss.reshape(labels.shape) if loss.dim() else loss

        return self.editor.trace(flat, *map_arg((node.args, node.kwargs), convert))

    def _rewrite_attention(self, node: Node, call: Attention) -> bool:
        region = self.regions.get(node)
        with_keys = next((given for given in (call.key, call.value) if given in self.packed), None)
        if region is None and with_keys is None:
            return False
        query_rows = self.rows.of(region, node) if region else None
        key_rows = self.packed[with_keys][1] if with_keys else None
        if key_rows is not None and call.key in self.regions and call.value in self.regions:
            key_rows = self.rows.of(self.regions[call.key], node)
        elif key_rows is not None:
            key_rows = None

        def side(given: Node, rows: Rows | None) -> Node:
            layout = attention_layout(given)
            return (
                self._as_packed(given, layout, rows) if rows and layout else self._as_padded(given)
            )

        def over_scores(given: Node) -> Node:
            is_early = given in self.analysis.masks.early
            given = (
                build.without_repeats(self.editor, given) if is_early else self._as_padded(given)
            )
            return self.editor.safe_to_save(given) if needs_grad(node) else given

        def attend(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
            return _attend(call, query, key, value, *others)

        result = self.editor.trace(
            attend,
            side(call.query, query_rows),
            side(call.key, key_rows),
            side(call.value, key_rows),
            *(rows and (rows.offsets, rows.position) for rows in (query_rows, key_rows)),
            *(scores and over_scores(scores) for scores in (call.mask, call.bias)),
        )
        if query_rows is None:
            self._padded[node] = align(self.editor, result, node)
            self._count(self.regions[with_keys], node)  # type: ignore[index]
        else:
            self._record(node, result, query_rows)
        return True


def _attend(
    call: Attention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_rows: tuple[Tensor, Tensor] | None,
    key_rows: tuple[Tensor, Tensor] | None,
    mask: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """Operands come as ``[batch, heads, length, width]``, and a padded one is read as a pool."""
    given_rank = query.dim()
    query, key, value = (
        (x if given_rank == 4 else x[:, None]).transpose(1, 2) for x in (query, key, value)
    )

    def every_row(x: Tensor) -> tuple[Tensor, None]:
        return torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1], None

    query_offsets, query_positions = query_rows or every_row(query)
    key_offsets, key_positions = key_rows or every_row(key)
    output = ops.attention(
        query[0] if query_rows else query,
        key[0] if key_rows else key,
        value[0] if key_rows else value,
        query_offsets,
        key_offsets,
        query_positions=query_positions,
        key_positions=key_positions,
        mask=None if mask is None else build.over_heads(mask, given_rank),
        bias=None if bias is None else build.over_heads(bias, given_rank),
        **call.settings,
    )
    output = (output[None] if query_rows else output.unflatten(0, query.shape[:2])).transpose(1, 2)
    return output if given_rank == 4 else output[:, 0]
