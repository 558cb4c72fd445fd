import dataclasses
import functools
import math
import re
import sys

import programs
import pytest

from ragged_compile.options import PASS_NAMES
from ragged_compile.passes import attention, linear
from ragged_compile.passes.padding import axes, rules
from ragged_compile.passes.padding.row_maps import RowMap
from ragged_compile.passes.padding.selectors import VisibleKeys
from ragged_compile.passes.sharing import visibility
from ragged_compile.rewrite import editor
from ragged_compile.rewrite.effects import Effects, is_pure, written_by
from ragged_compile.rewrite.match.grouped_attention import is_grouped
from ragged_compile.rewrite.match.index_map import is_gathered
from ragged_compile.rewrite.match.products import match_product
from ragged_compile.rewrite.verify import Verifier


def test_a_sample_equals_eager_and_reaches_every_pass():
    fired = set().union(*(programs.run(seed) or () for seed in range(60)))
    assert fired == {*PASS_NAMES, "runner"}


# Programs that reach what few others do. A change to the generator needs new seeds.
RARE = {
    "an unused view of memory that is addressed": 870,
    "a copy of a value with symbolic strides": 1051,
    "a convolution whose groups have a symbolic width": 1898,
    "keys and values whose lengths are two symbols": 5048,
    "an assignment to the masked rows of an expanded tensor": 6354,
    "a write that stays in place, before one that does not": 7450,
    "a gradient through a saturated softmax of large keys": 9389,
}


@pytest.mark.parametrize("name", RARE)
def test_a_rare_program(name):
    assert programs.run(RARE[name]) is not None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1020))
def test_under_inductor(seed):
    assert programs.run(seed, codegen="inductor") != {"runner"}


def fills_are_infinite(patch):
    patch.setattr(attention, "_fill", lambda found: -math.inf)


def tiled_heads_are_grouped(patch):
    for name, module in list(sys.modules.items()):
        if name.startswith("ragged_compile.") and vars(module).get("is_grouped") is is_grouped:
            patch.setattr(module, "is_grouped", lambda heads: not is_gathered(heads))


def no_write_lies_between(patch):
    patch.setattr(Effects, "write_between", lambda *arguments: None)


def no_op_mixes_rows(patch):
    patch.setattr(RowMap, "mixes", lambda self, layout: False)


def every_query_sees_a_key(patch):
    patch.setattr(VisibleKeys, "may_be_fully_masked", False)


def no_row_sees_a_later_one(patch):
    flags = visibility._flags

    def closed(*arguments):
        visible, sees_later, blind = flags(*arguments)
        return visible, sees_later & ~sees_later, blind

    patch.setattr(visibility, "_flags", closed)


def products_are_unscaled(patch):
    def unscaled(node):
        return (found := match_product(node)) and dataclasses.replace(found, alpha=1)

    patch.setattr(linear, "match_product", unscaled)


def writes_are_packed(patch):
    for module in (axes, rules):
        patch.setattr(module, "written_by", lambda node: [])
    patch.setattr(editor, "is_pure", lambda node: is_pure(node) or bool(written_by(node)))


MASKED = r"\* mask\[\.\.\., None\]\)\.sum"
# For each broken safety check: what breaks it, and what a program needs in order to reach it.
BREAKS = {
    "attention": (fills_are_infinite, r"-2\.0\)\)\.softmax\(-1\) @ v"),
    "heads": (tiled_heads_are_grouped, r"8, 4, 2\n.*k\.repeat\(1, G"),
    "paging": (tiled_heads_are_grouped, r"8, 4, 2\n.*old_k, old_v = past.*k\.repeat\(1, G.*paged"),
    "beams": (no_write_lies_between, r"past_k\[beams\][^\n]*\n +(beams\.copy_|past_k\.add_)"),
    "chains": (no_write_lies_between, r"p\[:1\] = 2"),
    "padding, across rows": (no_op_mixes_rows, rf"linear.*h2 = h1\.cumsum\(1\).*\(h2 {MASKED}"),
    "padding, no key": (
        every_query_sees_a_key,
        r"~\(*mask != 0\)\[:, None[^\n]*(-1e9|torch.f)[^\n]*\n +(h\d) = [^\n]*\n"
        r" +return \(?\2(\[:, (0|:1|-1)\]| \* other\S*),\n",
    ),
    "padding, a write": (
        writes_are_packed,
        rf"(h\d) = (x|memory.total)\.(add|sub|mul)_\(s\).*\(\1 {MASKED}",
    ),
    "sharing": (
        no_row_sees_a_later_one,
        rf"k, v, \(mask != 0\)\[:, None, None\], scale[^\n]*\n"
        rf" +(h\d) = [^\n]*\n[^\n]*\(\1 {MASKED}",
    ),
    "linear": (products_are_unscaled, r"alpha=2"),
}


@functools.cache
def sources():
    """Many programs by their seeds, shortest first. Writing one costs far less than running it."""
    writers = {seed: programs.Writer(seed) for seed in range(40_000)}
    found = {seed: f"{w.source()}\n{'paged' * w.paged}" for seed, w in writers.items()}
    return sorted(found.items(), key=lambda pair: pair[1].count("\n"))


def first_failure(pattern):
    found = dict(sources())
    seeds = [seed for seed, source in found.items() if re.search(pattern, source, re.DOTALL)]
    # In 16 bits, rounding hides a small fault.
    seeds = [seed for seed in seeds if programs.draw_dtype(seed, found[seed]).itemsize > 2]
    for seed in seeds[:25]:
        try:
            programs.run(seed)
        except Exception as error:
            return seed, error
    pytest.fail(f"none of {len(seeds[:25])} programs noticed")


@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_safety_check_gives_a_wrong_answer_that_is_caught(name, monkeypatch):
    damage, pattern = BREAKS[name]
    with monkeypatch.context() as patch:
        damage(patch)
        patch.setattr(Verifier, "check", lambda self, graph: None)
        seed, error = first_failure(pattern)
    assert "not close" in str(error), error
    assert programs.run(seed) is not None


@pytest.mark.parametrize("name", ["chains", "padding, a write"])
def test_the_verifier_stops_a_pass_that_misses_a_write(name, monkeypatch):
    damage, pattern = BREAKS[name]
    damage(monkeypatch)
    assert "Mismatch" in str(first_failure(pattern)[1])
