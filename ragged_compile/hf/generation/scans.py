"""Our kernel for the gated delta rule, in the prefill of a recurrent layer, which no graph holds.

A model computes the rule in chunks, by a function with the parameters of flash-linear-attention's.
A copy of the layer calls the kernel in place of any such function that a trial shows to agree.
"""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ragged_compile._torch.modules import children_of, shallow_copy
from ragged_compile.ops.recurrence import DELTA_SCAN

_OPERANDS = ("query", "key", "value", "g", "beta")
_PARAMETERS = {*_OPERANDS, "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"}
_TRIAL_TOKENS = 70  # more than one chunk


def with_scans(module: nn.Module, known: dict[int, Any]) -> Any:
    """The module itself, unless it or one inside it names such a function.

    A model's layers share ``known``, so that each function has one trial.
    """
    children = {
        name: None if child is None else with_scans(child, known)
        for name, child in children_of(module).items()
    }
    forward = type(module).forward
    inner = inspect.unwrap(forward)
    names = inner.__code__.co_names if type(inner) is types.FunctionType else ()
    scans = {
        name: known.get(id(found)) or known.setdefault(id(found), _Scan(found))
        for name in names
        if _may_be_the_rule(found := inner.__globals__.get(name))
    }
    if not scans and children == children_of(module):
        return module
    # What a forward sets on a copy would be lost.
    if (
        type(inner) is not types.FunctionType
        or _may_set_attributes(inner)
        or "forward" in vars(module)
    ):
        return module
    copy = shallow_copy(module)
    children_of(copy).update(children)
    if scans:
        vars(copy)["forward"] = _with_globals(forward, scans).__get__(copy)
    return copy


def _may_set_attributes(function: types.FunctionType) -> bool:
    is_stock = function.__globals__["__name__"].startswith("transformers.")
    return not is_stock or any(
        step.opname == "STORE_ATTR" for step in dis.get_instructions(function)
    )


def _may_be_the_rule(found: Any) -> bool:
    """One of the user's may do more than compute."""
    function = _function_of(found)
    is_stock = type(function) is types.FunctionType and all(
        each.__globals__["__name__"].startswith(("transformers.", "kernels."))
        for each in (function, inspect.unwrap(function))
    )
    return is_stock and _signature(found).parameters.keys() >= _PARAMETERS


def _function_of(found: Any) -> Any:
    """transformers makes a module of a function that the hub has kernels for."""
    return type(found).forward if isinstance(found, nn.Module) else found


def _signature(found: Any) -> inspect.Signature:
    return inspect.signature(found.forward if isinstance(found, nn.Module) else found)


def _with_globals(function: Any, names: dict[str, Any]) -> Any:
    """A copy that finds these names, inside copies of its decorators."""
    scope, cells = function.__globals__ | names, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        new, scope = types.CellType(_with_globals(inner, names)), function.__globals__
        cells = tuple(
            new if c != types.CellType() and c.cell_contents is inner else c for c in cells
        )
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Scan:
    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stock, self.signature = stock, _signature(stock)
        self.agrees: dict[Any, bool] = {}  # by the form of a call

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        call = self.signature.bind(*args, **keywords)
        call.apply_defaults()
        named = call.arguments
        others = {name: x for name, x in (named | call.kwargs).items() if name not in _PARAMETERS}
        operands = [named[name] for name in _OPERANDS]
        # Offsets would cut a row into sequences.
        is_cut = any(x is not None for name, x in others.items() if "seq" in name)
        if is_cut or not all(type(x) is Tensor and x.is_cpu and x.numel() for x in operands):
            return self.stock(*args, **keywords)
        normalizes = named["use_qk_l2norm_in_kernel"]
        form = (
            normalizes,
            named["initial_state"] is None,
            *((x.dtype, x.shape[2:]) for x in operands),
        )
        if form not in self.agrees:
            self.agrees[form] = self._trial(call)
        if not self.agrees[form]:
            return self.stock(*args, **keywords)
        output, state = _scan(operands, named["initial_state"], normalizes)
        return output, state if named["output_final_state"] else None

    def _trial(self, real: inspect.BoundArguments) -> bool:
        call, generator = self.signature.bind(*real.args, **real.kwargs), torch.Generator()
        named = call.arguments

        def drawn(like: Tensor, *sizes: int) -> Tensor:
            return torch.rand(*sizes, generator=generator).to(like.dtype)

        for name in _OPERANDS:
            x = drawn(named[name], 2, _TRIAL_TOKENS, *named[name].shape[2:])
            named[name] = -x / 8 if name == "g" else x if name == "beta" else (x - 0.5) / 8
        if (state := named["initial_state"]) is not None:
            state = named["initial_state"] = drawn(state, 2, *state.shape[1:])
        named["output_final_state"] = True
        try:
            found = _scan([named[x] for x in _OPERANDS], state, named["use_qk_l2norm_in_kernel"])
            expected = self.stock(*call.args, **call.kwargs)
            return all(map(_is_near, found, expected)) and len(expected) == 2
        except (RuntimeError, TypeError, ValueError, IndexError):
            return False


def _is_near(found: Tensor, expected: Tensor) -> bool:
    tolerance = max(1e-4, torch.finfo(found.dtype).eps)
    is_alike = (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return is_alike and bool(
        (found - expected).float().norm() <= tolerance * expected.float().norm()
    )


def _scan(operands: Sequence[Tensor], state: Any, normalizes: bool) -> tuple[Tensor, Tensor]:
    """The operands are ``[batch, tokens, heads, ...]``, and ``g`` is the logarithm of the decay."""
    query, key, value, g, beta = operands
    batch, tokens, heads, width = value.shape
    pair = [x.float() for x in (query, key)]
    if normalizes:
        pair = [x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in pair]
    if (group := heads // key.shape[2]) > 1:
        pair = [x.repeat_interleave(group, 2) for x in pair]
    state = pair[0].new_zeros(batch, heads, key.shape[3], width) if state is None else state.float()
    decay, rate = (x.reshape(batch, tokens, heads, -1) for x in (g.float().exp(), beta.float()))
    state, output = DELTA_SCAN(
        state, decay, pair[1], value.float(), rate, pair[0] * key.shape[3] ** -0.5
    )
    return output.to(query.dtype), state
