"""One tensor of a KV cache, whose sequences share their common tokens."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ragged_compile._torch.inlining import constant_name, mark_fixed
from ragged_compile._torch.kernels import may_have_tangents
from ragged_compile._torch.patches import install
from ragged_compile.ops.page_pool import PagePool, first_copies
from ragged_compile.ops.paged import KEEP, READ, WRITE
from ragged_compile.tensors.checks import reading_saved

__all__ = ["PagedCache"]

# A layout has one of these for each dimension. A page spans the heads and the width, and the table
# spans the rest in their order. It is a string, which Dynamo keeps constant.
TABLE, HEADS, WIDTH = "t", "h", "w"


class PagedCache:
    """Stands for a dense past tensor, and stores each token once however many beams share it.

    Gathering, slicing and appending along the batch or the length give another `PagedCache`, and
    leave this one as it is. Any other use sees a dense copy, except that under the ``ragged``
    backend attention reads the pages in place. Build one with `from_dense`.
    """

    # Dynamo inlines this class, so a graph holds plain tensors and every pass can work on it.
    def __init__(self, pool: PagePool, no_pages: Tensor, table: Tensor, layout: str) -> None:
        self._pool = pool
        self._no_pages = no_pages  # [0, heads, width]
        self._table = table
        self._layout = layout

    @classmethod
    @torch.compiler.disable
    def from_dense(
        cls,
        dense: Tensor,
        *,
        length_dim: int = -2,
        heads_dim: int | Literal["auto"] | None = "auto",
        max_pages: int | None = None,
    ) -> PagedCache:
        """Page a past such as ``[batch, heads, length, width]``.

        For ``[batch, length, heads, width]``, pass ``length_dim=1``. Leaving the length aside, the
        last dimension is the width, and from four dimensions up the one before it is the heads,
        unless ``heads_dim`` names another or is None.

        A page is one token of one sequence. A sequence shares the prefix that it has in common
        with the one before it. The pool grows on demand, up to ``max_pages``.
        """
        layout = _layout_of(dense, length_dim, heads_dim)
        if max_pages is not None and (type(max_pages) is not int or max_pages < 1):
            raise ValueError(f"max_pages must be a positive int or None, but got {max_pages!r}.")
        tokens = _as_pages(dense.detach(), layout)
        index, entries = first_copies([tokens], layout[: length_dim % dense.dim()].count(TABLE))
        return _in_new_pool(tokens[index], entries, layout, max_pages)

    def to_dense(self) -> Tensor:
        """A contiguous copy of the tensor that this stands for."""
        return self._read().contiguous()

    @property
    def pages_in_use(self) -> int:
        """The pages that living caches hold in this pool, which is what ``max_pages`` limits."""
        return int(self._pool.in_use().sum())

    @property
    def nbytes(self) -> int:
        """The size of the pool, free pages included, and of this cache's table."""
        return self._pool.buffers[0].nbytes + self._table.nbytes

    @property
    def shape(self) -> torch.Size:
        sizes = [*self._table.shape, *self._no_pages.shape[1:]]
        return torch.Size([sizes[dim] for dim in _dense_order(self._layout)])

    @property
    def ndim(self) -> int:
        return len(self._layout)

    @property
    def dtype(self) -> torch.dtype:
        return self._no_pages.dtype

    @property
    def device(self) -> torch.device:
        return self._no_pages.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[self._checked(dim)]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self._table.numel() * self._no_pages.shape[1] * self._no_pages.shape[2]

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"PagedCache(shape={list(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: object) -> PagedCache:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        table = self._table
        distinct, entries = table.unique(return_inverse=True)
        state = (self._pool.buffers[0][distinct], entries, self._layout, self._pool.max_pages)
        return rebuild_cache, (FORMAT_VERSION, *state)

    def index_select(self, dim: int, index: Tensor) -> Any:
        return self._along(dim, lambda x, dim: x.index_select(dim, index))

    def narrow(self, dim: int, start: int, length: int) -> Any:
        return self._along(dim, lambda x, dim: x.narrow(dim, start, length))

    def repeat_interleave(self, repeats: Any, dim: int | None = None, **keywords: Any) -> Any:
        if dim is None:
            return self._read().repeat_interleave(repeats, **keywords)
        return self._along(dim, lambda x, dim: x.repeat_interleave(repeats, dim, **keywords))

    def split(self, split_size: Any, dim: int = 0) -> Any:
        return self._along(dim, lambda x, dim: x.split(split_size, dim))

    def chunk(self, chunks: int, dim: int = 0) -> Any:
        return self._along(dim, lambda x, dim: x.chunk(chunks, dim))

    def select(self, dim: int, index: int) -> Any:
        return self._along(dim, lambda x, dim: x.select(dim, index), drops=True)

    def unbind(self, dim: int = 0) -> Any:
        return self._along(dim, lambda x, dim: x.unbind(dim), drops=True)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind(0))

    def expand(self, *sizes: Any) -> Any:
        wanted = _unpacked(sizes)
        if len(wanted) == self.ndim and all(
            size == -1 or size == own for size, own in zip(wanted[1:], self.shape[1:])
        ):
            return self._along(0, lambda x, _: x.expand(wanted[0], *x.shape[1:]))
        return self._read().expand(wanted)

    def permute(self, *dims: Any) -> PagedCache:
        order = [self._checked(dim) for dim in _unpacked(dims)]
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"permute needs each of {self.ndim} dimensions once, but got {order}.")
        layout = "".join([self._layout[dim] for dim in order])
        moved = [self._table_dim(dim) for dim in order if self._layout[dim] == TABLE]
        if moved == sorted(moved):
            return PagedCache(self._pool, self._no_pages, self._table, layout)
        return self._with(self._table.permute(moved), layout)

    def transpose(self, dim0: int, dim1: int) -> PagedCache:
        order = list(range(self.ndim))
        first, second = self._checked(dim0), self._checked(dim1)
        order[first], order[second] = second, first
        return self.permute(order)

    def contiguous(self, **keywords: Any) -> PagedCache:
        return self

    clone = detach = contiguous

    def to(self, *args: Any, **keywords: Any) -> Any:
        like = self._no_pages.to(*args, **keywords)
        if like.dtype == self.dtype and like.device == self.device:
            return self
        return self._read().to(*args, **keywords)

    def __getitem__(self, index: Any) -> Any:
        entries = list(index) if isinstance(index, tuple) else [index]
        gaps = [at for at, entry in enumerate(entries) if entry is Ellipsis]
        at = gaps[0] if gaps else len(entries)
        filling = [slice(None)] * (self.ndim - len(entries) + len(gaps))
        entries = entries[:at] + filling + entries[at + 1 :]
        if not _indexes_table(entries, self._layout):
            return self._read()[index]
        named = list(zip(self._layout, entries))
        table = self._table[tuple([entry for kind, entry in named if kind == TABLE])]
        return self._with(table, "".join([kind for kind, entry in named if not _is_int(entry)]))

    def __setitem__(self, index: Any, new: Any) -> None:
        raise _read_only("Assigning to an index")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'PagedCache' object has no attribute {name!r}")
        if name.endswith("_"):
            raise _read_only(name)
        needs_elements = not name.startswith(("new_", "is_", "requires_grad", "element_size"))
        return getattr(self._read() if needs_elements else self._no_pages, name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, constant_name(function)
        first_is_paged = len(args) > 0 and isinstance(args[0], PagedCache)
        in_place = name.endswith("_") or kwargs.get("inplace")
        if isinstance(kwargs.get("out"), PagedCache) or (first_is_paged and in_place):
            raise _read_only(name)
        if name in ("cat", "concat", "concatenate", "stack") and "out" not in kwargs:
            parts = args[0] if args else kwargs["tensors"]
            dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
            joined = _stack(parts, dim) if name == "stack" else _cat(parts, dim)
            if joined is not None:
                return joined
        elif first_is_paged and name in _FUNCTIONS and all(key in _KEYWORDS for key in kwargs):
            return getattr(args[0], name)(*args[1:], **kwargs)
        return function(*_dense(args), **{key: _dense(given) for key, given in kwargs.items()})

    def _read(self) -> Tensor:
        dense = READ(self._no_pages, self._pool.handle, self._table)
        if HEADS not in self._layout:
            return dense.squeeze(-2).permute(_dense_order(self._layout, heads=0))
        return dense.permute(_dense_order(self._layout))

    def _checked(self, dim: int) -> int:
        if not -self.ndim <= dim < self.ndim:
            raise IndexError(f"Dimension {dim} is out of range for a PagedCache of {self.ndim}.")
        return list(range(self.ndim))[dim]

    def _table_dim(self, dim: int) -> int:
        return self._layout[:dim].count(TABLE)

    def _with(self, table: Tensor, layout: str, sources: Sequence[Tensor] = ()) -> PagedCache:
        kept = KEEP(self._pool.handle, table, list(sources) or [self._table])
        return PagedCache(self._pool, self._no_pages, kept, layout)

    def _along(self, dim: int, change: Callable[[Tensor, int], Any], drops: bool = False) -> Any:
        """Apply an op that moves whole slices, to the table if it has the dimension."""
        dim, layout = self._checked(dim), self._layout
        if layout[dim] != TABLE:
            return change(self._read(), dim)
        changed = change(self._table, self._table_dim(dim))
        layout = layout[:dim] + layout[dim + 1 :] if drops else layout
        if isinstance(changed, Tensor):
            return self._with(changed, layout)
        return tuple([self._with(table, layout) for table in changed])

    def _shares_pool(self, other: Any) -> bool:
        paged = isinstance(other, PagedCache)
        return paged and other._pool is self._pool and other._layout == self._layout

    def _can_store(self, new: Any) -> bool:
        # Pages carry no derivatives, and while it is traced a tensor does not show its tangent.
        if not isinstance(new, Tensor) or _needs_gradient(new) or may_have_tangents():
            return False
        if new.dim() != self.ndim or new.dtype != self.dtype or new.device != self.device:
            return False
        return _as_pages(new, self._layout).shape[-2:] == self._no_pages.shape[1:]


# Functions of torch that do what the method of that name does, given these keywords at most.
_FUNCTIONS = (
    *("index_select", "narrow", "repeat_interleave", "split", "chunk", "select", "unbind"),
    *("permute", "transpose", "clone", "detach", "numel"),
)
_KEYWORDS = ("dim", "index", "start", "length", "repeats", "output_size", "chunks", "dim0", "dim1")

FORMAT_VERSION = 1


def rebuild_cache(
    version: int, pages: Tensor, entries: Tensor, layout: str, max_pages: int | None
) -> PagedCache:
    """What a pickled `PagedCache` calls."""
    if version != FORMAT_VERSION:
        raise ValueError(
            f"This PagedCache was saved in format {version}, but this version of ragged_compile "
            f"reads format {FORMAT_VERSION}."
        )
    with reading_saved("PagedCache"):
        _check_saved(pages, entries, layout)
        return _in_new_pool(pages, entries, layout, max_pages)


def _check_saved(pages: Tensor, entries: Tensor, layout: str) -> None:
    if pages.dim() != 3 or not pages.is_floating_point():
        raise ValueError(f"its pages are {pages.dtype} of shape {list(pages.shape)}")
    if entries.dtype != torch.int64 or (entries < 0).any():
        raise ValueError("its table does not hold page numbers")
    kinds = TABLE * entries.dim() + WIDTH + HEADS * (HEADS in layout or pages.shape[1] != 1)
    if sorted(layout) != sorted(kinds):
        raise ValueError(f"its layout, {layout!r}, does not fit its pages and its table")


def _in_new_pool(pages: Tensor, entries: Tensor, layout: str, max_pages: int | None) -> PagedCache:
    install("PagedCache", PagedCache)
    install("scatters")
    pool = PagePool(pages.device, max_pages)
    pool.add_buffer(pages)
    written = WRITE(pool.handle, pages)
    table = KEEP(pool.handle, written[entries], [written])
    return PagedCache(pool, mark_fixed(pages.new_empty(0, *pages.shape[1:])), table, layout)


def _layout_of(dense: Any, length_dim: Any, heads_dim: Any) -> str:
    if not isinstance(dense, Tensor) or not dense.is_floating_point():
        found = dense.dtype if isinstance(dense, Tensor) else type(dense).__name__
        raise TypeError(
            f"from_dense takes one floating-point tensor, but got {found}. "
            "Give keys and values a PagedCache each, or stack them first."
        )
    rank = dense.dim()
    if rank < 2:
        raise ValueError(f"A past needs a length and a width, but got shape {list(dense.shape)}.")
    if _needs_gradient(dense) or unpack_dual(dense).tangent is not None:
        raise ValueError(
            "A PagedCache carries no gradient or tangent, but this past has one. "
            "Decode under torch.no_grad(), or detach the past."
        )
    for name, dim in (("length_dim", length_dim), ("heads_dim", heads_dim)):
        optional = name == "heads_dim" and dim in ("auto", None)
        if not optional and (type(dim) is not int or not -rank <= dim < rank):
            raise ValueError(
                f"{name} must be one of the past's {rank} dimensions, but got {dim!r}."
            )
    *others, width = [dim for dim in range(rank) if dim != length_dim % rank]
    if heads_dim == "auto":
        heads_dim = others[-1] if rank >= 4 else None
    kinds = {width: WIDTH}
    if heads_dim is not None:
        if heads_dim % rank not in others:
            raise ValueError(f"heads_dim is {heads_dim}, which is the length or the width.")
        kinds[heads_dim % rank] = HEADS
    return "".join(kinds.get(dim, TABLE) for dim in range(rank))


def _dense_order(layout: str, heads: int = 1) -> list[int]:
    """For each dense dimension, its place in ``[*table, heads, width]``."""
    places = {HEADS: layout.count(TABLE), WIDTH: layout.count(TABLE) + heads}
    return [places.get(kind, layout[:dim].count(TABLE)) for dim, kind in enumerate(layout)]


def _as_pages(dense: Tensor, layout: str) -> Tensor:
    order = [
        dim for wanted in (TABLE, HEADS, WIDTH) for dim, kind in enumerate(layout) if kind == wanted
    ]
    return dense.permute(order) if HEADS in layout else dense.permute(order).unsqueeze(-2)


def _cat(parts: Sequence[Any], dim: int) -> PagedCache | None:
    first = next(part for part in parts if isinstance(part, PagedCache))
    dim, layout = first._checked(dim), first._layout
    if layout[dim] != TABLE:
        return None
    if not all(first._shares_pool(part) or first._can_store(part) for part in parts):
        return None
    for part in parts:
        if any(at != dim and part.shape[at] != size for at, size in enumerate(first.shape)):
            raise RuntimeError(
                f"Sizes must match except in dimension {dim}, but a PagedCache of shape "
                f"{list(first.shape)} is joined to shape {list(part.shape)}."
            )
    tables = [
        WRITE(first._pool.handle, _as_pages(part, layout))
        if isinstance(part, Tensor)
        else part._table
        for part in parts
    ]
    return first._with(torch.cat(tables, first._table_dim(dim)), layout, tables)


def _stack(parts: Sequence[Any], dim: int) -> PagedCache | None:
    first = parts[0]
    if not isinstance(first, PagedCache) or not all(first._shares_pool(part) for part in parts):
        return None
    dim, tables = list(range(first.ndim + 1))[dim], [part._table for part in parts]
    layout = first._layout[:dim] + TABLE + first._layout[dim:]
    return first._with(torch.stack(tables, first._table_dim(dim)), layout, tables)


def _needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _is_int(entry: Any) -> bool:
    return isinstance(entry, (int, torch.SymInt)) and not isinstance(entry, bool)


def _indexes_table(entries: list[Any], layout: str) -> bool:
    """Whether an index keeps every page whole, and leaves the dimensions in their order."""
    if len(entries) != len(layout):
        return False
    gathers = 0
    for kind, entry in zip(layout, entries):
        if isinstance(entry, slice):
            whole = entry.start is None and entry.stop is None and entry.step is None
            if kind != TABLE and not whole:
                return False
        elif kind != TABLE:
            return False
        elif (isinstance(entry, Tensor) and entry.dim() == 1) or (
            isinstance(entry, list) and all(_is_int(item) for item in entry)
        ):
            gathers += 1
        elif not _is_int(entry):
            return False
    return gathers <= 1


def _unpacked(given: Sequence[Any]) -> list[Any]:
    return list(given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given)


def _dense(given: Any) -> Any:
    if isinstance(given, PagedCache):
        return given._read()
    if isinstance(given, (tuple, list)) and not isinstance(given, torch.Size):
        items = [_dense(item) for item in given]
        return items if isinstance(given, list) else tuple(items)
    return given


def _read_only(what: str) -> TypeError:
    return TypeError(
        f"{what} would change a PagedCache in place, but other beams may share its pages. "
        "Build the new past with indexing and torch.cat, or call to_dense() first."
    )


def _on_dense(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return function(*_dense(operands[::-1] if reflected else operands))

    return method


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    setattr(PagedCache, f"__{_name}__", _on_dense(getattr(operator, _name)))
    setattr(PagedCache, f"__r{_name}__", _on_dense(getattr(operator, _name), reflected=True))
for _name in ("neg", "abs", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(PagedCache, f"__{_name}__", _on_dense(getattr(operator, _name)))
