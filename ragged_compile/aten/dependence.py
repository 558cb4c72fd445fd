"""Follow which of a few marked inputs each element of each tensor was computed from.

Every element has a word with one bit for each mark. An op that is not understood passes all of its
operands' marks to all of its results, so a missing mark proves that there is no dependence. A
marked value that reaches Python, where it could steer a branch, ends the analysis.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch.graphs import DispatchMode, real_tensors, schema, storages_in, tensors_in
from .._torch.kernels import FUSED_ATTENTION, storage_address
from .._torch.trees import map_tensors
from . import SHAPE_ONLY, overloads
from .rowwise import along, is_pointwise

aten = torch.ops.aten

_WORD = torch.int32
_PLAIN = (Tensor, torch.nn.Parameter)
# A score this low, beside an ordinary one, gets no weight and wins no maximum, whatever the data.
_HIDDEN, _SEEN = -1e8, -1e7
# Each element of the result is one of the first operand's, or a constant.
_MOVES = frozenset(overloads("cat stack repeat flip roll tril triu"))
_PRODUCTS = frozenset(overloads("mm bmm addmm baddbmm _int_mm"))
_ALONG_DIM = frozenset(overloads("sort sort.stable scatter.src scatter.value scatter_add"))
_SOFTMAXES = frozenset(overloads("_softmax _safe_softmax"))
_INTO_PYTHON = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class Unproven(Exception):
    """Why nothing is known, worded to follow "because"."""


def union(marks: Tensor, dims: Iterable[int]) -> Tensor:
    """The marks of all the elements along these dimensions, which keep a size of 1."""
    for dim in dims:
        while (size := marks.shape[dim]) > 1:
            half = (size + 1) // 2
            marks = marks.narrow(dim, 0, half) | marks.narrow(dim, size - half, half)
    return marks


def _all_of(marks: Tensor) -> int:
    return int(union(marks.flatten(), [0])) if marks.numel() else 0


class Dependence(DispatchMode):
    def __init__(self, may_branch: Collection[str] = ()) -> None:
        """Code in the modules ``may_branch`` only chooses between ways to the same result."""
        super().__init__()
        self.mask_marks = 0  # a zero that has no other marks than these hides what it multiplies
        self._may_branch = may_branch
        # By storage, so that views need no rule. Holding each keeps its address from being reused.
        self._words: dict[int, tuple[Any, Tensor]] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), _IntoPython(self), self:
            yield

    def is_marked(self, tensor: Tensor) -> bool:
        return type(tensor) in _PLAIN and storage_address(tensor.untyped_storage()) in self._words

    def marks(self, tensor: Tensor) -> Tensor:
        if not self.is_marked(tensor):
            return torch.zeros((), dtype=_WORD).expand(tensor.shape)
        storage, words = self._words[storage_address(tensor.untyped_storage())]
        if len(words) * tensor.itemsize != storage.nbytes():
            raise Unproven("it reads a tensor's memory as another type")
        return words.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def mark(self, tensor: Tensor, marks: Tensor) -> Tensor:
        if not self.is_marked(tensor):
            storage = tensor.untyped_storage()
            words = torch.zeros(storage.nbytes() // tensor.itemsize, dtype=_WORD)
            self._words[storage_address(storage)] = storage, words
        self.marks(tensor).copy_(marks.clone())
        return tensor

    def by_row(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """For a function that is known to make each row from the same row of each operand."""

        def run(*operands: Tensor) -> Tensor:
            with real_tensors():
                rows = (union(self.marks(given), [-1]) for given in operands)
                return self.mark(function(*operands), functools.reduce(operator.or_, rows))

        return run

    def check_branch(self, tensor: Tensor) -> None:
        frame: Any = sys._getframe()
        while frame is not None and frame.f_globals.get("__name__") not in self._may_branch:
            frame = frame.f_back
        if frame is None and self.is_marked(tensor) and self.marks(tensor).any():
            raise Unproven("its Python code reads a value that is computed from the batch")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = tensors_in((args, kwargs))
        if any(type(given) not in _PLAIN for given in operands):
            return NotImplemented  # a subclass first writes the op in terms of plain tensors
        if op is FUSED_ATTENTION:
            with self:
                return _written_out_attention(*args, **kwargs), args[0].new_empty(0)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Unproven("it draws random numbers")
        marked = list(filter(self.is_marked, operands))
        if torch.Tag.data_dependent_output in op.tags or _has_unknown_size(op, args):
            for given in marked:
                self.check_branch(given)
        if not marked or op in SHAPE_ONLY:
            return op(*args, **kwargs)
        with self:
            found = op.decompose(*args, **kwargs)
        if found is not NotImplemented:
            return found
        found = op(*args, **kwargs)
        formal = schema(op).arguments
        named = {a.name: a.default_value for a in formal}
        named |= dict(zip(named, args)) | kwargs
        written = [named[a.name] for a in formal if a.alias_info and a.alias_info.is_write]
        written = [] if torch.Tag.inplace_view in op.tags else tensors_in(written)
        older = storages_in(operands)
        for result in (*written, *(x for x in tensors_in(found) if not storages_in(x) & older)):
            self.mark(result, self._of_result(op, named))
        return found

    def _of_result(self, op: Any, named: dict[str, Any]) -> Tensor:
        given = list(named.values())
        marks = [self.marks(operand) for operand in tensors_in(given)]
        if op is aten.mul.Tensor and len(marks) == 2 and self.mask_marks:
            gates = [(x == 0) & (own & ~self.mask_marks == 0) for x, own in zip(given, marks)]
            return (marks[0] | marks[1]).where(~gates[0], marks[0]).where(~gates[1], marks[1])
        if op is aten.convolution.default and not any(map(self.is_marked, tensors_in(given[1:]))):
            return union(marks[0], range(1, marks[0].dim()))
        if op is aten.linalg_solve_triangular.default:
            return union(marks[0], [-2, -1]) | union(marks[1], [-2, -1])
        if is_pointwise(op) or is_pointwise(_out_of_place(op)) or op is aten.copy_.default:
            return functools.reduce(operator.or_, marks)
        if op in _MOVES:
            return op(*map_tensors(self.marks, given))
        if op is aten.constant_pad_nd.default:
            return op(marks[0], named["pad"])
        if op is aten.embedding.default and not self.is_marked(given[0]):
            return marks[1][..., None]
        if op is aten.index.Tensor and (picked := self._of_index(*given)) is not None:
            return picked
        if op is aten.index_select.default and not self.is_marked(named["index"]):
            return op(marks[0], *given[1:])
        if op is aten.gather.default:
            free = [named["dim"]] if self.is_marked(named["index"]) else []
            return op(union(marks[0], free).expand(marks[0].shape), *given[1:3]) | marks[1]
        if op in _PRODUCTS:
            return self._of_product(*tensors_in(given)[::-1])
        if op in _SOFTMAXES or op is aten.max.dim:
            scores, dim = given[:2]
            is_hidden = (scores <= _HIDDEN) & (scores.amax(dim, keepdim=True) > _SEEN)
            is_hidden |= scores == -torch.inf
            seen = union(marks[0].masked_fill(is_hidden, 0), [dim])
            if op in _SOFTMAXES:
                return seen.where(~is_hidden, 0)
            return seen if named["keepdim"] else seen.squeeze(dim)
        call = along(op, named, Tensor.dim)
        dims = [named["dim"]] if op in _ALONG_DIM or _out_of_place(op) in _ALONG_DIM else None
        rows = tensors_in(given if dims else [named[name] for name in call.rows] if call else ())
        others = [x for x in tensors_in(given) if not any(x is row for row in rows)]
        if rows and rows[0].dim() and not any(map(self.is_marked, others)):
            dims = dims or sorted(call.dims if call else ())
            joined = functools.reduce(operator.or_, (union(self.marks(x), dims) for x in rows))
            return joined.squeeze(dims) if call and call.dropped else joined
        return torch.tensor(functools.reduce(operator.or_, map(_all_of, marks)), dtype=_WORD)

    def _of_index(self, source: Tensor, indices: list[Tensor | None]) -> Tensor | None:
        """A marked index could have picked any element along its dimension."""
        places = [at for at, index in enumerate(indices) if index is not None]
        given = tensors_in(indices)
        if places[-1] - places[0] >= len(places) or any(index.itemsize == 1 for index in given):
            return None
        free = [at for at, index in zip(places, given) if self.is_marked(index)]
        picked = aten.index(union(self.marks(source), free).expand(source.shape), indices)
        chosen = functools.reduce(operator.or_, map(self.marks, given))
        return picked | chosen[(..., *[None] * (source.dim() - places[-1] - 1))]

    def _of_product(self, right: Tensor, left: Tensor, addend: Tensor | None = None) -> Tensor:
        """A weight that is a constant 0, as a hidden key's is, passes nothing on."""
        weights, values = self.marks(left), self.marks(right)
        found = union(weights, [-1])
        if self.is_marked(right):
            counts = ((left != 0) | (weights != 0))[..., None]
            found = found | union(values[..., None, :, :] * counts, [-2]).squeeze(-2)
        return found if addend is None else found | self.marks(addend)


class _IntoPython(TorchFunctionMode):
    """These reach a tensor's values with no op."""

    def __init__(self, dependence: Dependence) -> None:
        super().__init__()
        self.dependence = dependence

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _INTO_PYTHON:
            with real_tensors():
                self.dependence.check_branch(args[0])
        return func(*args, **(kwargs or {}))


@functools.cache
def _out_of_place(op: Any) -> Any:
    name, _, overload = op.__name__.partition(".")
    return getattr(getattr(aten, name.removesuffix("_"), None), overload, None)


def _has_unknown_size(op: Any, args: Any) -> bool:
    if op is aten.index.Tensor:
        return any(index.itemsize == 1 for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags


def _written_out_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """In the layout of the fused op's result, which the model may rely on."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (query.float() @ key.float().mT) * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).tril() == 0, -torch.inf)
    weights = aten._safe_softmax(scores if attn_mask is None else scores + attn_mask, -1)
    mixed = (weights @ value.float()).to(query.dtype)
    return mixed.transpose(1, 2).contiguous().transpose(1, 2)
