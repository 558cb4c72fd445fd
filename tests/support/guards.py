"""Prove that a pass adds no guard: each new one must follow from those that were there."""

import functools

import sympy
from torch.utils._sympy import functions

from ragged_compile import pipeline

# Python rounds down and z3 keeps the remainder positive, which is the same for a positive divisor.
_OPERATORS = {
    sympy.Add: lambda z3, *terms: z3.Sum(terms),
    sympy.Mul: lambda z3, *factors: z3.Product(factors),
    sympy.Eq: lambda z3, a, b: a == b,
    sympy.Ne: lambda z3, a, b: a != b,
    sympy.Le: lambda z3, a, b: a <= b,
    sympy.Lt: lambda z3, a, b: a < b,
    sympy.Ge: lambda z3, a, b: a >= b,
    sympy.Gt: lambda z3, a, b: a > b,
    sympy.And: lambda z3, *parts: z3.And(parts),
    sympy.Or: lambda z3, *parts: z3.Or(parts),
    sympy.Not: lambda z3, part: z3.Not(part),
    (functions.Max, sympy.Max): lambda z3, *terms: functools.reduce(
        lambda a, b: z3.If(a > b, a, b), terms
    ),
    (functions.Min, sympy.Min): lambda z3, *terms: functools.reduce(
        lambda a, b: z3.If(a < b, a, b), terms
    ),
    functions.FloorDiv: lambda z3, a, b: z3.If(b > 0, a / b, -a / -b),
    (functions.Mod, functions.PythonMod, sympy.Mod): lambda z3, a, b: z3.If(
        b > 0, a % b, -(-a % -b)
    ),
}


def _translate(z3, term):
    """Raises NotImplementedError for what is not integer arithmetic."""
    if term.is_Integer:
        return z3.IntVal(int(term))
    if term.is_Symbol and term.is_integer:
        return z3.Int(term.name)
    if term.is_Pow and term.exp.is_Integer and term.exp > 0:
        return z3.Product([_translate(z3, term.base)] * int(term.exp))
    for kind, build in _OPERATORS.items():
        if isinstance(term, kind):
            return build(z3, *(_translate(z3, part) for part in term.args))
    raise NotImplementedError(term)


def is_implied(guard, facts):
    """Whether no integers satisfy the facts and break the guard. Doubt counts as no."""
    import z3

    solver = z3.Solver()
    solver.set("rlimit", 20_000_000)
    for fact in facts:
        try:
            solver.add(_translate(z3, fact))
        except NotImplementedError:
            continue  # a weaker premise
    return solver.check(z3.Not(_translate(z3, guard))) == z3.unsat


def _facts(shape_env):
    """What holds for every input that the graph accepts so far."""
    facts = [guard.expr for guard in shape_env.guards]
    facts += [sympy.Eq(*pair, evaluate=False) for pair in shape_env.replacements.items()]
    for symbol, bounds in shape_env.var_to_range.items():
        facts += [sympy.Ge(symbol, bounds.lower, evaluate=False)]
        facts += [sympy.Le(symbol, bounds.upper, evaluate=False)]
    return facts


def checked(run):
    def run_and_check(editor):
        shape_env = editor.fake_mode.shape_env
        facts, count = _facts(shape_env), len(shape_env.guards)
        run(editor)
        new = [guard.expr for guard in shape_env.guards[count:]]
        added = [guard for guard in new if not is_implied(guard, facts)]
        assert not added, f"the {editor.pass_name} pass added the guards {added}"

    return run_and_check


@functools.cache
def check_every_pass():
    pipeline.PASSES = tuple((name, checked(run)) for name, run in pipeline.PASSES)
