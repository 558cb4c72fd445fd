"""``VarLenTensor``, and the two autograd functions that cross between it and its values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile._torch import subclasses
from ragged_compile._torch.patches.null_storage import new_wrapper
from ragged_compile._torch.shapes import expect_to_vary, provably
from ragged_compile._torch.subclasses import has_data, never_traced, one_node
from ragged_compile.tensors import checks
from ragged_compile.tensors.varlen import convert
from ragged_compile.tensors.varlen.layout import Layout, list_slots, take
from ragged_compile.tensors.wrapper import WrapperTensor

Dims = tuple[int, int]  # the batch dimension and the ragged dimension

BATCH_FIRST = (0, 1)
SEQUENCES_IN_REPR = 6


class VarLenTensor(WrapperTensor):
    """Sequences of different lengths, stored end to end.

    Sequence ``i`` is ``values[offsets[i]:offsets[i + 1]]``, or only its first ``lengths[i]`` items.
    The shape is ``[batch, max_length, ...]``, where ``max_length`` defaults to the greatest length.
    The values are not copied, and gradients flow back to them.
    """

    # The values keep the tensor's own rank, with size 1 for the batch and every slot along the
    # ragged dimension, so an op on the other dimensions applies to them as it is written.
    _values: Tensor  # type: ignore[assignment]
    _offsets: Tensor
    _lengths: Tensor | None
    _bound: Tensor
    _dims: Dims
    _layout: Layout
    _shares_values = False  # with a tensor whose autograd history a write would leave stale

    _inner = ("_values", "_offsets", "_lengths", "_bound")
    _constants = ("_dims",)
    _remedy = (
        "Convert with to_padded(), apply it to the dense tensor, and come back with "
        "VarLenTensor.from_padded(result, like=x)."
    )

    @staticmethod
    @never_traced
    def __new__(
        cls: Any,
        values: Tensor,
        offsets: Any,
        lengths: Any = None,
        *,
        max_length: int | None = None,
    ) -> VarLenTensor:
        return _sharing(values, convert.checked_layout(values, offsets, lengths, max_length))

    @staticmethod
    @one_node
    def from_list(
        rows: Sequence[Any],
        *,
        dtype: torch.dtype | None = None,
        device: Any = None,
        max_length: int | None = None,
    ) -> VarLenTensor:
        """Copy sequences, given as tensors or lists, that differ only in their first size."""
        return from_slots(*convert.pack_list(rows, dtype, device, max_length))

    @staticmethod
    @one_node
    def from_padded(
        padded: Tensor, mask: Any = None, *, lengths: Any = None, like: VarLenTensor | None = None
    ) -> VarLenTensor:
        """Copy the real items out of ``[batch, width, ...]``.

        Give one of: a ``mask`` that is nonzero at the real items, wherever they lie; the
        ``lengths`` of sequences padded on the right; or ``like``, whose layout the result shares.
        """
        convert.require_padded(padded)
        if sum(choice is not None for choice in (mask, lengths, like)) != 1:
            raise TypeError("from_padded needs exactly one of mask, lengths and like")
        if mask is not None:
            return from_slots(*convert.pack_by_mask(padded, mask))
        if lengths is not None:
            return from_slots(*convert.pack_by_lengths(padded, lengths))
        if not isinstance(like, VarLenTensor):
            raise TypeError(f"like must be a VarLenTensor, but got {type(like).__name__}")
        values = convert.pack_like(padded.movedim(like._dims, BATCH_FIRST), like._layout)
        return from_slots(values, like._layout, like._dims)

    @staticmethod
    @one_node
    def from_narrow(dense: Tensor, starts: Any, lengths: Any) -> VarLenTensor:
        """View ``dense[i, starts[i]:starts[i] + lengths[i]]`` as sequence ``i``, with holes."""
        convert.require_padded(dense)
        return _sharing(*convert.narrow(dense, starts, lengths))

    @staticmethod
    @one_node
    def from_nested(nested: Tensor, *, max_length: int | None = None) -> VarLenTensor:
        """Share the values of a jagged nested tensor. One with the strided layout is copied."""
        if not getattr(nested, "is_nested", False):
            raise TypeError(f"expected a nested tensor, but got {type(nested).__name__}")
        if nested.layout != torch.jagged:
            return VarLenTensor.from_list(nested.unbind(), max_length=max_length)
        jagged: Any = nested
        ragged_dim = subclasses.ragged_dim_of(nested)
        values = nested.values().movedim(ragged_dim - 1, 0)
        layout = convert.checked_layout(values, jagged.offsets(), jagged.lengths(), max_length)
        return _sharing(values, layout, (0, ragged_dim))

    @staticmethod
    @torch.compiler.disable
    def from_arrow(array: Any, *, max_length: int | None = None) -> VarLenTensor:
        """Share the values of an Arrow list array of numbers, or of fixed-size lists of them."""
        return from_slots(*convert.pack_arrow(array, max_length))

    @property
    def batch_dim(self) -> int:
        return self._dims[0]

    @property
    def ragged_dim(self) -> int:
        return self._dims[1]

    @property
    def has_holes(self) -> bool:
        """Whether some values may lie outside every sequence."""
        return self._lengths is not None

    @property
    def is_nested(self) -> bool:  # type: ignore[override]
        """False: torch's modules take this to mean their own nested tensors."""
        return False

    @never_traced
    def values(self) -> Tensor:
        """View all the stored items, holes included, without the batch dimension."""
        self._shares_values = True
        return unwrap(self).squeeze(self.batch_dim)

    def offsets(self) -> Tensor:
        return self._offsets

    @never_traced
    def lengths(self) -> Tensor:
        """Return each sequence's length, in a new tensor."""
        return self._layout.sequence_lengths().clone()

    @never_traced
    def compact(self) -> VarLenTensor:
        """Return the same sequences without holes, copying them if there may be any."""
        return copy_spans(self, self._layout.starts, self.lengths()) if self.has_holes else self

    @never_traced
    def to_padded(self, padding_value: Any = 0, *, width: int | None = None) -> Tensor:
        """Pad each sequence on the right to ``width``, which defaults to the ragged size."""
        convert.require_size("width", width)
        layout = self._layout
        lengths = layout.sequence_lengths()
        if width is None:
            width = layout.max_length
        else:
            _, lengths = checks.checked_windows(torch.zeros_like(lengths), lengths, width)
        steps = torch.arange(width, device=lengths.device)
        index, wanted = layout.starts[:, None] + steps, steps < lengths[:, None]
        items = take(slots_of(self), index.flatten(), wanted.flatten(), padding_value)
        padded = items.view(layout.batch, width, *items.shape[1:])
        return padded.movedim(BATCH_FIRST, self._dims).contiguous()

    @never_traced
    def to_nested(self) -> Tensor:
        """Share the values with a jagged nested tensor."""
        if self.batch_dim != 0:
            raise ValueError(f"a nested tensor has its rows in dimension 0, not {self.batch_dim}")
        return subclasses.as_jagged(self.values(), self._offsets, self._lengths, self.ragged_dim)

    @never_traced
    def to_arrow(self) -> Any:
        """Return an Arrow large-list array, which shares CPU values that have no holes."""
        self._require_data("to_arrow()")
        if self._dims != BATCH_FIRST:
            raise ValueError("an Arrow list array needs the shape [rows, length, ...]")
        compact = self.detach().compact()  # type: ignore[attr-defined]
        return convert.unpack_arrow(compact.values(), compact.offsets())

    @never_traced
    def tolist(self) -> list[Any]:
        return [part.tolist() for part in self.detach().unbind()]

    @never_traced
    def __iter__(self) -> Iterator[Tensor]:
        # Dynamo writes a loop as indexing, and comes here only to trace tolist().
        self._require_data("tolist()")
        return iter(self.unbind())

    @never_traced
    def __repr__(self) -> str:  # type: ignore[override]
        details = [f"size={tuple(self.shape)}", f"dtype={self.dtype}"]
        if self.device.type != "cpu":
            details.append(f"device='{self.device}'")
        if self._dims != BATCH_FIRST:
            details.append(f"batch_dim={self.batch_dim}, ragged_dim={self.ragged_dim}")
        if self.has_holes:
            details.append("has_holes=True")
        if self.requires_grad:
            details.append("requires_grad=True")
        if not has_data(self._values):
            return f"VarLenTensor({', '.join(details)})"
        count = min(self._layout.batch, SEQUENCES_IN_REPR)
        sequences = self.detach().narrow(self.batch_dim, 0, count).unbind(self.batch_dim)
        lines = [repr(sequence).replace("\n", "\n  ") for sequence in sequences]
        if count < self._layout.batch:
            lines.append(f"... {self._layout.batch - count} more rows")
        body = "".join(f"\n  {line}," for line in lines)
        return f"VarLenTensor([{body}\n], {', '.join(details)})"

    @classmethod
    def _assemble(cls, *fields: Any) -> VarLenTensor:
        values, offsets, lengths, bound, dims = fields
        return _build(values, Layout(offsets, lengths, bound, values.shape[dims[1]]), dims)

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], constants: tuple[Any, ...], size: Any, stride: Any
    ) -> VarLenTensor:
        x = super().__tensor_unflatten__(inner, constants, size, stride)
        layout, batch = x._layout, size[x.batch_dim]
        if not isinstance(batch, torch.SymInt) or provably(batch == layout.batch):
            return x
        # A graph's input must show its batch size as a plain symbol. Inductor takes the symbols
        # from the inputs, and cannot solve "len(offsets) - 1" for one.
        subclasses.assume(batch == layout.batch)
        layout.batch = batch  # type: ignore[assignment]
        return _build(x._values, layout, x._dims)

    def _trimmed(self) -> VarLenTensor:
        return self if self.is_meta else self.compact()

    def _to_stored(self) -> dict[str, Any]:
        return {
            "values": slots_of(self.detach()).detach(),  # type: ignore[arg-type]
            "offsets": self._offsets,
            "lengths": self._lengths,
            "max_length": self._layout.max_length,
            "dims": self._dims,
            "requires_grad": self.requires_grad,
        }

    @classmethod
    def _from_stored(cls, **fields: Any) -> VarLenTensor:
        values, offsets, lengths = fields["values"], fields["offsets"], fields["lengths"]
        layout = convert.checked_layout(values, offsets, lengths, fields["max_length"])
        dims = tuple(fields["dims"])
        if len(dims) != 2 or len({*dims} & {*range(values.dim() + 1)}) != 2:
            raise ValueError(f"the stored batch and ragged dimensions, {dims}, are not valid")
        tensor = from_slots(values, layout, dims)
        tensor.requires_grad_(fields["requires_grad"])
        return tensor


def _build(values: Tensor, layout: Layout, dims: Dims) -> VarLenTensor:
    size = list(values.shape)
    size[dims[0]], size[dims[1]] = layout.batch, layout.max_length
    x = new_wrapper(
        VarLenTensor, size, dtype=values.dtype, device=values.device, zeros_keep_class=True
    )
    x._values, x._layout, x._dims = values, layout, dims
    x._offsets, x._lengths, x._bound = layout.offsets, layout.lengths, layout.bound
    expect_to_vary(x, *dims)
    expect_to_vary(values, dims[1])
    return x


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, layout: Layout, dims: Dims) -> VarLenTensor:
        ctx.layout = layout
        return _build(values.detach(), layout, dims)

    @staticmethod
    def backward(ctx: Any, grad: VarLenTensor) -> tuple[Tensor, None, None]:
        return fill_holes(values_in(grad, ctx.layout), ctx.layout, grad._dims, 0), None, None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: VarLenTensor) -> Tensor:
        ctx.layout, ctx.dims = x._layout, x._dims
        # Autograd refuses writes to a view made here; they would be missing from the history of x.
        return x._values.view_as(x._values) if has_data(x._values) else x._values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> VarLenTensor:
        return wrap(grad, ctx.layout, ctx.dims)


def require_backward_mode(values: Tensor) -> None:
    if subclasses.hides_derivative(values):
        raise NotImplementedError(
            "a VarLenTensor cannot carry forward-mode tangents, or gradients through a torch.func "
            "transform. Use backward() or torch.autograd.grad, or convert with to_padded() first."
        )


def wrap(values: Tensor, layout: Layout, dims: Dims) -> VarLenTensor:
    """Make a tensor from values of full rank."""
    require_backward_mode(values)
    if values.requires_grad and torch.is_grad_enabled():
        return _Wrap.apply(values, layout, dims)
    return _build(values.detach(), layout, dims)


def unwrap(x: VarLenTensor) -> Tensor:
    """Return the values of full rank."""
    with subclasses.without_torch_function():
        is_recorded = torch.is_grad_enabled() and x.requires_grad
    if not is_recorded:
        return x._values
    require_backward_mode(x._values)
    return _Unwrap.apply(x)


def view_of(x: VarLenTensor, values: Tensor, layout: Layout, dims: Dims) -> VarLenTensor:
    """Like ``wrap``, for values that are a view of those of ``x``."""
    view = wrap(values, layout, dims)
    x._shares_values = view._shares_values = True
    return view


def from_slots(slots: Tensor, layout: Layout, dims: Dims = BATCH_FIRST) -> VarLenTensor:
    """Make a tensor from values of shape ``[slots, ...]``."""
    return wrap(slots.unsqueeze(0).movedim(BATCH_FIRST, dims), layout, dims)


def slots_of(x: VarLenTensor) -> Tensor:
    """Return the values as ``[slots, ...]``."""
    return unwrap(x).movedim(x._dims, BATCH_FIRST).squeeze(0)


def _sharing(slots: Tensor, layout: Layout, dims: Dims = BATCH_FIRST) -> VarLenTensor:
    x = from_slots(slots, layout, dims)
    x._shares_values = True
    return x


def values_in(x: VarLenTensor, layout: Layout) -> Tensor:
    """Return the values of full rank, moved to another layout with the same sequence lengths."""
    if x._layout is layout:
        return unwrap(x)
    return layout.rearrange(slots_of(x), x._layout).unsqueeze(0).movedim(BATCH_FIRST, x._dims)


def along_dim(table: Tensor, dim: int, rank: int) -> Tensor:
    """View a 1-D tensor so that it broadcasts along ``dim``."""
    return table[(None,) * dim + (...,) + (None,) * (rank - dim - 1)]


def fill_holes(values: Tensor, layout: Layout, dims: Dims, fill: Any) -> Tensor:
    """Replace what lies in the holes, which also stops any gradient that would reach them."""
    if layout.lengths is None:
        return values
    real = along_dim(layout.is_real(), dims[1], values.dim())
    return torch.where(real, values, values.new_full((), fill))


def copy_spans(x: VarLenTensor, starts: Tensor, lengths: Tensor) -> VarLenTensor:
    """Copy any runs of slots into a new tensor without holes."""
    slots = slots_of(x).index_select(0, list_slots(starts, lengths))
    layout = Layout.end_to_end(lengths, x._layout.max_length, slots.shape[0], holes=False)
    return from_slots(slots, layout, x._dims)
