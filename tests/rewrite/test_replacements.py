from functools import partial

import guards
import pytest
import sympy
import torch
from torch.utils._sympy.functions import FloorDiv

import ragged_compile
from ragged_compile import pipeline
from ragged_compile.report import recording
from ragged_compile.rewrite import Replacement, apply, provably
from ragged_compile.rewrite.match import shape
from ragged_compile.rewrite.replace import is_lossless

aten = torch.ops.aten


@pytest.fixture
def replace_negation(monkeypatch):
    """Compile with one pass, which puts `function(x)` in the place of `-x`."""

    def run(program, function, *inputs):
        def rewrite(node):
            if node.target is aten.neg.default:
                return Replacement(function, node.args, "replaced")

        monkeypatch.setattr(
            pipeline, "PASSES", [("test", guards.checked(partial(apply, rewrite=rewrite)))]
        )
        with recording() as report:
            return ragged_compile.compile(program, codegen="aten")(*inputs), report

    return run


@pytest.mark.parametrize(
    ("old", "new"), [((), (1,)), ((1,), ()), ((3, 1), (1, -1)), ((3,), (1, -1, 1))]
)
def test_the_rank_stays_that_of_the_old_value(replace_negation, old, new):
    x = torch.randn(old)
    result, report = replace_negation(lambda x: -x, lambda x: x.mul(-1).reshape(new), x)
    assert report.fired("test")
    torch.testing.assert_close(result, -x)


def test_dtype_and_strides_stay_those_of_the_old_value(replace_negation):
    x = torch.arange(6.0).view(2, 3).t()
    result, _ = replace_negation(lambda x: -x, lambda x: x.mul(-1).half().contiguous(), x)
    torch.testing.assert_close(result, -x, check_stride=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.double(), "casting torch.float64 to torch.float32 could lose values"),
        (lambda x: x.long(), "casting torch.int64 to torch.float32 could lose values"),
        (lambda x: x.t(), "cannot replace"),
        (lambda x: x[:1], "cannot replace"),
    ],
)
def test_any_other_mismatch_is_a_bug_in_the_pass(replace_negation, function, message):
    with pytest.raises(Exception, match=message):
        replace_negation(lambda x: -x, function, torch.randn(2, 3))


def test_a_result_never_shares_an_inputs_memory(replace_negation):
    x = torch.zeros(3)
    result, _ = replace_negation(lambda x: -x, lambda x: x, x)
    assert result.data_ptr() != x.data_ptr()


@pytest.mark.parametrize(
    "question",
    [
        lambda n: n > 4,
        lambda n: n // 2 > 2,
        lambda n: torch.sym_max(n, 7) > 7,
        lambda n: n - 1 != 1,
    ],
)
def test_a_pass_that_adds_a_guard_fails_the_tests(replace_negation, question):
    with pytest.raises(Exception, match="added the guards"):
        replace_negation(
            lambda x: -x, lambda x: x * -1 if question(x.shape[0]) else x, torch.randn(9)
        )


def test_a_guard_that_follows_from_the_others_is_no_new_one():
    a, b = sympy.symbols("a b", integer=True)
    assert guards.is_implied(sympy.Eq(8 * a, 8 * b), [sympy.Eq(a, b)])
    assert not guards.is_implied(sympy.Eq(8 * a, 8 * b), [a >= b])
    c, d = sympy.symbols("c d", integer=True, positive=True)
    rows = sympy.Ne(FloorDiv(b * d * FloorDiv(a, b), a), 1)
    assert guards.is_implied(rows, [sympy.Eq(a, b * c), b > 0, d > 1])
    assert not guards.is_implied(rows, [sympy.Eq(a, b * c), b > 0, d > 0])
    whole = sympy.Eq(FloorDiv(c * FloorDiv(4 * d, c), d), 4)
    assert guards.is_implied(whole, [sympy.Eq(b * c, 4 * d)])
    assert not guards.is_implied(whole, [sympy.Eq(b * c, 8 * d)])


def test_a_proof_holds_for_every_size(monkeypatch):
    answers = []

    def ask(editor):
        rows, columns = shape(editor.graph.output_node().all_input_nodes[0])
        answers.extend(map(provably, (rows == columns, rows != columns, rows * 2 > rows)))

    monkeypatch.setattr(pipeline, "PASSES", [("test", ask)])
    ragged_compile.compile(lambda x: -x, codegen="aten")(torch.ones(3, 3))
    assert answers == [False, False, True]


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("source", DTYPES[1:])
def test_a_lossless_cast_keeps_the_extreme_values(source):
    limits = torch.finfo(source) if source.is_floating_point else torch.iinfo(source)
    near = [1 + limits.eps, limits.tiny] if source.is_floating_point else [limits.max - 1]
    values = torch.tensor([limits.min, limits.max, *near], dtype=source)
    for target in DTYPES:
        assert is_lossless(source, target) == (values.to(target).tolist() == values.tolist())
