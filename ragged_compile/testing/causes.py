"""Turn a failed Dynamo guard into what changed and what to do about it."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._torch.trees import named_leaves

# Enough for a KV cache's layers, and little enough that a large model is not walked in full.
OBJECT_DEPTH = 3
MAX_LEAVES = 4096

MAKE_DYNAMIC = (
    "compile with ragged_compile.compile or dynamic=True, so that the first graph serves all sizes"
)
SPECIAL_SIZE = (
    "torch gives sizes 0 and 1 graphs of their own: allow for one more graph and warm it up, or "
    "keep this size at 2 or more"
)
SIZE_CONDITION = (
    "the code or the compiler branches on this size: remove the branch, or allow for one graph on "
    "each side of it"
)
EQUAL_SIZES = (
    "these sizes were equal when traced, so torch took them for one: compile with "
    "ragged_compile.compile, or make them differ in the first call"
)
SAME_KIND = "convert the input before the call, or allow for one graph for each kind of input"
PYTHON_VALUE = "pass a value that changes as a tensor, or allow for one graph for each value"
PYTHON_NUMBER = (
    "pass a number that changes as a tensor; under ragged_compile.compile it may start as a "
    "constant, and becomes a symbol once it is seen to change, which costs one more graph"
)
SAME_OBJECT = "create the object once and reuse it, or keep it outside the compiled function"
SAME_MODE = "make every call in the same mode, or allow for one graph for each mode"
LIST_LENGTH = (
    "loops over a container are unrolled: pass one stacked tensor or a VarLenTensor in its place"
)
READ_LOGS = "keep this condition true on every call; TORCH_LOGS=recompiles shows all failed guards"


class Cause(NamedTuple):
    change: str
    advice: str


@dataclass(frozen=True)
class Layout:
    """What a graph may assume about one tensor."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


Snapshot = dict[str, Layout]


def _tensors(path: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors inside ``value`` under the names that guards use for them."""
    leaves = named_leaves(value, path, OBJECT_DEPTH, mapping=dict)
    for name, leaf in itertools.islice(leaves, MAX_LEAVES):
        if isinstance(leaf, torch.Tensor):
            if leaf.layout == torch.strided and not leaf.is_nested:
                yield name, leaf
            if hasattr(leaf, "__tensor_flatten__"):
                for inner in leaf.__tensor_flatten__()[0]:
                    yield from _tensors(f"{name}.{inner}", getattr(leaf, inner))


def take_snapshot(variables: Mapping[str, Any]) -> Snapshot:
    """Record the layout of every tensor that a frame received."""
    snapshot = {}
    for name, value in variables.items():
        # Pytree cannot walk a container that holds itself.
        with contextlib.suppress(RecursionError):
            for path, t in _tensors(name, value):
                snapshot[path] = Layout(t.shape, t.stride(), t.dtype, t.device, t.requires_grad)
    return snapshot


def _size_change(path: str, dim: int, old: int, new: int, advice: str) -> Cause:
    change = f"{path}: size of dimension {dim} went from {old} to {new}"
    return Cause(change, SPECIAL_SIZE if min(old, new) < 2 else advice)


def _tensor_change(path: str, old: Layout, new: Layout, guard: str) -> Cause | None:
    for field in ("dtype", "device", "requires_grad"):
        before, after = getattr(old, field), getattr(new, field)
        if before != after:
            return Cause(f"{path}: {field} went from {before} to {after}", SAME_KIND)
    if len(old.size) != len(new.size):
        change = f"{path}: number of dimensions went from {len(old.size)} to {len(new.size)}"
        return Cause(change, SAME_KIND)
    if "stride" in guard and old.stride != new.stride:
        change = f"{path}: strides went from {old.stride} to {new.stride}"
        return Cause(change, "call .contiguous() on the input before the call")
    return None


def _explain_tensors(guard: str, note: str, old: Snapshot, new: Snapshot) -> Cause | None:
    if fixed := re.match(
        r"tensor '(.+)' size mismatch at index (\d+)\. expected (\d+), actual (\d+)", guard
    ):
        dim, before, after = map(int, fixed.groups()[1:])
        return _size_change(fixed[1], dim, before, after, MAKE_DYNAMIC)

    causes = []
    for path in old.keys() & new.keys():
        name = rf"(?<![\w.]){re.escape(path)}"
        if not re.search(name + r"('|\.size\(|\.stride\()", guard):
            continue
        if cause := _tensor_change(path, old[path], new[path], guard):
            return cause
        for dim in {int(found) for found in re.findall(name + r"\.size\(\)\[(\d+)\]", guard)}:
            before, after = old[path].size[dim], new[path].size[dim]
            if before != after:
                advice = EQUAL_SIZES if "duck sizing" in note else SIZE_CONDITION
                causes.append(_size_change(path, dim, before, after, advice))
    if not causes:
        return None
    causes.sort(key=lambda cause: (cause.advice != SPECIAL_SIZE, cause.change))
    return Cause("; ".join(cause.change for cause in causes), causes[0].advice)


def _explain_python(guard: str, evaluate: Callable[[str], Any]) -> Cause | None:
    if mode := re.match(r"GLOBAL_STATE changed: (.+)", guard):
        return Cause(f"torch's global state changed: {mode[1].strip()}", SAME_MODE)
    if guard.startswith("BACKEND_MATCH"):
        advice = "call torch.compile once, and reuse what it returns"
        return Cause("the backend or its options changed", advice)
    if guard.startswith("Cache line invalidated"):
        return Cause("an object that the graph depended on was freed", SAME_OBJECT)
    if length := re.fullmatch(r"len\((.+)\) == (\d+)", guard):
        change = f"{length[1]}: length went from {length[2]} to {evaluate(f'len({length[1]})')}"
        return Cause(change, LIST_LENGTH)
    if check := re.match(r"___check_(type|obj)_id\((.+?), \d+\)", guard):
        if check[1] == "obj":
            return Cause(f"{check[2]}: is another object", SAME_OBJECT)
        return Cause(f"{check[2]}: type changed to {type(evaluate(check[2])).__name__}", SAME_KIND)
    if wrong_type := re.match(r"expected type of '(.+?)' to be a tensor", guard):
        now = type(evaluate(wrong_type[1])).__name__
        return Cause(f"{wrong_type[1]}: type changed to {now}", SAME_KIND)
    if constant := re.fullmatch(r"([\w.\[\]']+) (?:==|is) (.+)", guard):
        value = evaluate(constant[1])
        if isinstance(value, torch.Tensor):
            return Cause(f"{constant[1]}: went from {constant[2]} to a tensor", SAME_KIND)
        advice = SAME_MODE if constant[1].endswith(".training") else PYTHON_VALUE
        if type(value) in (int, float):
            advice = PYTHON_NUMBER
        return Cause(f"{constant[1]}: went from {constant[2]} to {value!r}", advice)
    return None


def explain(reason: str, old: Snapshot, new: Snapshot, scope: Mapping[str, Any]) -> Cause:
    """Explain one guard's failure; ``scope`` holds the variables that the guard names."""
    guard, _, note = reason.partition("\n")[0].partition("  # ")
    guard = guard.strip()
    try:
        # Guards are Python expressions that Dynamo wrote, and has itself just evaluated.
        cause = _explain_tensors(guard, note, old, new) or _explain_python(
            guard, lambda source: eval(source, dict(scope))
        )
    except (NameError, AttributeError, LookupError, TypeError, SyntaxError):
        cause = None
    return cause or Cause(f"this guard failed: {guard}", READ_LOGS)
