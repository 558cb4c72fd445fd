import pytest
import sympy
import torch
import torch.nn.functional as F
from report_models import WIDTH, Encoder, batch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ragged_compile import PagedCache, explain, matprod, multi_dot
from ragged_compile.options import PASS_NAMES
from ragged_compile.report.analysis import measure
from ragged_compile.report.analysis.describe import abbreviate


def details_of(function, *inputs, **options):
    return explain(function, *inputs, **options).graphs[0].details


def products(x, w, image, kernel):
    return (
        F.linear(x, w),
        x @ w[0],
        torch.baddbmm(x[:, :1, :1], x, x.mT),
        torch.addmm(w[0, :3], w, w.T),
        torch.einsum("bld,md->blm", x, w),
        torch.linalg.multi_dot([w, w.T, w]),
        F.scaled_dot_product_attention(x[None], x[None], x[None, ..., :2]),
        F.conv2d(image, kernel),
        F.conv_transpose2d(image, kernel),
    )


def test_flops_equal_those_that_torch_counts():
    shapes = (4, 5, 6), (3, 6), (2, 7, 9, 9), (7, 7, 2, 2)
    inputs = [torch.randn(shape) for shape in shapes]
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        products(*inputs)
    matrix_by_vector = 2 * 4 * 5 * 6  # which torch leaves out
    details = details_of(products, *inputs, skip_passes=PASS_NAMES, dynamic=True)
    assert details.stages[0].flops.value == counter.get_total_flops() + matrix_by_vector


def test_our_products_are_counted_in_the_order_that_they_run():
    factors = torch.ones(64, 2), torch.ones(2, 50), torch.ones(50, 3)
    chain = details_of(lambda *x: multi_dot(x), *factors, dynamic=True)
    assert chain.stages[-1].flops.value == 2 * (2 * 50 * 3 + 64 * 2 * 3)
    assert details_of(matprod, torch.ones(5, 3, 3)).stages[-1].flops.value == 4 * 2 * 3**3


@pytest.mark.parametrize(
    ("function", "elements"),
    [
        (lambda x: x.t()[1:].sin(), 2 * 20),
        (lambda x: x.reshape(-1).sum(), 24 + 1),
        (lambda x: x.t().reshape(-1), 2 * 24),
        (lambda x: x[:1].expand(9, 6).sin(), 6 + 54),
        (lambda x: torch.zeros_like(x), 24),
    ],
)
def test_bytes_count_copies_and_not_views(function, elements):
    assert details_of(function, torch.ones(4, 6)).stages[0].bytes.value == 4 * elements


def test_an_embedding_reads_only_its_rows():
    details = details_of(F.embedding, torch.tensor([1, 2]), torch.ones(1000, 8))
    assert details.stages[0].bytes.value == 2 * 8 + 2 * (2 * 8 * 4)


@torch.no_grad()
def test_packed_rows_and_pairs_are_measured_on_the_example():
    details = details_of(Encoder(), *batch(7, 2, 3), dynamic=True)
    sizes = {size.symbol: size.value for size in details.sizes}
    assert sizes == {"B": 3, "L": 7, "T": 12, "P": 49 + 4 + 9, "D": 12, "P2": 49 + 4 + 9}
    assert details.packed_share == 12 / 21

    B, L, D, P = sympy.symbols("B L D P2")
    before, after = details.stages[0].flops, details.stages[-1].flops
    assert sympy.sympify(before.formula) == 8 * WIDTH**2 * B * L + 4 * WIDTH * B * L**2
    assert sympy.sympify(after.formula) == 8 * WIDTH**2 * D + 4 * WIDTH * P
    assert after.value == 8 * WIDTH**2 * 12 + 4 * WIDTH * 62


def test_an_int_on_a_module_is_shown_by_its_value():
    class Split(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = 3

        def forward(self, m):
            return m.unflatten(0, (self.parts, -1)).sin()

    details = details_of(Split(), torch.ones(12), dynamic=True)
    assert details.stages[0].calls[-1].type.startswith("f32[3, ")
    assert "m" not in [size.symbol for size in details.sizes]


def test_measuring_sees_writes_and_leaves_the_inputs_alone():
    def count_after_a_write(x):
        x[1:].sub_(1)
        return x.nonzero()

    x = torch.tensor([1, 1, 1, 2, 2])
    details = details_of(count_after_a_write, x, fullgraph=True)
    assert [size.value for size in details.sizes] == [3]
    assert details.packed_share is None
    assert x.tolist() == [1, 0, 0, 1, 1]


def test_a_random_size_is_unknown_and_draws_nothing():
    def sample(x):
        return (torch.rand_like(x) > 0.5).nonzero()

    torch.manual_seed(1)
    sample(torch.ones(9))
    expected = torch.get_rng_state()
    torch.manual_seed(1)
    report = explain(sample, torch.ones(9), fullgraph=True)
    assert torch.equal(torch.get_rng_state(), expected)
    assert report.graphs[0].details.stages[0].bytes.value is None
    assert "unknown" in str(report)


def test_numbers_are_abbreviated_to_three_digits():
    numbers = 0, 999, 1000, 999_600, 12_345_678_900
    assert [abbreviate(n) for n in numbers] == ["0", "999", "1k", "1M", "12.3G"]


def test_a_failed_measurement_raises_only_in_strict_mode(monkeypatch):
    def fail(*_):
        raise KeyError("a fault of ours")

    monkeypatch.setattr(measure, "_measure_node", fail)
    with pytest.raises(Exception, match="a fault of ours"):
        explain(lambda x: x.nonzero(), torch.ones(3), fullgraph=True)
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    details = details_of(lambda x: x.nonzero(), torch.ones(3), fullgraph=True)
    assert [size.value for size in details.sizes] == [None]


@torch.no_grad()
def test_measuring_takes_no_pages_from_a_pool():
    def step(past, token):
        keys = torch.cat([past, token], dim=2)
        return F.scaled_dot_product_attention(token, keys, keys).nonzero(), keys

    past = PagedCache.from_dense(torch.ones(1, 2, 3, 4))
    report = explain(step, past, torch.ones(1, 2, 1, 4), fullgraph=True)
    assert report.fired("paging")
    assert None in [size.value for size in report.graphs[0].details.sizes]
