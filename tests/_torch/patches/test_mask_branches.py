import pytest
import torch
from torch import nn

import ragged_compile
from ragged_compile.testing import record_graphs

FULL = torch.tensor([[3, 1, 2, 5], [4, 4, 1, 2], [1, 2, 3, 4]])
PADDED = torch.tensor([[3, 1, 2, 5], [4, 0, 0, 0], [1, 2, 0, 0]])
LONGER = torch.tensor([[3, 1, 2, 5, 6], [4, 0, 0, 0, 0]])


def branching_on(test):
    def fn(x, ids):
        x = x + 1
        return x * 2 if test(x, ids) else x - 5

    return fn


def graphs_for(fn, batches, **options):
    """Compare each call with eager, and count the graphs."""
    compiled = ragged_compile.compile(fn, codegen="aten", **options)
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for ids in batches:
        x = torch.randn(*ids.shape, 2)
        torch.testing.assert_close(compiled(x, ids.clone()), fn(x, ids.clone()))
    return torch._dynamo.utils.counters["stats"]["unique_graphs"] - before


def breaks_of(fn, ids=PADDED):
    return ragged_compile.explain(fn, torch.randn(*ids.shape, 2), ids.clone()).breaks


TESTS = {
    "any": lambda x, ids: ids.eq(0).any(),
    "not": lambda x, ids: not (ids == 0).any(),
    "bool": lambda x, ids: bool(torch.all(ids != 0)),
    "in": lambda x, ids: 0 in ids,
    "item": lambda x, ids: (ids[:, -1] > 0).all().item(),
    "count": lambda x, ids: (ids != 0).sum() == x.size(0) * x.size(1),
    "integer": lambda x, ids: (ids == 0).sum(),
    "lengths": lambda x, ids: (torch.arange(x.shape[1]) >= ids.bool().sum(1)[:, None]).any(),
    "or": lambda x, ids: (ids < 0).any() or (ids == 0).any(),
}


def test_dynamo_still_breaks_there_for_other_backends():
    graphs_for(branching_on(TESTS["any"]), [PADDED])
    for backend in ("eager", "ragged"):
        with pytest.raises(torch._dynamo.exc.Unsupported):
            compiled = torch.compile(branching_on(TESTS["any"]), backend=backend, fullgraph=True)
            compiled(torch.ones(3), PADDED)
            pytest.fail("Dynamo traces a branch on a mask by itself: remove the patch")


@pytest.mark.parametrize(
    "order", [(PADDED, FULL), pytest.param((FULL, PADDED), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", TESTS)
def test_each_outcome_has_one_whole_graph(name, order):
    batches = [*order, LONGER, LONGER + 1, *order]
    assert graphs_for(branching_on(TESTS[name]), batches, fullgraph=order[0] is FULL) == 2


def test_the_same_tensor_is_tested_again_after_the_caller_changes_it():
    model = nn.Module()
    model.register_buffer("keep", torch.ones(3))
    fn = branching_on(lambda x, ids: (model.keep == 0).any())
    compiled, x = ragged_compile.compile(fn, codegen="aten"), torch.ones(3)
    for value in (1, 0, 1):
        model.keep.data[1] = value
        torch.testing.assert_close(compiled(x, FULL), fn(x, FULL))


@pytest.mark.parametrize("number", [int, float])
def test_a_test_may_be_used_as_a_number(number):
    graphs_for(lambda x, ids: (x + 1) * number(ids.all()), [PADDED, FULL])


def test_or_gives_its_operand():
    def fn(x, ids):
        return x + ((ids == 0).sum() or ids.max())

    assert graphs_for(fn, [PADDED, FULL, LONGER]) == 2


WRITES = {
    "assignment": lambda t: t.__setitem__((0, 0), 0),
    "method": lambda t: t.zero_(),
    "view": lambda t: t[0].view(2, 2).mul_(0),
    "data": lambda t: t.data.zero_(),
    "out": lambda t: torch.mul(t, 0, out=t),
    "foreach": lambda t: torch._foreach_zero_([t]),
    "new data": lambda t: setattr(t, "data", torch.zeros_like(t)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("of_input", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_write_before_the_test_counts(write, of_input):
    def test(x, ids):
        mask = ids if of_input else ids.clamp(max=1)
        WRITES[write](mask)
        return mask.all()

    graphs_for(branching_on(test), [FULL, PADDED, FULL])


def test_a_write_through_another_input_counts():
    def fn(x, ids, other):
        other.zero_()
        return x + 1 if ids.all() else x - 1

    compiled, x, ids = ragged_compile.compile(fn, codegen="aten"), torch.ones(2), FULL.clone()
    assert compiled(x, ids, FULL.clone()).tolist() == [2, 2]
    assert compiled(x, ids, ids[:]).tolist() == [0, 0]


def test_a_write_between_two_tests_counts():
    def fn(x, ids):
        for _ in range(2):
            x = x + 1 if ids.all() else x * 3
            ids[0, 0] = 0
        return x

    graphs_for(fn, [FULL, PADDED])


def test_a_test_in_each_layer_counts_once():
    def fn(x, ids):
        for _ in range(6):
            x = x + 1 if (ids == 0).any() else x * 2
        return x

    assert graphs_for(fn, [PADDED, FULL, LONGER], fullgraph=True) == 2


def steps(x, ids):
    for step in range(4):
        if ids[:, step].all():
            x = x + 1
    return x


def counts_down(x, ids):
    while ids.any():
        x, ids = x + 1, (ids - 1).clamp(min=0)
    return x


def many(x, ids):
    return x + bool(ids[0].all()) + bool(ids[1].all()) + bool(ids[2].all()) + bool(ids.all())


@pytest.mark.parametrize(
    "fn",
    [
        steps,
        counts_down,
        many,
        branching_on(lambda x, ids: x.sum() > 0),
        branching_on(lambda x, ids: (torch.randint(2, ()) + ids.max()) > 0),
    ],
)
def test_other_branches_still_break(fn):
    assert breaks_of(fn)
    graphs_for(fn, [PADDED, FULL])


def test_a_failed_check_raises():
    def fn(x, ids):
        if (ids == 0).any():
            raise ValueError(f"pads among {len(x)} sequences")
        return x + 1

    assert not breaks_of(fn, FULL)
    compiled = ragged_compile.compile(fn, codegen="aten")
    compiled(torch.ones(3), FULL)
    with pytest.raises(ValueError, match="pads among 3"):
        compiled(torch.ones(3), PADDED)


def test_torchs_test_for_a_causal_mask_costs_no_graph():
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1), torch.randn(2, 5, 4)
    compiled = ragged_compile.compile(model, codegen="aten")
    causal = nn.Transformer.generate_square_subsequent_mask(5)
    with record_graphs() as log:
        for mask in (causal, causal.T.contiguous()):
            torch.testing.assert_close(compiled(x, mask), model(x, mask))
    assert len(log.compilations) == 1


@pytest.mark.slow
@torch.no_grad()
def test_no_cache_keeps_a_branch_without_its_guard():
    fn, x = branching_on(TESTS["any"]), torch.ones(3, 4, 2)
    for ids in (PADDED, FULL, PADDED):
        torch.compiler.reset()
        torch.testing.assert_close(ragged_compile.compile(fn)(x, ids), fn(x, ids))
