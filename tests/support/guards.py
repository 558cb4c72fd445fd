"""Prove that a pass adds no guard: each new one must follow from those that were there."""

import functools
import itertools

import sympy
from torch.utils._sympy import functions

from ragged_compile import pipeline

# The solver's limits. A simple claim, such as that a size is positive, is quickly shown.
_EFFORT, _LITTLE_EFFORT = 20_000_000, 200_000
_MOST_MILLISECONDS = 120_000  # on products, it can run for long without spending its effort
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


def _without_max(term):
    def is_needless(part):
        is_max = isinstance(part, functions.Max | sympy.Max) and part.args[0] == 1
        return (
            is_max and len(part.args) == 2 and part.args[1].is_positive and part.args[1].is_integer
        )

    return term.replace(is_needless, lambda part: part.args[1])


def _follows_by_substitution(guard, facts, proves):
    """The solver is weak on products, such as heads that are known to be groups times copies."""
    symbols = set().union(*(term.free_symbols for term in (*facts, guard)))
    unsigned = [s for s in symbols if s.is_integer and not s.is_positive]
    signed = {
        s: sympy.Symbol(s.name, integer=True, positive=True) for s in unsigned if proves(s > 0)
    }
    # Failing that, a quotient such as the copies of a head stands for any positive number.
    quotients = [q for q in guard.atoms(functions.FloorDiv) if all(x.is_Symbol for x in q.args)]
    named = {q: sympy.Symbol(str(q), integer=True, positive=True) for q in quotients}
    return _follows_with(signed, guard, facts, proves) or (
        bool(named)
        and all(proves(q > 0) for q in named)
        and _follows_with(signed | named, guard, facts, proves)
    )


def _follows_with(signed, guard, facts, proves):
    guard, *facts = (_without_max(term.xreplace(signed)) for term in (guard, *facts))
    equal = [fact for fact in dict.fromkeys(facts) if isinstance(fact, sympy.Eq)]
    if _without_max(_with_exact_quotients(guard, equal)) == sympy.true:
        return True
    ratios = [fact.lhs / fact.rhs for fact in equal if fact.rhs.is_positive]
    forms = dict.fromkeys(itertools.islice(_forms(guard, ratios), 200))
    return sympy.true in forms or any(map(proves, filter(_is_polynomial, forms)))


def _with_exact_quotients(term, equal):
    """If a is known to be b * c, then a // b is a / b, which may cancel."""
    sides = [pair for fact in equal for pair in (fact.args, fact.args[::-1])]
    quotients = [(q, *q.args) for q in term.atoms(functions.FloorDiv)]
    exact = {
        quotient: a / b
        for quotient, a, b in quotients
        if b.is_positive and any(one == a and (other / b).is_integer for one, other in sides)
    }
    return term.xreplace(exact)


def _is_polynomial(claim):
    return claim.is_Relational and all(
        side.is_polynomial() and side.is_integer for side in claim.args
    )


def _forms(term, ratios):
    """The term, with one symbol solved for in each of these ratios, which are all 1."""
    if not ratios:
        yield term
        return
    powers = ratios[0].as_powers_dict()
    is_product = all(base.is_Symbol or base.is_Integer for base in powers)
    symbols = [base for base in powers if is_product and base.is_Symbol and abs(powers[base]) == 1]
    solved = [{s: (ratios[0] / s ** powers[s]) ** -powers[s]} for s in sorted(symbols, key=str)]
    whole = [given for given in solved if all(value.is_integer for value in given.values())]
    for given in whole[:1] or solved or [{}]:
        yield from _forms(term.xreplace(given), [ratio.xreplace(given) for ratio in ratios[1:]])


def is_implied(guard, facts):
    """Whether no integers satisfy the facts and break the guard. Doubt counts as no."""
    import z3

    solver = z3.Solver()
    solver.set("timeout", _MOST_MILLISECONDS)
    for fact in facts:
        try:
            solver.add(_translate(z3, fact))
        except NotImplementedError:
            continue  # a weaker premise

    def proves(claim, effort=_LITTLE_EFFORT):
        solver.set("rlimit", effort)
        return solver.check(z3.Not(_translate(z3, claim))) == z3.unsat

    divides = guard.has(functions.Mod, functions.FloorDiv)
    return (divides and _follows_by_substitution(guard, facts, proves)) or proves(guard, _EFFORT)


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
