"""Compare a compiled function with eager, call by call."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile.testing.graphs import GraphLog, assert_max_graphs, record_graphs

# Relative and absolute; wide enough for sums taken in another order. Other dtypes are exact.
TOLERANCES = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}


class Item(NamedTuple):
    value: Any
    is_row: bool = False  # of a ragged tensor, whose strides say nothing about a dense one's


Record = dict[str, Item]


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield every tensor and plain value inside ``value``, with the path to it."""
    if isinstance(value, (Tensor, bool, int, float, complex, str, type(None))):
        yield path, value
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _leaves(f"{path}[{index}]", item)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{path}[{key!r}]", item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _leaves(f"{path}.{field.name}", getattr(value, field.name))


def _is_ragged(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_nested or hasattr(value, "to_padded"))


def _contents(path: str, value: Any) -> Iterator[tuple[str, Item]]:
    """Like ``_leaves``, but ragged tensors give their rows and text tensors their strings."""
    for name, leaf in _leaves(path, value):
        if _is_ragged(leaf):
            rows = _leaves(name, leaf.unbind(getattr(leaf, "batch_dim", 0)))
            yield from ((row_name, Item(row, is_row=True)) for row_name, row in rows)
        elif hasattr(leaf, "to_strings"):
            yield name, Item((leaf.tolist(), tuple(leaf.shape), _strides(leaf)))
        else:
            yield name, Item(leaf)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """List the strides that locate some element; the others are arbitrary."""
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return ()
    return tuple(stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1)


def _trainable(path: str, value: Any) -> dict[str, Tensor]:
    leaves = _leaves(path, value)
    return {name: leaf for name, leaf in leaves if getattr(leaf, "requires_grad", False)}


def _copy_inputs(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Copy the arguments, keeping strides and shared storage; modules are not copied."""
    memo: dict[int, Any] = {id(arg): arg for arg in args if callable(arg)}
    for tensor in _trainable("", args).values():
        if not tensor.is_leaf:
            # deepcopy refuses these. The clone lets the function write to it, as it may here.
            memo[id(tensor)] = copy.deepcopy(tensor.detach()).requires_grad_().clone()
    for _, tensor in _leaves("", args):
        if getattr(tensor, "is_nested", False):
            memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return copy.deepcopy(args, memo)


def _gradients(output: Any, sources: dict[str, Tensor]) -> dict[str, Tensor]:
    """Differentiate a fixed random weighting of the outputs; unused sources get zeros."""
    generator = torch.Generator().manual_seed(0)
    terms = []
    for _, (value, _) in _contents("", output):
        if isinstance(value, Tensor):
            weight = torch.randn(value.shape, generator=generator).to(value.device)
            if value.requires_grad:
                terms.append((value * weight).sum().real.cpu())
    if not terms or not sources:
        return {}
    found = torch.autograd.grad(torch.stack(terms).sum(), list(sources.values()), allow_unused=True)
    return {
        f"gradient of {path}": torch.zeros_like(source) if gradient is None else gradient
        for (path, source), gradient in zip(sources.items(), found)
    }


def _observe(
    fn: Callable[..., Any], args: tuple[Any, ...], weights: dict[str, Tensor], gradients: bool
) -> Record:
    args = _copy_inputs(args)
    sources = _trainable("input", args) | weights
    with torch.random.fork_rng(devices=[]):
        output = fn(*args)
    record = dict(_contents("output", output)) | dict(_contents("input", args))
    if gradients and torch.is_grad_enabled():
        for path, gradient in _gradients(output, sources).items():
            record.update(_contents(path, gradient))
    return record


def _difference(
    actual: Any, expected: Any, rtol: float | None, atol: float | None, strides: bool
) -> str | None:
    if isinstance(expected, Tensor) or isinstance(actual, Tensor):
        if not (isinstance(expected, Tensor) and isinstance(actual, Tensor)):
            return f"got {type(actual).__name__}, but eager gives {type(expected).__name__}"
    elif not isinstance(expected, (float, complex)):
        return None if actual == expected else f"got {actual!r}, but eager gives {expected!r}"
    default = TOLERANCES.get(getattr(expected, "dtype", torch.float32), 0.0)
    try:
        torch.testing.assert_close(
            actual,
            expected,
            rtol=default if rtol is None else rtol,
            atol=default if atol is None else atol,
            equal_nan=True,
        )
    except (AssertionError, TypeError) as error:
        return str(error)
    if strides and isinstance(expected, Tensor) and _strides(actual) != _strides(expected):
        return f"strides are {actual.stride()}, but eager's are {expected.stride()}"
    return None


def assert_matches_eager(
    fn: Callable[..., Any],
    inputs: Iterable[Any],
    *,
    backend: str | Callable[..., Any] = "ragged",
    compiler: Callable[..., Any] | None = None,
    reference: Callable[..., Any] | None = None,
    max_graphs: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    check_strides: bool = True,
    check_gradients: bool = True,
    **compile_options: Any,
) -> GraphLog:
    """Compile ``fn`` afresh, and check each call against eager.

    Compares the outputs' values, shapes, dtypes and strides, the inputs after the call, and the
    gradients of the inputs and of a module's parameters. Each side gets its own copy of the inputs.

    Args:
        inputs: One tuple of arguments for each call; a lone tensor stands for a tuple of one.
        compiler: Used in place of ``torch.compile`` and ``backend``, such as
            ``ragged_compile.compile``.
        reference: The oracle, if it is not ``fn`` itself. It may return a ragged tensor as a list
            of rows. A function that keeps state between calls needs a second instance here.
        max_graphs: Also fail if the calls compile more graphs than this.
        compile_options: Passed to the compiler: ``fullgraph``, ``dynamic``, ``options`` and so on.
    """
    __tracebackhide__ = True
    if isinstance(inputs, Tensor):
        raise TypeError("inputs must be a list with one tuple of arguments for each call")
    calls = [tuple(args) if isinstance(args, (tuple, list)) else (args,) for args in inputs]
    if not calls:
        raise ValueError("inputs is empty, so nothing would be checked")
    oracle = fn if reference is None else reference
    torch.compiler.reset()
    if compiler is None:
        compiled = torch.compile(fn, backend=backend, **compile_options)
    else:
        compiled = compiler(fn, **compile_options)

    weights = _parameters(fn)
    oracle_weights = _parameters(oracle) if isinstance(oracle, torch.nn.Module) else weights
    if not weights:
        oracle_weights = {}
    counting: contextlib.AbstractContextManager[GraphLog]
    counting = record_graphs() if max_graphs is None else assert_max_graphs(max_graphs)
    with counting as log:
        for number, args in enumerate(calls, 1):
            expected = _observe(oracle, args, oracle_weights, check_gradients)
            actual = _observe(compiled, args, weights, check_gradients)
            for path in expected | actual:
                if path not in actual or path not in expected:
                    difference = "is missing" if path in expected else "is absent in eager"
                    raise AssertionError(f"call {number}: {path} {difference}")
                got, wanted = actual[path], expected[path]
                is_dense_output = path.startswith("output") and not (got.is_row or wanted.is_row)
                strides = check_strides and is_dense_output
                if found := _difference(got.value, wanted.value, rtol, atol, strides):
                    raise AssertionError(f"call {number}: {path} differs from eager: {found}")
    if log.fell_back:
        raise AssertionError(f"some calls ran in eager, and so were not checked:\n{log}")
    if log.graphs == 0:
        raise AssertionError("nothing was compiled, so eager was compared with itself")
    return log


def _parameters(fn: Callable[..., Any]) -> dict[str, Tensor]:
    module = getattr(fn, "__self__", fn)
    if not isinstance(module, torch.nn.Module):
        return {}
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
