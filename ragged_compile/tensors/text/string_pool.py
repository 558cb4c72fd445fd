"""A pool of strings: UTF-8 bytes end to end, and their offsets. Codes index it; -1 is missing."""

from __future__ import annotations

import array
import codecs
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile._torch.subclasses import data_dependent_size, is_tracing, runtime_op
from ragged_compile.tensors import checks
from ragged_compile.tensors.varlen.layout import list_slots, running_total

MISSING = -1

Pooled = tuple[Tensor, Tensor, Tensor]  # codes, bytes, offsets

# The bytes that continue a character are 10xxxxxx.
CONTINUATION_MASK, CONTINUATION = 0xC0, 0x80
BYTES_DECODED_AT_ONCE = 1 << 24


def flatten_nested(nested: Any) -> tuple[Sequence[Any], list[int]]:
    """Return the items of lists within lists, and their shape."""
    nested = nested.tolist() if hasattr(nested, "tolist") else nested
    if isinstance(nested, (str, bytes)) or not isinstance(nested, Iterable):
        return [nested], []
    items = nested if isinstance(nested, (list, tuple)) else list(nested)
    shape = [len(items)]
    while items and isinstance(items[0], (list, tuple)):
        for number, item in enumerate(items):
            if not isinstance(item, (list, tuple)) or len(item) != len(items[0]):
                raise ValueError(
                    f"row {place_of(number, shape)}: expected a list of {len(items[0])} entries "
                    f"like the first, but got {item!r:.80}"
                )
        shape.append(len(items[0]))
        items = list(itertools.chain.from_iterable(items))
    return items, shape


def nest(items: list[Any], shape: Sequence[int]) -> Any:
    for dim in reversed(range(1, len(shape))):
        size = shape[dim]
        items = [items[i * size : (i + 1) * size] for i in range(math.prod(shape[:dim]))]
    return items if shape else items[0]


def place_of(number: int, shape: Sequence[int]) -> Any:
    place = tuple(number // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))
    return place if len(place) > 1 else number


def from_buffer(buffer: bytearray | array.array[int], dtype: torch.dtype) -> Tensor:
    if not buffer or is_tracing():
        return torch.tensor(list(buffer), dtype=dtype, device="cpu")
    return torch.frombuffer(buffer, dtype=dtype)


def to_bytes(data: Tensor) -> bytearray:
    buffer = bytearray(data.shape[0])
    if buffer:
        torch.frombuffer(buffer, dtype=torch.uint8).copy_(data)
    return buffer


def _encode_one(item: Any, number: int, shape: list[int]) -> bytes:
    try:
        if isinstance(item, str):
            return item.encode()
        if isinstance(item, bytes):
            return item.decode().encode()
    except UnicodeError as error:
        raise ValueError(f"row {place_of(number, shape)}: invalid UTF-8 ({error})") from None
    if item is None:
        return b""
    raise TypeError(
        f"row {place_of(number, shape)}: expected a string or None, but got {item!r:.80}"
    )


def encode(items: Sequence[Any], shape: list[int]) -> Pooled:
    """Put strings, UTF-8 bytes and None into a new pool on the CPU."""
    encoded = [_encode_one(item, number, shape) for number, item in enumerate(items)]
    codes = array.array("q", (MISSING if s is None else i for i, s in enumerate(items)))
    offsets = array.array("q", itertools.accumulate(map(len, encoded), initial=0))
    return (
        from_buffer(codes, torch.int64).view(shape),
        from_buffer(bytearray().join(encoded), torch.uint8),
        from_buffer(offsets, torch.int64),
    )


def spans(codes: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return where each string starts and its size in bytes, which is 0 if it is missing."""
    starts = offsets[codes]
    return starts, (offsets[codes + 1] - starts) * (codes != MISSING)


def compact(codes: Tensor, data: Tensor, offsets: Tensor) -> Pooled:
    """Make a pool of just these strings, in order. If they lie end to end, it views the bytes."""
    starts, sizes = spans(codes.flatten(), offsets)
    edges = running_total(sizes)
    shifts = (starts - edges[:-1])[sizes > 0]
    is_one_run = len(shifts) > 0 and bool((shifts == shifts[0]).all())
    text = (
        data[shifts[0] : shifts[0] + edges[-1]] if is_one_run else data[list_slots(starts, sizes)]
    )
    return number_present(codes != MISSING), text, edges


def _fake_pool(codes: Tensor, data: Tensor, offsets: Tensor) -> Pooled:
    new_data, new_offsets = (t.new_empty(data_dependent_size()) for t in (data, offsets))
    return torch.empty_like(codes), new_data, new_offsets


@runtime_op(_fake_pool)
def trim(codes: Tensor, data: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Copy the strings that the codes name, once each, into a new pool."""
    used, renumbered = codes.unique(return_inverse=True)
    if (used[:1] == MISSING).any():
        used, renumbered = used[1:], renumbered - 1
    _, text, edges = compact(used, data, offsets)
    return torch.empty_like(codes).copy_(renumbered), text.clone(), edges


def number_present(present: Tensor) -> Tensor:
    """Make the codes for a pool with one entry for each element, missing or not."""
    codes = torch.arange(present.numel(), device=present.device).view(present.shape)
    return codes.masked_fill(~present, MISSING)


def is_mostly_unused(codes: Tensor, data: Tensor, offsets: Tensor) -> bool:
    return codes.numel() < len(offsets) // 2 or int(offsets[-1] - offsets[0]) < len(data) // 2


def list_bytes(codes: Tensor, data: Tensor, offsets: Tensor) -> list[bytes | None]:
    if is_mostly_unused(codes, data, offsets):
        codes, data, offsets = compact(codes, data, offsets)
    raw, edges = bytes(to_bytes(data)), offsets.tolist()
    return [None if i < 0 else raw[edges[i] : edges[i + 1]] for i in codes.flatten().tolist()]


def _is_utf8(pieces: Iterable[Any]) -> bool:
    try:
        for _ in codecs.iterdecode(pieces, "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


@runtime_op(checks.like_first, keep=True)
def checked_text(codes: Tensor, data: Tensor, offsets: Tensor) -> Tensor:
    """Return the codes, if every string that they name is valid UTF-8."""
    # Pieces of valid text are valid unless one begins inside a character.
    first, last = int(offsets[0]), int(offsets[-1])
    leads = data[offsets[offsets < last]]
    pieces = map(to_bytes, data[first:last].split(BYTES_DECODED_AT_ONCE))
    if (leads & CONTINUATION_MASK == CONTINUATION).any() or not _is_utf8(pieces):
        for number, raw in enumerate(list_bytes(codes, data, offsets)):
            if raw is not None and not _is_utf8([raw]):
                raise ValueError(f"row {place_of(number, codes.shape)}: invalid UTF-8 {raw!r:.80}")
    return checks.fresh_copy(codes)


@runtime_op(checks.like_first, keep=True)
def checked_codes(codes: Tensor, size: int) -> Tensor:
    checks.refuse_first(
        (codes < MISSING) | (codes >= size),
        lambda at: f"code {codes[at]} is outside the vocabulary of {size} (-1 means missing)",
    )
    return checks.fresh_copy(codes)


@runtime_op(lambda codes, *rest: codes.new_empty(codes.shape, dtype=torch.bool))
def same_strings(
    codes: Tensor, data: Tensor, offsets: Tensor, codes2: Tensor, data2: Tensor, offsets2: Tensor
) -> Tensor:
    """Compare element by element, for codes of one shape. A missing value equals nothing."""
    starts, sizes = spans(codes.flatten(), offsets)
    starts2, sizes2 = spans(codes2.flatten(), offsets2)
    same = (sizes == sizes2) & ((codes != MISSING) & (codes2 != MISSING)).flatten()
    sizes = sizes * same
    differs = data[list_slots(starts, sizes)] != data2[list_slots(starts2, sizes)]
    differences = running_total(differs)[running_total(sizes)].diff()
    return (same & (differences == 0)).view(codes.shape)


@runtime_op(checks.like_first)
def find_strings(
    codes: Tensor, data: Tensor, offsets: Tensor, codes2: Tensor, data2: Tensor, offsets2: Tensor
) -> Tensor:
    """Give each of the first strings its first index among the second, or -1."""
    places: dict[bytes | None, int] = {None: MISSING}
    for place, raw in enumerate(list_bytes(codes2, data2, offsets2)):
        places.setdefault(raw, place)
    found = array.array("q", (places.get(raw, MISSING) for raw in list_bytes(codes, data, offsets)))
    return from_buffer(found, torch.int64).view(codes.shape).to(codes.device)


def recode(codes: Tensor, table: Tensor) -> Tensor:
    """``table[codes]``, where a missing value stays missing."""
    return F.pad(table, (1, 0), value=MISSING)[codes + 1]
