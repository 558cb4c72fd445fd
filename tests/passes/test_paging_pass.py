import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from rewriting import capped_in_a_window
from torch import nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map
from versions import TRACES_TANGENTS

import ragged_compile
from ragged_compile import PagedCache
from ragged_compile.ops import paged as paging
from ragged_compile.report import format_graph, recording
from ragged_compile.testing import assert_max_graphs

BEAMS, HEADS, KV_HEADS, WIDTH, PROMPT, WINDOW = 3, 4, 2, 8, 6, 5
sdpa = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def repeat_heads(x, copies=HEADS // KV_HEADS):
    batch, heads, length, width = x.shape
    return (
        x[:, :, None].expand(batch, heads, copies, length, width).reshape(batch, -1, length, width)
    )


def appended(past, beams, new, dim=2):
    return torch.cat([past.index_select(0, beams), new], dim)


def grouped(q, k, v, past, beams):
    k, v = appended(past[0], beams, k), appended(past[1], beams, v)
    return sdpa(q, repeat_heads(k), repeat_heads(v), scale=0.2), (k, v)


def multi_query(q, k, v, past, beams):
    k, v = appended(past[0], beams, k[:, 0], 1), appended(past[1], beams, v[:, 0], 1)
    scores = torch.einsum("bhqd,bkd->bhqk", q, k) / math.sqrt(WIDTH)
    return scores.softmax(-1) @ v[:, None], (k, v)


def length_first(q, k, v, past, beams):
    k, v = (torch.cat((old[beams], new.transpose(1, 2)), 1) for old, new in zip(past, (k, v)))
    keys, values = (x.repeat_interleave(2, dim=2).transpose(1, 2) for x in (k, v))
    return sdpa(q, keys, values).transpose(1, 2).flatten(2), (k, v)


def merged_in_width(q, k, v, past, beams):
    both = appended(past, beams, torch.cat([k, v], -1))
    return sdpa(q, *both.split(WIDTH, -1), enable_gqa=True), both


def merged_in_heads(q, k, v, past, beams):
    both = appended(past, beams, torch.cat([k, v], 1))
    return sdpa(q, repeat_heads(both[:, :KV_HEADS]), repeat_heads(both[:, KV_HEADS:])), both


def merged_in_one_row(q, k, v, past, beams):
    both = appended(past, beams, torch.stack([k, v], 3).transpose(1, 2).flatten(2), 1)
    k, v = both.view(BEAMS, -1, KV_HEADS, 2, WIDTH).permute(3, 0, 2, 1, 4)
    return sdpa(q, k, v, enable_gqa=True), both


def stacked(q, k, v, past, beams):
    old_k, old_v = past[:, beams]
    k, v = torch.cat([old_k, k], -2), torch.cat([old_v, v], -2)
    return sdpa(q, k, v, enable_gqa=True), torch.stack([k, v])


def groups_as_a_dimension(q, k, v, past, beams):
    k, v = appended(past[0], beams, k), appended(past[1], beams, v)
    return sdpa(q.unflatten(1, (KV_HEADS, -1)), k.unsqueeze(2), v.unsqueeze(2)), (k, v)


def alibi_and_left_padding(q, k, v, past, beams):
    position = past[0].shape[2]
    k, v = appended(past[0], beams, k), appended(past[1], beams, v)
    keys, values = repeat_heads(k), repeat_heads(v)
    places = keys.new_ones(keys.size(2)).cumsum(0) - 1
    slopes = 2.0 ** -torch.arange(1, HEADS + 1)
    scores = q @ keys.transpose(-1, -2) * 0.3 + slopes[:, None, None] * (places - position)
    padded = places < torch.arange(BEAMS)[:, None]
    scores = scores.masked_fill(padded[:, None, None], torch.finfo(q.dtype).min)
    return scores.softmax(-1) @ values, (k, v)


def positions_from_the_length(q, k, v, past, beams):
    start, count = past[0].size(-2), q.shape[2]
    angles = torch.arange(400.0)[start : start + count, None].cos()
    k, v = appended(past[0], beams, k * angles), appended(past[1], beams, v)
    keys = repeat_heads(k)
    causal = torch.ones(count, keys.shape[2], dtype=torch.bool).tril(keys.shape[2] - count)
    return sdpa(q * angles, keys, repeat_heads(v), causal), (k, v)


def window_by_slicing(q, k, v, past, beams):
    k, v = appended(past[0], beams, k), appended(past[1], beams, v)
    return sdpa(q, repeat_heads(k)[:, :, -WINDOW:], repeat_heads(v)[:, :, -WINDOW:]), (k, v)


def window_by_dropping(q, k, v, past, beams):
    output, (k, v) = grouped(q, k, v, past, beams)
    return output, (k[:, :, -PROMPT:], v[..., -PROMPT:, :])


def flat_batch(q, k, v, past, beams):
    k, v = appended(past[0], beams, k), appended(past[1], beams, v)
    keys, values = repeat_heads(k).flatten(0, 1), repeat_heads(v).flatten(0, 1)
    queries = q.expand(len(k), HEADS, 1, WIDTH).flatten(0, 1)
    scores = torch.bmm(queries, keys.mT).view(len(k), HEADS, 1, -1)
    return torch.bmm(scores.softmax(-1).flatten(0, 1), values), (k, v)


PAST = (BEAMS, KV_HEADS, PROMPT, WIDTH)
# Each step, with the shapes of its past, the dimension of the length and the number of new tokens.
STEPS = {
    grouped: ([PAST] * 2, 2, 1),
    multi_query: ([(BEAMS, PROMPT, WIDTH)] * 2, 1, 1),
    length_first: ([(BEAMS, PROMPT, KV_HEADS, WIDTH)] * 2, 1, 1),
    merged_in_width: ([(BEAMS, KV_HEADS, PROMPT, 2 * WIDTH)], 2, 1),
    merged_in_heads: ([(BEAMS, 2 * KV_HEADS, PROMPT, WIDTH)], 2, 1),
    merged_in_one_row: ([(BEAMS, PROMPT, KV_HEADS * 2 * WIDTH)], 1, 1),
    stacked: ([(2, *PAST)], 3, 1),
    groups_as_a_dimension: ([PAST] * 2, 2, 1),
    alibi_and_left_padding: ([PAST] * 2, 2, 1),
    positions_from_the_length: ([PAST] * 2, 2, 3),
    window_by_slicing: ([PAST] * 2, 2, 1),
    window_by_dropping: ([PAST] * 2, 2, 1),
    flat_batch: ([PAST] * 2, 2, 1),
}


def new_token(count=1, dtype=torch.float32):
    return [torch.randn(BEAMS, heads, count, WIDTH).to(dtype) for heads in (HEADS, *[KV_HEADS] * 2)]


def pasts(shapes=(PAST, PAST), dtype=torch.float32, **keywords):
    dense = tuple(torch.randn(shape).to(dtype) for shape in shapes)
    dense = dense if len(dense) > 1 else dense[0]
    return dense, tree_map(partial(PagedCache.from_dense, **keywords), dense)


def assert_same_past(paged, dense):
    for cache, tensor in zip(tree_leaves(paged), tree_leaves(dense), strict=True):
        torch.testing.assert_close(cache.to_dense(), tensor)


def decode_alongside(step, compiled, steps=25, dtype=torch.float32, **tolerances):
    shapes, length_dim, count = STEPS[step]
    dense, paged = pasts(shapes, dtype, length_dim=length_dim)
    for _ in range(steps):
        token, beams = new_token(count, dtype), torch.randint(BEAMS, (BEAMS,))
        expected, dense = step(*token, dense, beams)
        found, paged = compiled(*token, paged, beams)
        torch.testing.assert_close(found, expected, **tolerances)
    assert_same_past(paged, dense)


def remarks_of(report):
    return [r for graph in report.graphs for r in graph.remarks if r.pass_name == "paging"]


def assert_read_in_place(report):
    assert [remark.message for remark in remarks_of(report) if not remark.fired] == []
    targets = {node.target for node in report.graph.nodes}
    assert paging.ATTEND in targets and paging.READ not in targets


def test_the_step_never_holds_a_dense_cache():
    report = ragged_compile.explain(grouped, *new_token(), pasts()[1], torch.tensor([0, 0, 2]))
    assert_expected_inline(
        format_graph(report.graph).rpartition("\n")[0],  # torch chooses the order of the results
        """\
graph(beams: i64[3], past_0_table: i64[s22, s64], past_0_pool_handle: i64[1], past_0_no_pages: f32[0, 2, 8], k: f32[3, 2, 1, 8], past_1_table: i64[s54, s64], past_1_pool_handle: i64[1], past_1_no_pages: f32[0, 2, 8], v: f32[3, 2, 1, 8], q: f32[3, 4, 1, 8]):
  %0: i64[3, s64] = index_select(past_0_table, 0, beams)
  %1: i64[3, s64] = ragged.paged_keep(past_0_pool_handle, %0, [past_0_table])
  %2: f32[3, 1, 2, 8] = permute(k, [0, 2, 1, 3])
  %3: i64[3, 1] = ragged.paged_write(past_0_pool_handle, %2)
  %4: i64[3, s64 + 1] = cat([%1, %3], 1)
  %5: i64[3, s64 + 1] = ragged.paged_keep(past_0_pool_handle, %4, [%1, %3])
  %6: i64[3, s64] = index_select(past_1_table, 0, beams)
  %7: i64[3, s64] = ragged.paged_keep(past_1_pool_handle, %6, [past_1_table])
  %8: f32[3, 1, 2, 8] = permute(v, [0, 2, 1, 3])
  %9: i64[3, 1] = ragged.paged_write(past_1_pool_handle, %8)
  %10: i64[3, s64 + 1] = cat([%7, %9], 1)
  %11: i64[3, s64 + 1] = ragged.paged_keep(past_1_pool_handle, %10, [%7, %9])
  %12: f32[3, 1, 4, 8] = permute(q, [0, 2, 1, 3])
  %13: f32[3, 1, 4, 8] = ragged.paged_attention(%12, [past_0_pool_handle, past_1_pool_handle], [%5, %11], [0, 2, 8, 8, s64 + 1, 0, 3*s64 + 3, 1], [0, 2, 8, 8, s64 + 1, 0, 3*s64 + 3, 1], None, None, -inf, 0.2, False, 0.0, False, None, None, False)
  %14: f32[3, 4, 1, 8] = permute(%13, [0, 2, 1, 3])""",  # noqa: E501
    )
    assert {remark.message for remark in remarks_of(report)} == {
        "the gather moves the page table, and no keys or values",
        "the append writes only the new tokens",
        "attention reads the pages in place",
    }


@pytest.mark.sampled
@pytest.mark.parametrize("step", STEPS)
def test_decoding_takes_one_graph_and_equals_dense(step):
    with recording() as report, assert_max_graphs(1):
        decode_alongside(step, ragged_compile.compile(step, fullgraph=True, codegen="aten"))
    assert_read_in_place(report)


@pytest.mark.parametrize("step", [grouped, pytest.param(stacked, marks=pytest.mark.slow)])
def test_with_inductor_and_the_plain_backend(step):
    with recording() as report, assert_max_graphs(1):
        options = {"codegen": "inductor"}
        compiled = torch.compile(step, backend="ragged", fullgraph=True, options=options)
        decode_alongside(step, compiled, steps=120)
    assert_read_in_place(report)


def test_bfloat16():
    compiled = ragged_compile.compile(grouped, codegen="aten")
    with recording() as report:
        decode_alongside(grouped, compiled, dtype=torch.bfloat16, atol=2e-2, rtol=2e-2)
    assert_read_in_place(report)


@pytest.mark.parametrize("step", STEPS)
def test_eager_is_right_too(step):
    decode_alongside(step, step, steps=4)


def test_other_backends_are_right_too():
    decode_alongside(grouped, torch.compile(grouped, backend="aot_eager", fullgraph=True))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.kv_heads, self.width = HEADS, KV_HEADS, WIDTH
        self.q = nn.Linear(16, HEADS * WIDTH)
        self.k, self.v = nn.Linear(16, KV_HEADS * WIDTH), nn.Linear(16, KV_HEADS * WIDTH)
        self.out = nn.Linear(HEADS * WIDTH, 16)

    def forward(self, x, past, beams):
        q, k, v = (
            project(x).view(*x.shape[:2], -1, self.width).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        k, v = torch.cat([past[0][beams], k], 2), torch.cat([past[1][beams], v], 2)
        copies = self.heads // self.kv_heads
        scores = q @ repeat_heads(k, copies).mT / math.sqrt(self.width)
        mixed = scores.softmax(-1) @ repeat_heads(v, copies)
        return x + self.out(mixed.transpose(1, 2).flatten(2)), (k, v)


def test_layers_of_a_module_with_any_number_of_beams():
    layers = nn.ModuleList([Layer(), Layer()])

    def step(x, pasts, beams):
        presents = []
        for layer, past in zip(layers, pasts):
            x, present = layer(x, past, beams)
            presents.append(present)
        return x, presents

    compiled = ragged_compile.compile(step, fullgraph=True, codegen="aten")
    dense, paged = map(list, zip(pasts(), pasts()))
    with recording() as report, assert_max_graphs(1):
        for rows in (4, 2, 7, 3):
            x, beams = torch.randn(rows, 1, 16), torch.randint(len(dense[0][0]), (rows,))
            (expected, dense), (found, paged) = step(x, dense, beams), compiled(x, paged, beams)
            torch.testing.assert_close(found, expected)
    assert_read_in_place(report)
    assert_same_past(paged, dense)


def test_a_dense_past_still_gives_a_dense_result():
    compiled, beams = ragged_compile.compile(grouped, codegen="aten"), torch.tensor([1, 1, 0])
    (dense, paged), token = pasts(), new_token()
    compiled(*token, paged, beams)
    torch.testing.assert_close(compiled(*token, dense, beams), grouped(*token, dense, beams))


def test_stepping_twice_from_one_past_and_past_the_limit():
    compiled, beams = ragged_compile.compile(grouped, codegen="aten"), torch.arange(BEAMS)
    dense, paged = pasts(max_pages=BEAMS * (PROMPT + 2))
    tokens = [new_token(), new_token()]
    with recording() as report:
        results = [compiled(*token, paged, beams) for token in tokens]
    assert_read_in_place(report)
    with pytest.raises(RuntimeError, match="The PagedCache is full"):
        compiled(*new_token(), paged, beams)
    assert_same_past(paged, dense)
    for token, (output, past) in zip(tokens, results):
        expected = grouped(*token, dense, beams)
        torch.testing.assert_close(output, expected[0])
        assert_same_past(past, expected[1])


def test_keys_and_values_whose_pages_are_numbered_differently():
    (keys, values), token = pasts()[0], new_token()
    dense = (keys, values[:1].repeat(BEAMS, 1, 1, 1))
    paged, beams = tuple(map(PagedCache.from_dense, dense)), torch.tensor([2, 1, 1])
    with recording() as report:
        found = ragged_compile.compile(grouped, codegen="aten")(*token, paged, beams)[0]
    torch.testing.assert_close(found, grouped(*token, dense, beams)[0])
    assert_read_in_place(report)


SPELLINGS = {
    "tile": lambda x: x[:, :, None].tile(2, 1, 1).flatten(1, 2),
    "tile of one head": lambda x: x[:, 1:].tile(HEADS, 1, 1),
    "stack of the cache": lambda x: torch.stack([x, x], 2).flatten(1, 2),
    "stack of a view": lambda x: torch.stack([x[..., :WIDTH]] * 2, 2).flatten(1, 2),
    "cat": lambda x: torch.cat([x[:, :, None]] * 2, 2).flatten(1, 2),
    "cat along the length": lambda x: torch.cat([repeat_heads(x)] * 2, 2),
    "one sequence for all": lambda x: repeat_heads(x)[-1:].repeat(BEAMS, 1, 1, 1),
    "scaled": lambda x: repeat_heads(-x * 0.5) / torch.full((), 3.0),
    "cast and back": lambda x: repeat_heads(x.double()).float(),
    "every other token": lambda x: repeat_heads(x)[:, :, 1::2],
    "some of the repeated heads": lambda x: repeat_heads(x, 4)[:, -4:],
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_followed_into_the_pages(name):
    def attend(q, k, v):
        return sdpa(q, SPELLINGS[name](k), SPELLINGS[name](v))

    (dense, paged), q = pasts(), new_token()[0]
    with recording() as report:
        found = ragged_compile.compile(attend, fullgraph=True, codegen="aten")(q, *paged)
    torch.testing.assert_close(found, attend(q, *dense))
    assert_read_in_place(report)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_scale_leaves_the_pages_unless_it_could_overflow(dtype):
    def attend(q, k, v):
        return sdpa(q * 1000, k * 2**-20 * 1024, v, enable_gqa=True)

    (dense, paged), q = pasts(dtype=dtype), new_token(dtype=dtype)[0]
    with recording() as report:
        found = ragged_compile.compile(attend, codegen="aten")(q, *paged)
    torch.testing.assert_close(found, attend(q, *dense), atol=2e-2, rtol=2e-2)
    assert ("overflow" in "".join(report.refused("paging"))) == (dtype == torch.float16)
    assert bool(report.fired("paging")) == (dtype != torch.float16)


def test_a_soft_cap_and_a_window_reach_attention_over_pages():
    def attend(q, k, v):
        return capped_in_a_window(q, repeat_heads(k), repeat_heads(v))

    (dense, paged), q = pasts(), new_token(PROMPT)[0]
    with recording() as report:
        found = ragged_compile.compile(attend, fullgraph=True, codegen="aten")(q, *paged)
    torch.testing.assert_close(found, attend(q, *dense))
    assert_read_in_place(report)


def masked_after_softmax(q, k, v, keep):
    return ((q @ repeat_heads(k).mT).softmax(-1) * keep) @ repeat_heads(v)


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (masked_after_softmax, "copied to a dense tensor for mul with keep"),
        (lambda q, k, v, _: sdpa(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)), "heads are tiled"),
        (lambda q, k, v, _: sdpa(q, k.tile(2, 1, 1), repeat_heads(v)), "heads are tiled"),
        (lambda q, k, v, _: sdpa(q, repeat_heads(k), torch.cat([v, v], 1)), "heads are tiled"),
        (lambda q, k, v, _: sdpa(q, k + 2, v, enable_gqa=True), "only one of the keys"),
        (lambda q, k, v, _: sdpa(q[:, :2], k, v.half().float()), "to torch.float16"),
        (lambda q, k, v, _: sdpa(q[:, :2], k, v.tile(2)), "not evenly spaced"),
        (
            lambda q, k, v, _: sdpa(q[:, :3], *[repeat_heads(k)[:, 1:]] * 2),
            "cannot follow this slice",
        ),
        (lambda q, k, v, _: sdpa(q[:, :2].double(), k.double(), v.double()), "to be cast from"),
        (
            lambda q, k, v, _: sdpa(q[:, :1], k.transpose(1, 2), v.transpose(1, 2)),
            "other dimensions",
        ),
        (lambda q, k, v, _: sdpa(q, repeat_heads(k).add_(1), repeat_heads(v)), "add"),
        (lambda q, k, v, _: torch.cat([k, v], -1), "along the heads or the width"),
    ],
)
def test_what_cannot_be_carried_over_is_named_and_right(attend, reason):
    (dense, paged), q, keep = pasts(), new_token()[0], torch.rand(BEAMS, 1, 1, PROMPT) > 0.3
    with recording() as report:
        found = ragged_compile.compile(attend, fullgraph=True, codegen="aten")(q, *paged, keep)
    torch.testing.assert_close(found, attend(q, *dense, keep))
    assert not any(remark.fired for remark in remarks_of(report))
    assert reason in "\n".join(remark.message for remark in remarks_of(report))


def test_a_step_that_needs_gradients_gets_them():
    (dense, paged), beams = pasts(), torch.tensor([1, 1, 0])
    token = [part.requires_grad_() for part in new_token()]
    with torch.enable_grad(), recording() as report:
        found = ragged_compile.compile(grouped, codegen="aten")(*token, paged, beams)[0]
        expected = grouped(*token, dense, beams)[0]
        grads = [torch.autograd.grad(output.sum(), token) for output in (found, expected)]
    torch.testing.assert_close(*grads)
    assert any("no_grad" in remark.way_out for remark in remarks_of(report))


@pytest.mark.parametrize("appends", [False, True])
def test_tangents_and_second_derivatives_are_right(appends):
    def step(q, k, v, past):
        if appends:
            past = [torch.cat(pair, 2) for pair in zip(past, (k, v))]
        return ((q @ repeat_heads(past[0]).mT).softmax(-1) @ repeat_heads(past[1])).sin()

    def derivatives(function, past):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(part, part.cos()) for part in token]
            tangent = forward_ad.unpack_dual(function(*duals, past)).tangent
        with torch.enable_grad():
            q, k, v = (part.clone().requires_grad_() for part in token)
            (grad,) = torch.autograd.grad(function(q, k, v, past).sum(), q, create_graph=True)
            return tangent, torch.autograd.grad(grad.square().sum(), q)

    (dense, paged), token = pasts(), new_token()
    expected = derivatives(step, dense)
    torch.testing.assert_close(derivatives(step, paged), expected)
    options = {"fullgraph": TRACES_TANGENTS, "dynamic": False, "codegen": "aten"}
    compiled = ragged_compile.compile(step, **options)
    with recording() as report:
        torch.testing.assert_close(derivatives(compiled, paged), expected)
    if TRACES_TANGENTS and not appends:
        assert report.fired("paging") == ["attention reads the pages in place"]
