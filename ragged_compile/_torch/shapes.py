"""Symbolic sizes: questions that add no guard, and sizes as graph nodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

Size = int | torch.SymInt

# Stands in for a size that depends on data, where only a cost is at stake.
UNKNOWN_SIZE_HINT = 256


def provably(condition: Any) -> bool:
    """Whether a condition on sizes holds for every input that this graph accepts."""
    return statically_known_true(condition)


def provably_equal(left: object, right: object) -> bool:
    """Compare records that hold sizes. On a symbolic size, ``==`` would add a guard."""
    if isinstance(left, tuple | list) and isinstance(right, tuple | list):
        return len(left) == len(right) and all(map(provably_equal, left, right))
    if isinstance(left, Size) and isinstance(right, Size):
        return provably(left == right)
    return type(left) is type(right) and left == right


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


class SizeGuess:
    """Like `hint`, but as if no symbol stood for less than ``least``."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._assumed: dict[sympy.Symbol, int] = {}

    def assume(self, symbol: sympy.Symbol, size: int) -> None:
        self._assumed[symbol] = size

    def __call__(self, size: Size) -> int:
        if not isinstance(size, torch.SymInt):
            return size
        formula = size.node.expr
        hints = size.node.shape_env.backed_var_to_val | self._assumed
        sizes = {
            symbol: sympy.Integer(max(hints.get(symbol, UNKNOWN_SIZE_HINT), self._least))
            for symbol in formula.free_symbols
        }
        return abs(int(formula.xreplace(sizes)))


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


def is_data_dependent(size: sympy.Expr) -> bool:
    return bool(free_unbacked_symbols(size))


def forget_pending_sizes(fake_mode: Any) -> None:
    """After a failure, drop the data-dependent sizes that no node came to hold."""
    fake_mode.shape_env.pending_fresh_unbacked_symbols.clear()
