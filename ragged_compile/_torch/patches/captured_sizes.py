"""Keep ops whose size depends on data, such as ``hidden[mask]``, in the graph where that is safe.

Dynamo has a setting for this, but with it a program fails if Dynamo, AOTAutograd or Inductor needs
to know such a size. They also assume that it is not 1, so ``squeeze`` keeps the axis and a
broadcast raises. So the function that traces a frame is wrapped: it tries with the setting, and
then without. That is torch's design, and no upstream issue was found.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from typing import Any

import sympy
import torch
from torch._dynamo import convert_frame
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..graphs import called_name, nested_nodes, tensors_in
from ..shapes import provably

_config: Any = torch._dynamo.config
_ON_TRIAL = "_ragged_captures_sizes"


class DoubtfulSize(Exception):
    """The graph could differ from eager at some value of a size that depends on data."""


def avoids_breaks(backend: Any) -> bool:
    return getattr(innermost_backend(backend), "avoids_breaks", False) is True


def has_captured_sizes(module: GraphModule) -> bool:
    """Whether the graph being compiled has such a size, and can be traced again without it."""
    return getattr(torch._guards.CompileContext.get(), _ON_TRIAL, False) and any(
        node.meta.get("unbacked_bindings") for node in nested_nodes(module)
    )


def _unknown_axes(node: Any) -> set[int]:
    tensors = tensors_in(node.meta.get("example_value"))
    return {
        axis - back
        for tensor in tensors
        for axis, size in enumerate(tensor.shape)
        for back in (0, tensor.dim())
        if free_unbacked_symbols(size)
    }


def _may_squeeze_unknown_axis(node: Any) -> bool:
    if not (called_name(node).startswith("squeeze") and node.all_input_nodes):
        return False
    unknown = _unknown_axes(node.all_input_nodes[0])
    axes = torch.utils._pytree.tree_leaves((node.args[1:], node.kwargs.get("dim", ())))
    return bool(unknown) and (not axes or any(type(a) is not int or a in unknown for a in axes))


def _may_select_more_than_all(node: Any) -> bool:
    """Torch bounds the result by the size of the values, although a mask may broadcast them."""
    if not called_name(node).startswith("masked_select"):
        return False
    mask = node.kwargs.get("mask") or node.args[1]
    values = next((given for given in node.all_input_nodes if given is not mask), mask)
    shapes = (given.meta["example_value"].shape[::-1] for given in (values, mask))
    pairs = itertools.zip_longest(*shapes, fillvalue=1)
    return any(provably(own == 1) and not provably(other == 1) for own, other in pairs)


def _may_fail(check: sympy.Expr) -> bool:
    """Whether a check that torch leaves for run time could fail where eager would not."""
    for_no_rows = check.xreplace(dict.fromkeys(free_unbacked_symbols(check), sympy.S.Zero))
    return check.has(sympy.Eq, sympy.Ne) or for_no_rows is not sympy.true


def refuse_doubtful_sizes(module: GraphModule) -> None:
    """For the backend to call before it compiles."""
    if not has_captured_sizes(module):
        return
    shape_env = InstructionTranslator.current_tx().output.shape_env
    checks = [check for group in shape_env.deferred_runtime_asserts.values() for check in group]
    may_fail = any(_may_fail(check.expr) for check in checks)
    doubts = _may_squeeze_unknown_axis, _may_select_more_than_all
    if may_fail or any(doubt(node) for node in nested_nodes(module) for doubt in doubts):
        raise DoubtfulSize


def _made_unknown_sizes(error: Exception) -> bool:
    traced = getattr(error, "_torch_dynamo_tracer_output", None)
    output = getattr(traced, "output_graph_for_cleanup", None)
    shape_env = output and output.tracing_context.fake_mode.shape_env
    return not shape_env or any(map(free_unbacked_symbols, shape_env.var_to_range))


def capture_sizes() -> None:
    trace = convert_frame.compile_frame
    signature = inspect.signature(trace)

    @functools.wraps(trace)
    def trace_twice(*args: Any, **keywords: Any) -> Any:
        given = signature.bind(*args, **keywords).arguments
        is_captured_anyway = given["one_graph"] or _config.capture_dynamic_output_shape_ops
        if is_captured_anyway or not avoids_breaks(given["compiler_fn"]):
            return trace(*args, **keywords)
        context = torch._guards.CompileContext.get()
        try:
            setattr(context, _ON_TRIAL, True)
            with _config.patch(capture_dynamic_output_shape_ops=True):
                return trace(*args, **keywords)
        except Exception as error:
            if not _made_unknown_sizes(error):
                raise
        finally:
            setattr(context, _ON_TRIAL, False)
        return trace(*args, **keywords)

    convert_frame.compile_frame = trace_twice
