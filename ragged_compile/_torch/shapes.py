"""Symbolic sizes: questions that add no guard, and sizes as graph nodes."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    guard_bool,
    statically_known_true,
)
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.functions import Max, Min
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .versions import VARYING_DIMS

Size = int | torch.SymInt

# Stands in for a size that depends on data, where only a cost is at stake.
UNKNOWN_SIZE_HINT = 256


# For each shape environment, the formulas that its guards prove equal to simpler ones.
_formulas: MutableMapping[Any, dict[sympy.Expr, sympy.Expr]] = weakref.WeakKeyDictionary()


def _simplest(number: Any) -> Any:
    formulas = _formulas.get(number.node.shape_env)
    return sympy.expand(number.node.expr.xreplace(formulas)) if formulas else number.node.expr


def provably(condition: Any) -> bool:
    """Whether a condition on sizes holds for every input that this graph accepts."""
    if statically_known_true(condition):
        return True
    return isinstance(condition, torch.SymBool) and _simplest(condition) is sympy.true


def provably_equal(left: object, right: object) -> bool:
    """Compare records that hold sizes. On a symbolic size, ``==`` would add a guard."""
    if isinstance(left, tuple | list) and isinstance(right, tuple | list):
        return len(left) == len(right) and all(map(provably_equal, left, right))
    if isinstance(left, Size) and isinstance(right, Size):
        return provably(left == right)
    return type(left) is type(right) and left == right


def expression(size: Any) -> sympy.Expr:
    """The same formula for sizes that `merge_equal_sizes` has found to be equal."""
    return _simplest(size) if isinstance(size, torch.SymInt) else sympy.Integer(size)


def require_equal(left: Sequence[Size], right: Sequence[Size]) -> None:
    """Guard on what an op needs in order to run, where its fake kernel does not."""
    for one, other in zip(left, right):
        if hint(one) == hint(other) and not is_data_dependent(expression(one * other)):
            guard_bool(one == other)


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
        try:
            return abs(int(formula.xreplace(sizes)))
        except (ZeroDivisionError, AssertionError):  # the guesses make a divisor zero or negative
            return hint(size)


def expect_to_vary(tensor: torch.Tensor, *dims: int) -> None:
    """Trace these sizes as symbols of their own from the first call. The mark adds no guard."""
    setattr(tensor, VARYING_DIMS, set(dims))


def build_size(graph: Graph, size: sympy.Expr, symbols: Mapping[sympy.Symbol, Node]) -> Node:
    """Add the arithmetic for ``size`` at the graph's insertion point."""
    tracer = GraphAppendingTracer(graph)
    proxies = {symbol: Proxy(symbols[symbol], tracer) for symbol in size.free_symbols}
    return sympy_interp(PythonReferenceAnalysis, proxies, size).node


def merge_equal_sizes(fake_mode: Any) -> None:
    """Give one name to sizes that the guards prove equal, from whichever input or formula.

    Torch cancels neither the common terms of ``past + a == past + b`` nor the common factors of
    ``a * n == b * n``, and keeps apart two formulas for the length after a convolution.
    """
    shape_env = fake_mode.shape_env
    guards = [guard.expr for guard in shape_env.guards if isinstance(guard.expr, sympy.Eq)]
    formulas: dict[sympy.Expr, sympy.Expr] = {}
    pending = list(guards)
    while pending:
        guard = pending.pop(0)
        gap = sympy.expand(shape_env.replace(guard.lhs - guard.rhs).xreplace(formulas))
        terms = _without_positive_factors(gap, shape_env).as_coefficients_dict()
        if len(terms) == 2 and all(term.is_Symbol for term in terms) and sum(terms.values()) == 0:
            first, second = sorted(terms, key=str)
            shape_env._maybe_guard_rel(sympy.Eq(first, second))
            if shape_env.replace(first - second) == 0:
                formulas, pending = {}, list(guards)
        elif found := _solved_for_quotient(terms):
            formulas = {old: new.xreplace(found) for old, new in formulas.items()} | found
    _formulas[shape_env] = formulas


def _without_positive_factors(gap: sympy.Expr, shape_env: Any) -> sympy.Expr:
    factors = sympy.Mul.make_args(sympy.factor(gap) if gap.is_Add else gap)
    kept = [factor for factor in factors if shape_env.bound_sympy(factor).lower <= 0]
    return sympy.expand(sympy.Mul(*(factor for factor in kept if not factor.is_number)))


def _solved_for_quotient(terms: Mapping[Any, Any]) -> dict[sympy.Expr, sympy.Expr]:
    """If the terms add up to 0, the most involved quotient or minimum among them, by the others."""
    candidates = [term for term in terms if term.is_Function and abs(terms[term]) == 1]
    candidates += [term for term in terms if isinstance(term, Min | Max) and abs(terms[term]) == 1]
    for term in sorted(candidates, key=lambda term: (-sympy.count_ops(term), str(term))):
        rest = sympy.Add(*(-terms[term] * n * other for other, n in terms.items() if other != term))
        if not rest.has(term) and not rest.is_number:
            return {term: rest}
    return {}


def is_data_dependent(size: sympy.Expr) -> bool:
    return bool(free_unbacked_symbols(size))


def forget_pending_sizes(fake_mode: Any) -> None:
    """After a failure, drop the data-dependent sizes that no node came to hold."""
    fake_mode.shape_env.pending_fresh_unbacked_symbols.clear()


def symbols_in(size: Size) -> set[sympy.Symbol]:
    return expression(size).free_symbols
