"""Compare a compiled function with eager, call by call."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile._torch.trees import named_leaves
from ragged_compile.testing.compare import (
    TOLERANCES,
    Tolerance,
    first_difference,
    is_ragged,
    values_in,
)
from ragged_compile.testing.graphs import GraphLog, assert_max_graphs, record_graphs


class _Observation(NamedTuple):
    values: dict[str, Any]  # the outputs, the inputs after the call, and the gradients
    dense_outputs: dict[str, Tensor]


def _tensors(tree: Any, path: str) -> dict[str, Tensor]:
    return {name: leaf for name, leaf in named_leaves(tree, path) if isinstance(leaf, Tensor)}


def _trainable(tree: Any, path: str) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in _tensors(tree, path).items() if tensor.requires_grad}


def _copy_inputs(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Copy the arguments, keeping strides and shared storage; modules are not copied."""
    memo: dict[int, Any] = {id(arg): arg for arg in args if callable(arg)}
    for tensor in _tensors(args, "").values():
        if tensor.is_nested:
            memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        elif not tensor.is_leaf:
            # deepcopy refuses these. The clone lets the function write to it, as it may here.
            memo[id(tensor)] = copy.deepcopy(tensor.detach()).requires_grad_().clone()
    return copy.deepcopy(args, memo)


def _gradients(output: Any, sources: dict[str, Tensor]) -> dict[str, Tensor]:
    """Differentiate a fixed random weighting of the outputs; unused sources get zeros."""
    generator = torch.Generator().manual_seed(0)
    terms = []
    for value in values_in(output, "").values():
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
) -> _Observation:
    args = _copy_inputs(args)
    sources = _trainable(args, "input") | weights
    with torch.random.fork_rng(devices=[]):
        output = fn(*args)
    values = values_in(output, "output") | values_in(args, "input")
    if gradients and torch.is_grad_enabled():
        for path, gradient in _gradients(output, sources).items():
            values |= values_in(gradient, path)
    outputs = _tensors(output, "output").items()
    return _Observation(values, {path: t for path, t in outputs if not is_ragged(t)})


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """List the strides that locate some element; the others are arbitrary."""
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return ()
    return tuple(stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1)


def _stride_difference(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    for path, got in actual.items():
        if path in expected and _strides(got) != _strides(expected[path]):
            strides = f"strides are {got.stride()}, but eager's are {expected[path].stride()}"
            return f"{path} differs from eager: {strides}"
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
            of sequences. A function that keeps state between calls needs a second instance here.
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

    def tolerance(dtype: torch.dtype) -> Tolerance:
        default = TOLERANCES.get(dtype, 0.0)
        return Tolerance(default if rtol is None else rtol, default if atol is None else atol)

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
            difference = first_difference(actual.values, expected.values, tolerance)
            if check_strides and not difference:
                difference = _stride_difference(actual.dense_outputs, expected.dense_outputs)
            if difference:
                raise AssertionError(f"call {number}: {difference}")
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
