"""Align a replacement with the value that it replaces, and splice it in."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .._torch.graphs import is_erased
from .._torch.shapes import hint, provably
from .editor import Editor
from .effects import is_random, viewed_by, written_by
from .match import fake_value, is_one, is_tensor, name_of, needs_grad, nodes_in, same_sizes, shape
from .remarks import Refusal

aten = torch.ops.aten


class Mismatch(AssertionError):
    """A replacement cannot stand for the old value, which is a bug in the pass."""


@dataclass(frozen=True)
class Replacement:
    """``function(*inputs)`` gives the matched node's value, or one for each of ``outputs``."""

    function: Callable[..., Any]
    inputs: Sequence[Any]
    message: str
    outputs: Sequence[Node] = ()


Rewrite = Callable[[Node], Replacement | None]


def apply(editor: Editor, rewrite: Rewrite, *, backwards: bool = False) -> None:
    """Offer each call in the graph to ``rewrite``, and record what comes of it."""
    nodes = [node for node in editor.graph.nodes if node.op == "call_function"]
    for node in reversed(nodes) if backwards else nodes:
        if is_erased(node):
            continue
        try:
            replacement = rewrite(node)
            if replacement is not None:
                splice(editor, replacement, replacement.outputs or [node])
                editor.fired(node, replacement.message)
        except Refusal as refusal:
            editor.refused(node, refusal)


def splice(editor: Editor, replacement: Replacement, outputs: Sequence[Node]) -> None:
    """Replace ``outputs``, or raise a refusal before anything has changed."""
    inputs = nodes_in(replacement.inputs)
    anchor = min(outputs)
    if inputs and not max(inputs) < anchor:
        anchor = max(inputs).next
        if any(user < anchor for old in outputs for user in old.users if user not in outputs):
            raise Refusal("a result is read before all the inputs of its replacement exist")
    _check_region(editor, set(inputs), outputs, anchor)

    with editor.before(anchor):
        given: Any = replacement.inputs
        if any(map(needs_grad, outputs)):
            safe = {node: editor.safe_to_save(node) for node in dict.fromkeys(inputs)}
            given = map_arg(given, safe.__getitem__)
        results = editor.trace(replacement.function, *given)
        results = results if isinstance(results, tuple | list) else [results]
        if len(results) != len(outputs):
            raise Mismatch(f"{len(results)} results cannot replace {len(outputs)} values")
        aligned = [align(editor, new, old) for old, new in zip(outputs, results)]
    for old, new in zip(outputs, aligned):
        editor.redirect(old, new, old.users)
    editor.erase_unread(*outputs)


def _check_region(editor: Editor, inputs: set[Node], outputs: Sequence[Node], anchor: Node) -> None:
    """The replacement reads everything at ``anchor``, so no write may lie in between."""
    effects = editor.effects
    region, pending = set(outputs), list(outputs)
    while pending:
        user = pending.pop()
        if written_by(user):
            raise Refusal(f"{user.name} edits a value in place")
        for read in filter(is_tensor, user.all_input_nodes):
            if read in inputs or read.op != "call_function":
                write = effects.write_between(read, *sorted((user, anchor)))
            else:
                write = effects.write_between(read, read, max(outputs))
                if read not in region and user.target is not aten.sym_size.int:
                    region.add(read)
                    pending.append(read)
            if write is not None:
                raise Refusal(f"{write.name} edits {name_of(read)} in place on the way")
    for node in region:
        if is_random(node) and node not in outputs and not region.issuperset(node.users):
            raise Refusal(f"the random values of {node.name} are also read elsewhere")
    for old in filter(is_tensor, outputs):
        if effects.is_addressed(old):
            raise Refusal("as_strided reads the result's memory by its address")
        if effects.escapes(old) or not effects.is_stable(old):
            base = old
            while bases := viewed_by(base):
                base = bases[0]
                if base in inputs or base.op != "call_function" or len(base.users) > 1:
                    raise Refusal(f"the result shares memory with {name_of(base)}")


def is_lossless(source: torch.dtype, target: torch.dtype) -> bool:
    if source in (target, torch.bool):
        return True
    if torch.promote_types(source, target) != target:
        return False
    if source.is_floating_point or source.is_complex or not target.is_floating_point:
        return not target.is_complex or source.is_floating_point or source.is_complex
    return torch.iinfo(source).bits <= 1 - math.log2(torch.finfo(target).eps)


def align(editor: Editor, new: Any, old: Node, *, may_repeat: bool = False) -> Any:
    """Give ``new`` the rank, shape, dtype and strides of ``old``, and memory of its own.

    With ``may_repeat``, an expanded value keeps its strides unless its memory is observed.
    """
    wanted = fake_value(old)
    if not isinstance(wanted, torch.Tensor):
        if is_tensor(new):
            raise Mismatch(f"a tensor cannot replace the number {old.name}")
        return new
    if not is_tensor(new):
        number = fake_value(new) if isinstance(new, Node) else new
        if isinstance(number, float | torch.SymFloat) and not wanted.is_floating_point():
            raise Mismatch(f"a float cannot replace {old.name}, which is {wanted.dtype}")
        new = editor.emit(aten.full.default, [], new, dtype=wanted.dtype, device=wanted.device)

    if not same_sizes(shape(new), shape(old)):
        kept = [[size for size in shape(node) if not is_one(size)] for node in (new, old)]
        if not same_sizes(*kept):
            raise Mismatch(f"shape {list(shape(new))} cannot replace {list(shape(old))}")
        new = editor.emit(aten.reshape.default, new, list(shape(old)))
    if fake_value(new).device != wanted.device:
        raise Mismatch(f"a value on {fake_value(new).device} cannot replace one on {wanted.device}")
    if fake_value(new).dtype != wanted.dtype:
        if not is_lossless(fake_value(new).dtype, wanted.dtype):
            raise Mismatch(f"casting {fake_value(new).dtype} to {wanted.dtype} could lose values")
        new = editor.emit(aten.to.dtype, new, wanted.dtype)

    effects = editor.effects
    observed = effects.escapes(old) or not effects.is_stable(old)
    shared = effects.is_input(new) or effects.escapes(new) or _has_other_users(editor, new)
    must_copy = (observed and shared) or not effects.is_stable(new)
    # The op that made it may have saved it for the backward pass, which refuses an edited value.
    must_copy = must_copy or (needs_grad(old) and not effects.is_stable(old))
    if observed or not may_repeat:
        new = with_strides_of(editor, new, old, copy=must_copy and not effects.may_alias(new, old))
    effects.merge(old, new)
    return new


def _has_other_users(editor: Editor, node: Node) -> bool:
    """Whether anything reads the node's memory, other than the views that lead to the node."""
    aliases = editor.effects.aliases(node)
    return any(user not in aliases for alias in aliases for user in alias.users)


def with_strides_of(editor: Editor, new: Node, old: Node, *, copy: bool = False) -> Node:
    """Lay ``new`` out in the order of ``old``, since strides carry on to the graph's outputs."""
    wanted, found = fake_value(old), fake_value(new)
    dims = [dim for dim, size in enumerate(wanted.shape) if not is_one(size)]
    if not copy and all(provably(wanted.stride(dim) == found.stride(dim)) for dim in dims):
        return new
    order = sorted(range(wanted.dim()), key=lambda dim: -hint(wanted.stride(dim)))
    if order == sorted(order):
        # Gaps between the rows show only to whoever gets, or writes to, this very memory.
        steps = [hint(found.stride(dim)) for dim in dims]
        hidden = not (copy or editor.effects.escapes(old) or editor.effects.writes(old))
        if hidden and 0 not in steps and steps == sorted(steps, reverse=True):
            return new
        return editor.emit(aten.clone.default, new, memory_format=torch.contiguous_format)
    new = editor.emit(aten.permute.default, new, order)
    new = editor.emit(aten.clone.default, new, memory_format=torch.contiguous_format)
    return editor.emit(aten.permute.default, new, [order.index(dim) for dim in range(len(order))])
