"""Symbolic sizes: questions that add no guard, and sizes as graph nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.functions import FloorDiv, Max, Mod, PythonMod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

Size = int | torch.SymInt

# Stands in for a size that depends on data, where only a cost is at stake.
UNKNOWN_SIZE_HINT = 256


def provably(condition: Any) -> bool:
    """Whether a condition on sizes holds for every input that this graph accepts."""
    return statically_known_true(condition)


def expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def hint(size: Size) -> int:
    """The size in the example that is being compiled. For costs, never for legality."""
    if not isinstance(size, torch.SymInt):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    value = size.node.expr.xreplace(size.node.shape_env.backed_var_to_val)
    return int(value.xreplace(dict.fromkeys(value.free_symbols, sympy.Integer(UNKNOWN_SIZE_HINT))))


def expect_to_vary(tensor: torch.Tensor, *dims: int) -> None:
    """Trace these sizes as symbols of their own from the first call. The mark adds no guard."""
    tensor._dynamo_propagated_dynamic_indices = set(dims)  # type: ignore[attr-defined]


def build_size(graph: Graph, size: sympy.Expr, symbols: Mapping[sympy.Symbol, Node]) -> Node:
    """Add the arithmetic for ``size`` at the graph's insertion point."""
    tracer = GraphAppendingTracer(graph)
    proxies = {symbol: Proxy(symbols[symbol], tracer) for symbol in size.free_symbols}
    return sympy_interp(PythonReferenceAnalysis, proxies, size).node


def merge_equal_sizes(fake_mode: Any) -> None:
    """Make ``a`` and ``b`` one symbol where a guard such as ``past + a == past + b`` holds.

    Torch does not cancel the common terms, so it could not prove that the two are equal.
    """
    shape_env = fake_mode.shape_env
    pending = [guard.expr for guard in shape_env.guards if isinstance(guard.expr, sympy.Eq)]
    while True:
        gaps = (sympy.expand(shape_env.replace(guard.lhs - guard.rhs)) for guard in pending)
        pairs = (list(gap.free_symbols) for gap in gaps if _is_difference_of_symbols(gap))
        if (pair := next(pairs, None)) is None:
            return
        shape_env._maybe_guard_rel(sympy.Eq(*sorted(pair, key=str)))
        if shape_env.replace(pair[0] - pair[1]) != 0:
            return


def _is_difference_of_symbols(gap: sympy.Expr) -> bool:
    terms = gap.as_coefficients_dict()
    return len(terms) == 2 and all(term.is_Symbol for term in terms) and sum(terms.values()) == 0


def guards_of(fake_mode: Any) -> list[sympy.Basic]:
    return [guard.expr for guard in fake_mode.shape_env.guards]


def guards_added(fake_mode: Any, earlier: list[sympy.Basic]) -> list[sympy.Basic]:
    """The guards since ``earlier`` that may reject an input which those accept."""

    shape_env = fake_mode.shape_env
    equalities = [guard for guard in earlier if isinstance(guard, sympy.Eq)]
    remainders = {shape_env.replace(guard.lhs) for guard in equalities if guard.rhs == 0}

    def divide(whole: sympy.Expr, part: sympy.Expr) -> sympy.Expr:
        is_exact = any(kind(whole, part) in remainders for kind in (Mod, PythonMod))
        return whole / part if is_exact else FloorDiv(whole, part)

    def gap(guard: Any) -> sympy.Expr:
        return sympy.cancel(shape_env.replace(guard.lhs - guard.rhs).replace(FloorDiv, divide))

    def is_implied(guard: sympy.Basic) -> bool:
        """Such as ``8 * a == 8 * b`` given ``a == b``, or ``a // b * b == a`` if b divides a."""
        if not isinstance(guard, sympy.Eq):
            return False
        ratios = (sympy.cancel(gap(guard) / zero) for zero in map(gap, equalities) if zero != 0)
        return gap(guard) == 0 or any(sympy.denom(ratio).is_positive for ratio in ratios)

    later = guards_of(fake_mode)[len(earlier) :]
    return [guard for guard in later if not (_is_torchs_own(guard) or is_implied(guard))]


def _is_torchs_own(guard: sympy.Basic) -> bool:
    """Almost any op asks whether a derived size, such as ``n // 2`` or ``n - 1``, is 0 or 1."""
    from_three = guard.xreplace({s: s + 2 for s in guard.free_symbols if s.is_positive})
    bounds_quotient = guard.has(FloorDiv) and not isinstance(guard, sympy.Eq)
    bounds_sum = guard.has(sympy.Add) and isinstance(guard, sympy.Ne) and guard.rhs in (0, 1)
    return from_three is sympy.true or guard.has(Max) or bounds_quotient or bounds_sum


@contextmanager
def data_dependent_sizes(fake_mode: Any) -> Iterator[None]:
    """Allow ``nonzero``, for which Dynamo would otherwise run the whole frame in eager."""
    shape_env = fake_mode.shape_env
    settings = shape_env.settings
    shape_env.settings = dataclasses.replace(settings, allow_dynamic_output_shape_ops=True)
    try:
        yield
    finally:
        shape_env.settings = settings
