"""``StringTensor``: an array of UTF-8 strings that any graph can take at any size."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ragged_compile._torch.subclasses import has_data, is_tracing, never_traced, one_node
from ragged_compile.tensors import arrow, checks
from ragged_compile.tensors.text import string_pool
from ragged_compile.tensors.text.base import CodedTensor
from ragged_compile.tensors.text.string_pool import MISSING

# From this many strings, Arrow's converter repays its import.
MANY_STRINGS = 10_000


class StringTensor(CodedTensor):
    """An n-dimensional array of UTF-8 strings, any of which may be missing.

    String ``i`` is ``data[offsets[i]:offsets[i + 1]]``, or None where ``valid`` is false. The
    tensor has the shape of ``valid``, or one dimension without it.
    """

    _codes: Tensor
    _bytes: Tensor
    _offsets: Tensor

    _inner = ("_codes", "_bytes", "_offsets")
    _remedy = "Convert it with tolist() or to_arrow(), or use a CategoricalTensor's codes."

    @staticmethod
    @never_traced
    def __new__(cls: Any, data: Tensor, offsets: Any, valid: Tensor | None = None) -> StringTensor:
        offsets = _checked_offsets(data, offsets)
        count = offsets.shape[0] - 1
        if valid is None:
            codes = torch.arange(count, device=data.device)
        elif valid.dtype != torch.bool or valid.numel() != count:
            raise ValueError(
                f"valid needs one bool for each of the {count} strings, but got {valid.dtype} of "
                f"shape {list(valid.shape)}"
            )
        else:
            codes = string_pool.number_present(valid.to(data.device))
        return StringTensor._assemble(string_pool.checked_text(codes, data, offsets), data, offsets)

    @staticmethod
    @one_node
    def from_list(strings: Any, *, device: Any = None) -> StringTensor:
        """Copy a string, or lists of them nested to any depth. None is a missing value."""
        items, shape = string_pool.flatten_nested(strings)
        fields = _encode_with_arrow(items, shape) or string_pool.encode(items, shape)
        device = torch.get_default_device() if device is None else device
        return StringTensor._assemble(*(field.to(device) for field in fields))

    @staticmethod
    @torch.compiler.disable
    def from_arrow(array: Any) -> StringTensor:
        """Share the bytes of an Arrow string array."""
        return StringTensor(*arrow.from_strings(arrow.as_column(array, "string", arrow.STRINGS)))

    @never_traced
    def to_arrow(self) -> Any:
        """Return an Arrow large-string array, which shares CPU bytes that are still in order."""
        self._require_data("to_arrow()")
        arrow.require_flat(self)
        pa = arrow.pyarrow()
        codes, data, offsets = (field.cpu() for field in self._fields())
        missing = codes == MISSING
        count = len(codes)
        first = int((codes - torch.arange(count))[~missing][0]) if not missing.all() else 0
        in_order = bool(((codes == torch.arange(count) + first) | missing).all())
        if not in_order or first < 0 or first + count >= len(offsets):
            (codes, data, offsets), first = string_pool.compact(codes, data, offsets), 0
        valid = arrow.to_numbers(~missing).buffers()[1] if missing.any() else None
        buffers = [valid, *map(arrow.to_buffer, (offsets[first : first + count + 1], data))]
        return pa.Array.from_buffers(pa.large_string(), count, buffers)

    def to_strings(self) -> StringTensor:
        return self

    @never_traced
    def byte_lengths(self) -> Tensor:
        """Return each string's size in UTF-8, and 0 for a missing one."""
        return string_pool.spans(self._codes, self._offsets)[1]

    @never_traced
    def lookup(self, strings: Any) -> Tensor:
        """Return where each of ``strings`` first occurs in this 1-D tensor, or -1."""
        if self.dim() != 1:
            raise ValueError(f"lookup needs a 1-D tensor, but the shape is {list(self.shape)}")
        return string_pool.find_strings(
            *as_strings(strings, self.device)._fields(), *self._fields()
        )

    def _equals(self, other: Any) -> Tensor:
        other = as_strings(other, self.device)
        codes, other_codes = torch.broadcast_tensors(self._codes, other._codes)
        return string_pool.same_strings(
            codes, self._bytes, self._offsets, other_codes, other._bytes, other._offsets
        )

    def _trimmed(self) -> StringTensor:
        return self if self.is_meta else self._assemble(*string_pool.trim(*self._fields()))

    @classmethod
    def _share_codes(cls, tensors: Sequence[Any]) -> tuple[list[Tensor], StringTensor]:
        first = tensors[0]
        if all(t._bytes is first._bytes and t._offsets is first._offsets for t in tensors):
            return [tensor._codes for tensor in tensors], first
        if has_data(first._codes):
            tensors = [
                t._trimmed() if string_pool.is_mostly_unused(*t._fields()) else t for t in tensors
            ]
        codes, offsets = [], []
        strings = size = 0
        for tensor in tensors:
            codes.append(tensor._codes + strings * (tensor._codes != MISSING))
            # Both ends of each pool are kept, which leaves an unused entry between two pools.
            offsets.append(tensor._offsets + size)
            strings, size = strings + tensor._offsets.shape[0], size + tensor._bytes.shape[0]
        data = torch.cat([tensor._bytes for tensor in tensors])
        return codes, cls._assemble(codes[0], data, torch.cat(offsets))

    def _to_stored(self) -> dict[str, Any]:
        return dict(zip(("codes", "data", "offsets"), self._fields()))

    @classmethod
    def _from_stored(cls, **fields: Any) -> StringTensor:
        codes, data = fields["codes"], fields["data"]
        offsets = _checked_offsets(data, fields["offsets"])
        if codes.dtype != torch.int64:
            raise TypeError(f"the stored codes must be int64, but are {codes.dtype}")
        string_pool.checked_text(string_pool.checked_codes(codes, len(offsets) - 1), data, offsets)
        return cls._assemble(codes, data, offsets)


def as_strings(strings: Any, device: torch.device) -> StringTensor:
    if isinstance(strings, CodedTensor):
        return cast(StringTensor, strings.to_strings())
    if isinstance(strings, Tensor):
        raise TypeError(f"expected strings, but got a tensor of {strings.dtype}")
    return StringTensor.from_list(strings, device=device)


def _checked_offsets(data: Tensor, offsets: Any) -> Tensor:
    if not isinstance(data, Tensor) or data.dtype != torch.uint8 or data.dim() != 1:
        raise TypeError("data must be a 1-D uint8 tensor. For Python strings, use from_list.")
    offsets = checks.as_offsets(offsets, data.device)
    checked, _ = checks.checked_offsets(offsets, None, data.shape[0], None)
    return offsets if has_data(offsets) else checked


def _encode_with_arrow(items: Sequence[Any], shape: list[int]) -> string_pool.Pooled | None:
    """Return None where Arrow is absent, or meets an item that it cannot name."""
    if len(items) < MANY_STRINGS or is_tracing() or importlib.util.find_spec("pyarrow") is None:
        return None
    pa = arrow.pyarrow()
    try:
        data, offsets, valid = arrow.from_strings(pa.array(items, pa.large_string()))
    except (pa.ArrowException, UnicodeError):
        return None
    codes = (
        torch.arange(len(items), device="cpu")
        if valid is None
        else string_pool.number_present(valid)
    )
    return codes.view(shape), data, offsets
