import functools
import operator

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from rewriting import body, check, largest_storage, nodes_named, tensors
from torch.utils.flop_counter import FlopCounterMode

import ragged_compile

WIDTH, RANK = 33, 2


def inputs(rows=3, width=WIDTH, dtype=torch.float32):
    given = tensors((2, rows, width), (width, RANK), (RANK, width), dtype=dtype)
    return tuple((x.detach() / 2).requires_grad_() for x in given)


def flops(fn, *given):
    with FlopCounterMode(display=False) as counter:
        fn(*given)
    return counter.get_total_flops()


SPELLINGS = {
    "matmul": lambda x, a, b: x @ (a @ b),
    "mm": lambda x, a, b: torch.mm(x[0], torch.mm(a, b)),
    "bmm": lambda x, a, b: torch.bmm(x, (a @ b).expand(2, -1, -1)),
    "bmm of batches": lambda x, a, b: x.bmm(torch.stack([a, -a]).bmm(torch.stack([b, b * b]))),
    "linear": lambda x, a, b: F.linear(x, a @ b, b[0]),
    "addmm": lambda x, a, b: torch.addmm(b[0], x[0], a @ b, beta=0.5, alpha=3),
    "einsum": lambda x, a, b: torch.einsum("bld,de->lbe", x, torch.einsum("dr,re->de", a, b)),
    "multi_dot": lambda x, a, b: x @ torch.linalg.multi_dot([a, b @ a, b]),
    "our multi_dot": lambda x, a, b: x @ ragged_compile.multi_dot([a, b]),
    "transposed": lambda x, a, b: x @ (a @ b).T.contiguous(),
    "from the left": lambda x, a, b: a @ b @ x.mT,
    "scaled": lambda x, a, b: (x * 2) @ (-(a @ (b / 3)) * 0.5),
    "scaled by a tensor": lambda x, a, b: x @ (a[0, 0] * (a @ b)),
    "cast and back": lambda x, a, b: x @ (a @ b).double().float(),
    "unsqueezed": lambda x, a, b: x @ (a @ b)[None],
    "batch from an expand": lambda x, a, b: x[0] @ (a @ b).expand(4, -1, -1),
    "rows reshaped": lambda x, a, b: (a @ b).view(3, 11, WIDTH) @ x[0].T,
    "rows permuted": lambda x, a, b: (a.view(3, 11, RANK) @ b).transpose(0, 1) @ x[0].T,
    "vector first": lambda x, a, b: x[0, 0] @ (a @ b),
    "vector last": lambda x, a, b: torch.mv(a @ b, x[0, 0]),
    "vectors at both ends": lambda x, a, b: torch.dot(x[0, 0] @ (a @ b), x[0, 1]),
    "vector before a batch": lambda x, a, b: x[0, 0] @ (torch.stack([a, -a]) @ b),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_no_spelling_makes_the_square_matrix(name):
    report = check(SPELLINGS[name], inputs())
    assert report.fired("chains")
    assert largest_storage(report) < WIDTH * WIDTH


def test_the_rewritten_chain():
    report = check(lambda x, a, b: x @ (0.25 * (a @ b)), inputs())
    assert report.fired("chains") == ["a chain of 3 matrices is multiplied in the order (1 2) 3"]
    assert_expected_inline(
        body(report),
        """\
%0: f32[33, 2] = mul(a, 0.25)
%1: f32[2, 3, 2] = matmul(x, %0)
%2: f32[2, 3, 33] = matmul(%1, b)
return %2""",
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_every_size_may_vary(dtype):
    calls = inputs(dtype=dtype), inputs(50, 3, dtype), inputs(2, 17, dtype)
    rounding = {"rtol": 0.05, "atol": 0.1} if dtype == torch.bfloat16 else {}
    report = check(lambda x, a, b: x @ (a @ b), *calls, dynamic=True, **rounding)
    assert nodes_named(report, "multi_dot")


def test_an_order_that_wins_at_every_size_is_fixed_when_compiling():
    calls = [tensors((n, n), (n, n), (n,)) for n in (3, 17)]
    report = check(lambda a, b, v: a @ b @ v, *calls, dynamic=True)
    assert report.fired("chains") == ["a chain of 3 matrices is multiplied in the order 1 (2 3)"]


def test_one_graph_picks_the_order_for_each_call(monkeypatch):
    a, b = (torch.nn.Parameter(torch.randn(shape) / 8) for shape in [(16, 64), (64, 16)])
    calls = [tensors((rows, 16)) for rows in (2, 500)]
    assert check(lambda x: x @ a @ b, *calls, dynamic=True, codegen="inductor").fired("chains")

    compiled = ragged_compile.compile(lambda x: x @ a @ b, codegen="aten")
    compiled(*calls[0])
    for (x,), first in zip(calls, ([2, 16], [16, 64])):
        with torch.profiler.profile(record_shapes=True) as profile:
            compiled(x)
        products = [event.input_shapes for event in profile.events() if event.name == "aten::mm"]
        assert products[0][0] == first


def test_integers_are_exact():
    given = [torch.randint(-(2**40), 2**40, x.shape) for x in inputs()]
    assert check(lambda x, a, b: x @ (a @ b), given).fired("chains")


def test_a_fraction_does_not_move_onto_integers():
    given = [torch.randint(-3, 4, x.shape, dtype=torch.int8) for x in inputs()]
    report = check(lambda x, a, b: x @ ((a @ b).float() * 0.5).to(torch.int8), given)
    assert "is cast" in report.refused("chains")[0]


@pytest.mark.parametrize("shapes", [[(0, 9), (9, 2), (2, 9)], [(3, 9), (9, 0), (0, 9)]])
def test_empty_dimensions_keep_their_gradients(shapes):
    def fn(x, a, b):
        return x @ (a @ b)

    given = tensors(*shapes)
    assert check(fn, given).fired("chains")
    grads = torch.autograd.grad(ragged_compile.compile(fn, codegen="aten")(*given).sum(), given)
    assert [grad.shape for grad in grads] == shapes


def test_a_shared_product_is_taken_apart_if_that_still_pays():
    def fn(x, a, b):
        square = a @ b
        return x @ square, square

    assert check(fn, inputs()).fired("chains")


def test_within_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert check(lambda x, a, b: x @ (a @ b), inputs(), rtol=0.05, atol=0.1).fired("chains")


def shares_a_product(x, a, b):
    narrow = x @ a
    return narrow @ b, narrow


def edits_a_product(x, a, b):
    square = a @ b
    square.fill_diagonal_(1)
    return x @ square


def edits_a_factor(x, a, b):
    square = a @ b
    a.zero_()
    return x @ square


def leaves_autocast(x, a, b):
    with torch.autocast("cpu", torch.bfloat16):
        square = a @ b
    return x.bfloat16() @ square


NEAR_MISSES = {
    "already in its cheapest order": lambda x, a, b: x @ a @ b,
    "vector in the middle": lambda x, a, b: (a @ b[:, 0]) @ a,
    "cheaper to reuse": shares_a_product,
    "is edited in place": edits_a_product,
    "in place on the way": edits_a_factor,
    "autocast boundary": leaves_autocast,
    "is cast": lambda x, a, b: x.double() @ (a @ b).double(),
    "can overflow": lambda x, a, b: x.half() @ (a.half() @ b.half()),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_near_misses_are_refused(reason):
    report = check(NEAR_MISSES[reason], [x.detach() for x in inputs()])
    assert not report.fired("chains")
    assert reason in report.refused("chains")[0]


def test_a_bias_ends_a_chain():
    assert not check(lambda x, a, b: x @ F.linear(a, b.T, b[0]), inputs()).fired("chains")


def test_the_order_is_as_cheap_as_torchs():
    widths = torch.randint(2, 40, (13,)).tolist()
    given = tensors(*zip(widths, widths[1:]), grad=False)  # noqa: RUF007
    report = ragged_compile.explain(
        lambda *factors: functools.reduce(operator.matmul, factors), *given, skip_passes=("linear",)
    )
    products = [[x.meta["val"] for x in node.args] for node in nodes_named(report, "matmul")]
    cost = sum(2 * left.numel() * right.shape[1] for left, right in products)
    assert cost == flops(torch.linalg.multi_dot, given)


def test_a_chain_of_500_factors_is_one_call():
    widths = torch.randint(2, 6, (501,)).tolist()
    given = [torch.rand(shape, dtype=torch.float64) for shape in zip(widths, widths[1:])]  # noqa: RUF007
    given = [factor / factor.sum(1, keepdim=True) for factor in given]
    report = check(lambda factors: functools.reduce(operator.matmul, factors), (given,))
    assert len(report.graph.nodes) == len(given) + 2
