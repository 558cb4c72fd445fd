"""Bring a freshly traced graph into the one form that the passes expect.

Afterwards no node switches the grad mode, each node knows its autocast state, the casts around
matrix products are explicit, and writes that nothing can observe are gone.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ragged_compile._torch import graphs
from ragged_compile._torch.graphs import (
    ENTER_AUTOCAST,
    EXIT_AUTOCAST,
    SET_GRAD_ENABLED,
    arguments,
    real_tensors,
    schema,
)
from ragged_compile._torch.shapes import provably
from ragged_compile._torch.subclasses import guard_or_false
from ragged_compile.aten import CASTS, MATMULS, RESHAPES, SHAPE_ONLY, WHERES, overloads
from ragged_compile.aten.rowwise import is_pointwise
from ragged_compile.options import Options
from ragged_compile.rewrite.cleanup import dce_and_cse
from ragged_compile.rewrite.editor import Editor, flows_gradient
from ragged_compile.rewrite.effects import Effects, may_overlap, viewed_by, written_by
from ragged_compile.rewrite.match import (
    calls,
    fake_value,
    fill_value,
    is_tensor,
    operand,
    same_sizes,
    shape,
)
from ragged_compile.rewrite.match.attention import SDPA
from ragged_compile.rewrite.opaque import Opaque
from ragged_compile.rewrite.remarks import Refusal
from ragged_compile.rewrite.replace import with_strides_of

from .decompositions import decompose_join, decomposition_of

aten = torch.ops.aten

_LOWERED_BY_AUTOCAST = MATMULS | frozenset(
    overloads("linear addmm baddbmm scaled_dot_product_attention")
)
# With a result of its operand's shape, the first kind is that operand, and the second may be.
_ONLY_VIEWS = RESHAPES | frozenset(overloads("alias expand slice.Tensor narrow"))
_RESULTS_APART = frozenset(overloads("topk sort sort.stable max.dim min.dim"))
_MAY_DO_NOTHING = CASTS | frozenset(overloads("contiguous dropout"))


def normalize(module: GraphModule, options: Options) -> None:
    graph = module.graph
    _mark_autocast(graph)
    _mark_gradients(graph)
    _equate_key_counts(graph)
    editor = Editor(graph, options)
    _detach_without_grad(editor)
    pending = [node for node in reversed(graph.nodes) if node.op == "call_function"]
    while pending:
        node = pending.pop()
        last = node.prev
        with editor.before(node):
            _make_casts_explicit(editor, node)
            simpler = _as_constant(editor, node, module) or _simplified(editor, node)
        if simpler is not None:
            editor.effects.merge(node, simpler)
            node.replace_all_uses_with(simpler)
            added = node
            while (added := added.prev) is not last:
                if added.target in _ONLY_VIEWS or added.target is aten.sym_size.int:
                    pending.append(added)
            graph.erase_node(node)
    _mark_gradients(graph)
    _remove_private_writes(Editor(graph, options))
    dce_and_cse(Editor(graph, options))


def _equate_key_counts(graph: Graph) -> None:
    """Attention needs a value for each key, which torch's trace of its fused kernel omits."""
    for node in graph.find_nodes(op="call_function", target=SDPA):
        named = arguments(node)
        guard_or_false(shape(named["key"])[-2] == shape(named["value"])[-2])


def _mark_autocast(graph: Graph) -> None:
    states = [graphs.current_autocast()]
    for node in graph.nodes:
        if node.target is ENTER_AUTOCAST:
            given: Any = (*node.args, *(None, True)[len(node.args) - 1 :])
            device, dtype, enabled = given[:3]
            state = dict(states[-1])
            dtype = dtype or state.get(device) or torch.get_autocast_dtype(device)
            state.pop(device, None)
            states.append(tuple((state | {device: dtype} if enabled else state).items()))
        node.meta["autocast"] = states[-1]
        if node.target is EXIT_AUTOCAST:
            states.pop()
    if len(states) > 1:
        raise Refusal("the graph ends inside an autocast block")

    switches = [node for node in graph.nodes if node.target in (ENTER_AUTOCAST, EXIT_AUTOCAST)]
    if all(node.meta["autocast"] == states[0] for node in switches):
        for node in reversed(switches):
            graph.erase_node(node)
        return
    # The trace recorded the dtypes that the outer state would give.
    fake_mode = graphs.fake_mode_of(graph)
    for node in graph.nodes:
        if node.op == "call_function" and graphs.tensors_in(fake_value(node)):
            if "unbacked_bindings" in node.meta:
                raise Refusal("the graph has both an autocast block and a data-dependent size")
            if isinstance(node.target, Opaque):
                raise Refusal(f"the graph has both an autocast block and {node.target.name}")
            args, kwargs = map_arg((node.args, node.kwargs), fake_value)
            with graphs.faking(fake_mode, node.meta["autocast"]):
                node.meta["val"] = node.target(*args, **kwargs)


def _mark_gradients(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op == "call_function":
            node.meta["needs_grad"] = flows_gradient(node)
            for target in written_by(node) if node.meta["needs_grad"] else ():
                # Writing into a view makes its base differentiable.
                while not target.meta.get("needs_grad"):
                    target.meta["needs_grad"] = True
                    target = next(iter(viewed_by(target)), target)


def _detach_without_grad(editor: Editor) -> None:
    """Express each ``no_grad`` block by detaching what it reads."""
    outer = enabled = torch.is_grad_enabled()
    for node in list(editor.graph.nodes):
        if node.target is SET_GRAD_ENABLED:
            enabled = node.args[0]
            if enabled and not outer:
                raise Refusal("the graph turns gradients on inside no_grad")
            editor.graph.erase_node(node)
        elif enabled != outer:
            if node.op == "output":
                raise Refusal("the graph leaves gradients turned off")
            reads = [read for read in node.all_input_nodes if read.meta.get("needs_grad")]
            # Under no_grad, such a result is the tensor that it was given, history and all.
            is_view = reads and is_tensor(node) and viewed_by(node)
            if (reads and written_by(node)) or (
                is_view and same_sizes(shape(node), shape(reads[0]))
            ):
                raise Refusal("a no_grad block edits or returns a tensor that needs a gradient")
            for read in filter(is_tensor, reads):
                with editor.before(node):
                    node.replace_input_with(read, editor.emit(aten.detach.default, read))
            if node.target is not operator.getitem:
                node.meta["needs_grad"] = False
        elif node.op == "call_function":
            node.meta["needs_grad"] = flows_gradient(node) or bool(
                node.meta["needs_grad"] and editor.effects.writes(node)
            )


def _make_casts_explicit(editor: Editor, node: Node) -> None:
    if node.target not in _LOWERED_BY_AUTOCAST:
        return
    for read in filter(is_tensor, node.all_input_nodes):
        given = fake_value(read)
        dtype = dict(node.meta["autocast"]).get(given.device.type)
        if dtype and given.is_floating_point() and given.dtype not in (dtype, torch.float64):
            node.replace_input_with(read, editor.emit(aten.to.dtype, read, dtype))


def _as_constant(editor: Editor, node: Node, module: GraphModule) -> Node | None:
    """``torch.tensor(number)`` as a ``full``, whose value a pass can read."""
    if node.target is not aten.lift_fresh_copy.default or operand(node).op != "get_attr":
        return None
    tensor = getattr(module, str(operand(node).target))
    if tensor.numel() > 1:
        return None
    with real_tensors():
        number = tensor.item() if tensor.numel() else 0
    return editor.emit(
        aten.full.default, list(tensor.shape), number, dtype=tensor.dtype, device=tensor.device
    )


def _simplified(editor: Editor, node: Node) -> Node | None:
    if decomposed := decomposition_of(node):
        return editor.trace(
            lambda args, kwargs: decomposed(*args, **kwargs), node.args, node.kwargs
        )
    if node.target in SHAPE_ONLY and operand(node).op == "call_function":
        return _without_operand(editor, node)
    if node.target is aten.detach_.default and not operand(node).meta.get("needs_grad"):
        return operand(node)
    if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
        raise Refusal(f"{node.name} changes a tensor's shape or history in place")
    if node.target in _ONLY_VIEWS and same_sizes(shape(node), shape(operand(node))):
        return operand(node)
    if node.target in _MAY_DO_NOTHING and _is_same_tensor(
        fake_value(node), fake_value(operand(node))
    ):
        return operand(node)
    if node.target is aten.dropout.default and not (node.args[2] and node.args[1] != 0):
        return operand(node)
    if node.target in (aten.cat.default, aten.stack.default) and (moved := decompose_join(node)):
        return with_strides_of(editor, editor.trace(*moved), node, copy=True)
    if node.target is aten.cat.default:
        # cat skips a 1-D empty tensor, whatever the rank of the others.
        parts = arguments(node)["tensors"]
        kept = [part for part in parts if not same_sizes(shape(part), (0,))]
        if len(kept) == 1 < len(parts) and fake_value(kept[0]).dtype == fake_value(node).dtype:
            return with_strides_of(editor, kept[0], node, copy=True)
    return None


def _without_operand(editor: Editor, node: Node) -> Node | None:
    """A size or a constant need not wait for the value whose shape it has, as in a mask."""
    result, number = fake_value(node), fill_value(node)
    if isinstance(result, torch.SymInt):
        return editor.size_from_inputs(result)
    if number is None or not is_tensor(node):
        return None
    sizes = [n if isinstance(n, int) else editor.size_from_inputs(n) for n in result.shape]
    if None in sizes:
        return None
    full = editor.emit(aten.full.default, sizes, number, dtype=result.dtype, device=result.device)
    return with_strides_of(editor, full, node)


def _is_same_tensor(result: torch.Tensor, given: torch.Tensor) -> bool:
    return (
        graphs.storages_in(result) == graphs.storages_in(given)
        and result.dtype == given.dtype
        and same_sizes(result.shape, given.shape)
        and same_sizes(result.stride(), given.stride())
        and provably(result.storage_offset() == given.storage_offset())
    )


def _out_of_place(op: Any) -> Any:
    name, overload = schema(op).name.partition("::")[2], schema(op).overload_name
    name = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
    return getattr(getattr(aten, name, None), overload or "default", None)


def _keeps_part_of(source: Any, target: Node) -> bool:
    """Only then is a new value like the copy, which gives its target a gradient, if of zeros."""
    return calls(source, WHERES) and target in source.args[1:]


def _copied(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return source.to(target.device, target.dtype).expand(target.shape).clone()


def _fills_new_memory(node: Node) -> bool:
    """As in ``empty_like(rows).index_copy_(0, order, rows)``, which undoes a sort."""
    scatters = node.target in (aten.index_copy_.default, aten.index_put_.default)
    return scatters and operand(node).target is aten.empty_like.default


def _with_views(effects: Effects, bases: set[Node], member: Node) -> set[Node]:
    found = set(bases)
    for alias in sorted(effects.aliases(member)):
        if found.intersection(viewed_by(alias)):
            found.add(alias)
    return found


def _other_results(target: Node) -> set[Node]:
    """Effects group all the results of one op, but ``topk`` and ``sort`` make each of them anew."""
    if target.target is not operator.getitem or not calls(operand(target), _RESULTS_APART):
        return set()
    return {user for user in operand(target).users if user.args[1:] != target.args[1:]}


def _remove_private_writes(editor: Editor) -> None:
    """``x += y`` becomes ``x + y`` when ``x`` is ours and nothing reads its old memory later."""
    effects = editor.effects
    for node in list(editor.graph.nodes):
        if not node.args or written_by(node) != [node.args[0]] or effects.is_input(node):
            continue
        if may_overlap(operand(node)):
            continue
        op = _out_of_place(node.target)
        is_copy = op is aten.copy.default and _keeps_part_of(node.args[1], operand(node))
        if op is node.target or not (is_pointwise(op) or is_copy or _fills_new_memory(node)):
            continue
        later = _with_views(effects, {node}, node)
        apart = _with_views(effects, _other_results(operand(node)), node)
        earlier = set(effects.aliases(node)) - later - apart
        if any(node < user for alias in earlier for user in alias.users):
            continue
        if effects.is_addressed(node) or (effects.escapes(node) and viewed_by(operand(node))):
            continue
        with editor.before(node):
            if is_copy:
                result = editor.trace(_copied, *node.args[:2])
            else:
                result = editor.emit(op, *node.args, **node.kwargs)
            if fake_value(result).dtype != fake_value(node).dtype:
                result = editor.emit(aten.to.dtype, result, fake_value(node).dtype)
            result = with_strides_of(editor, result, node)
        node.replace_all_uses_with(result)
        editor.graph.erase_node(node)
        effects.split(later - {node}, result)
