"""What string and categorical tensors share: views move the codes and leave the text alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ragged_compile._torch.patches.null_storage import new_wrapper
from ragged_compile._torch.shapes import expect_to_vary
from ragged_compile._torch.subclasses import has_data, never_traced, without_base
from ragged_compile.tensors.text import string_pool
from ragged_compile.tensors.wrapper import UnsupportedOp, WrapperTensor, function_name

ENTRIES_IN_REPR = 6


class CodedTensor(WrapperTensor):
    """Has the sizes and strides of its first inner tensor, the codes. It cannot be written to."""

    @classmethod
    def _assemble(cls, *fields: Any) -> Self:
        codes = without_base(fields[0])
        # The storage offset stays 0: torch bakes offsets 0 and 1 into a graph with no guard.
        tensor = new_wrapper(
            cls, codes.shape, strides=codes.stride(), dtype=torch.uint8, device=codes.device
        )
        for name, inner in zip(cls._inner, (codes, *fields[1:])):
            setattr(tensor, name, without_base(inner))
            expect_to_vary(getattr(tensor, name), *range(inner.dim()))
        expect_to_vary(tensor, *range(codes.dim()))
        return tensor

    def _with_codes(self, codes: Tensor) -> Self:
        return self._assemble(codes, *self._fields()[1:])

    def to_strings(self) -> CodedTensor:
        raise NotImplementedError

    def _equals(self, other: Any) -> Tensor:
        raise NotImplementedError

    @classmethod
    def _share_codes(cls, tensors: Sequence[Any]) -> tuple[list[Tensor], Self]:
        """Recode tensors into one table; return their codes and a tensor that has that table."""
        raise NotImplementedError

    @never_traced
    def is_missing(self) -> Tensor:
        """Return a bool tensor that is true where the value is None."""
        return self.to_strings()._fields()[0] == string_pool.MISSING

    @never_traced
    def tolist(self) -> Any:
        self._require_data("tolist()")
        listed = string_pool.list_bytes(*self.to_strings()._fields())
        return string_pool.nest(
            [None if raw is None else raw.decode() for raw in listed], self.shape
        )

    @never_traced
    def item(self) -> Any:
        if self.numel() != 1:
            raise ValueError(f"item() needs one element, but the shape is {list(self.shape)}")
        return self.reshape(()).tolist()

    def _contents(self) -> str:
        if not has_data(self._fields()[0]):
            return "..."
        if self.dim() == 0:
            return repr(self.tolist())
        shown = [part._contents() for part in self[:ENTRIES_IN_REPR]]
        return f"[{', '.join(shown + ['...'] * (len(self) > ENTRIES_IN_REPR))}]"

    def _details(self) -> str:
        device = "" if self.device.type == "cpu" else f", device='{self.device}'"
        return f"size={tuple(self.shape)}{device}"

    @never_traced
    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self._contents()}, {self._details()})"


implements = CodedTensor._implements


@implements(
    "__getitem__ index_select gather take take_along_dim masked_select select narrow slice",
    "view reshape view_as reshape_as flatten ravel unflatten squeeze unsqueeze expand expand_as",
    "broadcast_to t T mT transpose swapaxes swapdims permute movedim moveaxis diagonal unfold",
    "split split_with_sizes chunk tensor_split unbind flip roll repeat tile repeat_interleave",
    "clone contiguous detach alias data",
    Tensor.unflatten,
    torch.ops.aten.detach.default,
    torch.ops.aten.alias.default,
    torch.ops.aten.clone.default,
)
def move_codes(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    given = [*args, *kwargs.values()]
    if function_name(func).endswith("_as"):
        args = tuple(a._fields()[0] if isinstance(a, CodedTensor) else a for a in args)
    elif any(isinstance(argument, (WrapperTensor, torch.dtype)) for argument in given):
        raise UnsupportedOp("with strings or a dtype as an argument")
    if not isinstance(x, CodedTensor):
        return func(x, *args, **kwargs)
    moved = func(x._fields()[0], *args, **kwargs)
    return x._with_codes(moved) if isinstance(moved, Tensor) else tuple(map(x._with_codes, moved))


@implements("to cpu cuda")
def move_to_device(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, CodedTensor):
        raise UnsupportedOp("as the model for another tensor")
    rest = [a.device if isinstance(a, WrapperTensor) else a for a in args]
    probe = x._fields()[0].new_empty((0,) * x.dim(), dtype=x.dtype)
    target = func(probe, *rest, **kwargs)
    if target.dtype != x.dtype:
        raise TypeError(f"a {type(x).__name__} cannot be cast to {target.dtype}")
    options = {key: kwargs[key] for key in ("non_blocking", "copy") if key in kwargs}
    return x if target is probe else x._map_inner(lambda inner: inner.to(target.device, **options))


@implements("cat concat concatenate stack hstack vstack")
def join(func: Any, tensors: Sequence[Any], *args: Any, **kwargs: Any) -> CodedTensor:
    kinds = {type(tensor) for tensor in tensors}
    if len(kinds) > 1:
        raise TypeError(f"cannot join {' and '.join(sorted(kind.__name__ for kind in kinds))}")
    codes, model = kinds.pop()._share_codes(tensors)
    return model._with_codes(func(codes, *args, **kwargs))._trimmed()


@implements("eq __eq__ ne __ne__ not_equal")
def compare(func: Any, x: Any, other: Any) -> Any:
    x, other = (x, other) if isinstance(x, CodedTensor) else (other, x)
    if not isinstance(other, (str, list, tuple, CodedTensor)):
        raise UnsupportedOp(f"against {type(other).__name__}; for None, call is_missing()")
    same = x._equals(other)
    return same if "eq" in function_name(func).strip("_").split("_") else ~same


@implements("equal")
def equal(func: Any, x: Any, other: Any) -> bool:
    """Unlike ``==``, this takes a missing value to equal another."""
    if not (isinstance(x, CodedTensor) and isinstance(other, CodedTensor)):
        raise UnsupportedOp("against numbers")
    return x.shape == other.shape and bool(
        ((x == other) | x.is_missing() & other.is_missing()).all()
    )
