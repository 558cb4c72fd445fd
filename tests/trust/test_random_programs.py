import inspect
import textwrap

import programs
import pytest

from ragged_compile.options import PASS_NAMES
from ragged_compile.passes import attention, linear
from ragged_compile.passes.padding import row_maps as rules
from ragged_compile.passes.padding import selectors as needs
from ragged_compile.rewrite.effects import Effects
from ragged_compile.rewrite.match import grouped_attention as grouped


def test_a_sample_equals_eager_and_reaches_every_pass():
    fired = set().union(*(programs.run(seed) or () for seed in range(60)))
    assert fired == set(PASS_NAMES)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1020))
def test_under_inductor(seed):
    programs.run(seed, codegen="inductor")


NO_WRITES = (Effects.write_between, "if start < write < end", "if False")
ANY_HEADS = (grouped.is_grouped, "return ", "return not is_gathered(heads) or ")

# For each safety check: its function, the text that makes it, and a text that breaks it.
BREAKS = {
    "attention, scale after a mask": (attention._fill, "edit.apply(fill)", "fill"),
    "paging, tiled heads": ANY_HEADS,
    "heads, tiled heads": ANY_HEADS,
    "beams, a write on the way": NO_WRITES,
    "chains, a write on the way": NO_WRITES,
    "padding, ops across rows": (
        rules._describe,
        "for name in across.rows], mixed",
        "for name in across.rows], []",
    ),
    "padding, a query with no key": (needs.Keys.can_starve.fget, "self.fill != -math.inf", "False"),
    "linear, a scaled product": (linear.match_linear, "product.alpha != 1", "False"),
}
# A program that each break gets wrong, in the same order.
SEEDS = dict(zip(BREAKS, (29002, 24357, 34783, 51378, 33989, 20262, 33088, 45946), strict=True))


def break_check(monkeypatch, function, old, new):
    source = textwrap.dedent(inspect.getsource(function)).removeprefix("@property\n")
    assert source.count(old) == 1
    scope = dict(function.__globals__)
    exec(source.replace(old, new), scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)


@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_safety_check_is_caught(name, monkeypatch):
    assert programs.run(SEEDS[name]) is not None
    break_check(monkeypatch, *BREAKS[name])
    with pytest.raises(AssertionError, match=r"not close|strides"):
        programs.run(SEEDS[name])
