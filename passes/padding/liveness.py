"""Walk back from the outputs to find which rows of each value are read."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch.fx import Node

from ragged_compile._torch.graphs import tensors_in
from ragged_compile.aten import overloads
from ragged_compile.rewrite import Editor, Refusal
from ragged_compile.rewrite.match import fake_value, op_name, rank
from ragged_compile.rewrite.match.attention import Attention

from .axes import Grids, attention_layout, slices_length
from .hoisting import Masks
from .layouts import Layout, sizes
from .partial_reads import rows_read, score_terms, visible_keys
from .selectors import Atom, Keys, Need, Position, Sliced

aten = torch.ops.aten

_READ_ONLY_THE_SHAPE = frozenset(
    overloads("sym_size.int sym_numel new_zeros new_ones new_full zeros_like ones_like full_like")
)

# A value read in this many different ways is, in practice, read whole: by a loop over time, say.
_MOST_ATOMS = 16

_RETURNED = Refusal(
    "padded positions are returned, so they are computed",
    'Return only what you read, such as the pooled value, or pass padding="ignore" with '
    "fullgraph=True if you never read outputs at masked positions.",
)
_MASK_FIRST = (
    'Mask the value before this op. padding="ignore" spares only positions that are returned, '
    "and keeps what the model reads exact."
)


@dataclass(eq=False)
class Region:
    """Connected values that are all packed on one set of rows, the union of what each needs."""

    need: Need = field(default_factory=dict)
    members: list[Node] = field(default_factory=list)

    @property
    def position(self) -> Position | None:
        """The one row that is kept of each sequence, if that is all."""
        (first, *others) = self.need
        return first if isinstance(first, Position) and not others else None


class Analysis:
    """``regions`` has each value of which only some rows are read. All others are read whole."""

    def __init__(self, editor: Editor) -> None:
        self.masks = Masks(editor)
        self.grids = Grids(editor, self.masks)
        self.keys: dict[Node, Keys] = {}  # for each attention call that hides keys
        self.reasons: list[tuple[Node, Node, Refusal]] = []  # reader, value read whole, why
        self.score_sums: set[Node] = set()
        self.masked: set[Node] = set()  # the origins of the grids that some mask applies to
        self._needs: dict[Node, Need] = {}
        self._whole: set[Node] = set()
        self._links: list[tuple[Node, Node]] = []
        for node in reversed(editor.graph.nodes):
            if node not in self.score_sums and node.target not in _READ_ONLY_THE_SHAPE:
                self._visit(node)
        self.regions = self._group()

    def _need_of(self, node: Node) -> Need | None:
        need = self._needs.get(node)
        return None if node in self._whole or not need or len(need) > _MOST_ATOMS else need

    def _read(self, operand: Node, *atoms: Atom) -> None:
        self._needs.setdefault(operand, {}).update(dict.fromkeys(atoms))
        if not all(isinstance(atom, Position) for atom in atoms):
            self.masked.add(self.grids.origin[operand])

    def _read_whole(self, reader: Node, operand: Node, why: Refusal | None = None) -> None:
        self._whole.add(operand)
        if why is not None and operand in self.grids.layouts:
            self.reasons.append((reader, operand, why))

    def _visit(self, node: Node) -> None:
        need, carried = self._need_of(node), self.grids.carried(node)
        operands = [given for given in node.all_input_nodes if tensors_in(fake_value(given))]
        if node in self.grids.attention:
            self._visit_attention(node, self.grids.attention[node], need if carried else None)
            return
        layout, rule = self.grids.layouts.get(node), self.grids.rules.get(node)
        sliced = [given for given in operands if self._is_sliced(node, given)]
        if need and not sliced and not (rule and layout and not rule.mixed & layout.dims):
            need = None
            self._whole.add(node)
        for given in operands:
            own = self.grids.layouts.get(given)
            if need and given in carried:
                self._read(given, *need)
                self._links.append((node, given))
            elif need and given in sliced:
                self._read(given, Sliced(node))
            elif own and (atom := rows_read(node, given, own, self.masks)):
                self._read(given, atom)
            else:
                self._read_whole(
                    node, given, None if given in carried + sliced else self._why(node)
                )

    def _is_sliced(self, node: Node, operand: Node) -> bool:
        outer, inner = self.grids.layouts.get(operand), self.grids.layouts.get(node)
        if outer is None or inner is None or not slices_length(node, outer):
            return False
        whole_length = inner.length.size == sizes(node)[inner.length.dim]
        known = all(size in self.masks.early for size in node.all_input_nodes[1:])
        return (
            known
            and whole_length
            and (inner.batch, inner.length.dim) == (outer.batch, outer.length.dim)
        )

    def _why(self, reader: Node) -> Refusal:
        if reader.op == "output":
            return _RETURNED
        reads = Refusal(f"{op_name(reader)} reads padded positions", _MASK_FIRST)
        return self.grids.refusals.get(reader, reads)

    def _visit_attention(self, node: Node, call: Attention, need: Need | None) -> None:
        grids = self.grids
        if need:
            self._read(call.query, *need)
            self._links.append((node, call.query))
        else:
            self._whole.update((node, call.query))

        pair, keys, why = (call.key, call.value), None, None
        try:
            keys = visible_keys(node, call, self.masks)
        except Refusal as refusal:
            why = refusal
        if any(grids.layouts.get(given) != attention_layout(given) for given in pair):
            keys = None
        if keys and call.key not in grids.layouts:
            keys = None
        if (keys and not keys.is_causal_only) or (why and why.way_out and call.key in grids.origin):
            self.masked.add(grids.origin[call.key])
        if keys and not self._pays(call, keys, need):
            keys = None
        for given in pair:
            if keys:
                self._read(given, keys)
            else:
                self._read_whole(node, given, why)
        if keys:
            self.keys[node] = keys
            self._links.append(pair)
        if call.mask is not None:
            self._whole.add(call.mask)
        if call.bias is not None:
            key_need: Need | None = {keys: None} if keys else None
            sides = [(need, -2, call.query), (key_need, -1, call.key)]
            wanted = {
                Layout.along(sizes(call.bias), 0, rank(call.bias) + dim): (atoms, source)
                for atoms, dim, source in sides
                if atoms
                and sizes(call.bias)[:1] == sizes(node)[:1]
                and rank(call.bias) == rank(node)
            }
            self._visit_bias(call.bias, {k: v for k, v in wanted.items() if k is not None})

    def _pays(self, call: Attention, keys: Keys, need: Need | None) -> bool:
        origin = self.grids.origin
        if origin.get(call.query) is not origin[call.key]:
            return not keys.is_causal_only
        # Packing the keys alone would split the merged projection to save little.
        if need is None:
            return False
        at_fixed_place = any(isinstance(a, Position) and isinstance(a.index, int) for a in need)
        return not (keys.is_causal_only and at_fixed_place)

    def _visit_bias(self, term: Node, wanted: dict[Layout, tuple[Need, Node]]) -> None:
        """A term computed from the queries or from the keys is read only where those are."""
        rule = self.grids.rules.get(term)
        parts = score_terms(term)
        if rule and parts and len(term.users) == 1 and term not in self.masks.early:
            self.score_sums.add(term)
            for part in parts:
                moved = {rule.backward(term, part, layout): side for layout, side in wanted.items()}
                self._visit_bias(part, {k: v for k, v in moved.items() if k is not None})
        elif term not in self.masks.early and self.grids.layouts.get(term) in wanted:
            need, source = wanted[self.grids.layouts[term]]
            self._read(term, *need)
            self._links.append((term, source))
        else:
            self._whole.add(term)

    def _group(self) -> dict[Node, Region]:
        regions = {
            node: Region(dict(need), [node])
            for node in self._needs
            if (need := self._need_of(node))
        }
        narrow = {node: region.position for node, region in regions.items()}
        for first, second in self._links:
            if first not in regions or second not in regions or narrow[first] != narrow[second]:
                continue
            small, large = sorted((regions[first], regions[second]), key=lambda r: len(r.members))
            if small is not large:
                large.need.update(small.need)
                large.members += small.members
                regions.update(dict.fromkeys(small.members, large))
        return regions
