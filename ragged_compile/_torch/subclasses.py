"""What a traceable wrapper subclass needs from torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dynamo.exc import Unsupported
from torch._functorch._aot_autograd import subclass_utils
from torch._guards import detect_fake_mode
from torch._library.effects import EffectType
from torch.fx.experimental.symbolic_shapes import (
    _constrain_range_for_size,
    guard_or_false,
    guard_or_true,
)
from torch.nested._internal import nested_tensor
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = ["default_collate_fn_map", "guard_or_false", "guard_or_true"]

Function = TypeVar("Function", bound=Callable[..., Any])
Subclass = TypeVar("Subclass", bound=Tensor)

without_torch_function = torch._C.DisableTorchFunctionSubclass
assume = torch._check

# Autograd fills in the gradient of an unused output with dense zeros, which a compiled backward
# rejects. For a tensor with this key it calls zeros_like, which keeps the subclass.
_RAGGED_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.NestedTensor).add(
    torch._C.DispatchKey.AutogradNestedTensor
)


def new_wrapper(cls: type[Subclass], like: Tensor) -> Subclass:
    """Make a tensor without data that has the sizes and strides of ``like``.

    Its storage offset is 0: torch bakes offsets 0 and 1 into a graph with no guard.
    """
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), 0, dtype=torch.uint8, device=like.device
    )


def new_ragged_wrapper(cls: type[Subclass], size: Sequence[int], like: Tensor) -> Subclass:
    """Make a contiguous tensor without data, whose gradients are always of its own class."""
    return Tensor._make_wrapper_subclass(
        cls, size, dtype=like.dtype, device=like.device, _extra_dispatch_keys=_RAGGED_KEYS
    )


def hidden_from_calling_convention(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap ``size`` or ``stride`` so that AOTAutograd passes no outer size between graphs.

    It counts an output's symbolic sizes before the trace and emits them after. If a guard fixes one
    in between, as ``x[1:]`` does for two rows, the outputs are misaligned. Our unflatten reads the
    sizes from the inner tensors, so it needs none of them.
    """

    @never_traced
    def read(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        with without_torch_function():
            found = method(self, *args, **kwargs)
        if sys._getframe(1).f_code.co_filename != subclass_utils.__file__:
            return found
        return tuple(-1 if isinstance(size, torch.SymInt) else size for size in found)

    return read


def has_data(tensor: Tensor) -> bool:
    """Whether the contents can be read, which they cannot while a graph is traced."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta


def is_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def without_base(tensor: Tensor) -> Tensor:
    """Drop a view's link to its base, whose sizes Dynamo would guard on."""
    return tensor.detach() if type(tensor) is Tensor and tensor._is_view() else tensor


def never_traced(fn: Function) -> Function:
    """Keep Dynamo from compiling ``fn`` or its callees when they run after a graph break."""
    set_code_exec_strategy(fn.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return fn


def one_node(fn: Function) -> Function:
    """Have Dynamo record a call to ``fn`` as one node, which AOTAutograd then traces through."""
    return torch.compiler.allow_in_graph(never_traced(fn))


def runtime_op(fake: Callable[..., Any], *, keep: bool = False) -> Callable[[Function], Function]:
    """Make a function that reads its tensors' contents a custom op, for use while tracing.

    With ``keep`` it runs even if its result is unused. Eager calls skip the dispatcher.
    """

    def define(fn: Function) -> Function:
        op = torch.library.custom_op(f"ragged::{fn.__name__}", fn, mutates_args=())
        op.register_fake(fake)
        if keep:
            op.register_effect(EffectType.ORDERED)

        @functools.wraps(fn)
        def call(*args: Any) -> Any:
            return (fn if has_data(args[0]) and not is_tracing() else op)(*args)

        return call  # type: ignore[return-value]

    return define


def data_dependent_size() -> Any:
    """Make a size for a fake kernel's result, with or without ``fullgraph=True``."""
    size = torch.library.get_ctx()._shape_env.create_unbacked_symint()
    _constrain_range_for_size(size)
    return size


def allow_unbound_sizes(tensor: Tensor) -> None:
    """Let a handler read numbers from tensors without showing each as a size of its result."""
    mode = None if has_data(tensor) else detect_fake_mode()
    if mode is not None and (env := mode.shape_env) is not None:
        env.ignorable_fresh_unbacked_symbols.extend(env.pending_fresh_unbacked_symbols)


def break_graph(reason: str) -> NoReturn:
    """Break the graph from code that Dynamo itself runs on a fake tensor."""
    raise Unsupported(reason)


def as_jagged(values: Tensor, offsets: Tensor, lengths: Tensor | None, ragged_dim: int) -> Tensor:
    """``torch.nested.nested_tensor_from_jagged``, which refuses to be traced by AOTAutograd."""
    if lengths is None:
        return nested_tensor.nested_view_from_values_offsets(values, offsets, ragged_dim)
    return nested_tensor.nested_view_from_values_offsets_lengths(
        values, offsets, lengths, ragged_dim
    )


def ragged_dim_of(nested: Tensor) -> int:
    return nested._ragged_idx  # type: ignore[attr-defined]


def schemas(name: str) -> list[tuple[Any, list[Any]]]:
    """List the overloads of an ATen op, each with its arguments; none if there is no such op."""
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    ops = [getattr(packet, overload) for overload in packet.overloads()]
    return [(op, op._schema.arguments) for op in ops]
