"""The ops under torch's tracing, autograd and Inductor."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from ragged_compile import ops
from ragged_compile.ops.scoring import Scoring
from ragged_compile.testing import assert_matches_eager

OFFSETS = torch.tensor([0, 3, 3, 7])


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def test_each_op_is_one_node_before_autograd():
    def run(x, weight):
        y = ops.linear(x, [weight], [None], activation="gelu")
        return ops.attention(y, y, y, OFFSETS, OFFSETS), ops.dense_attention(y, y, y, causal=True)

    graph = make_fx(run, pre_dispatch=True)(leaf(1, 7, 2, 4), leaf(4, 4)).graph
    calls = [str(node.target) for node in graph.nodes if node.op == "call_function"]
    assert calls == [
        f"ragged.{name}.default" for name in ("linear", "attention", "dense_attention")
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_opcheck_accepts_the_raw_ops(dtype):
    query, key, bias = (
        torch.randn(s, dtype=dtype) for s in ((7, 4, 3), (1, 7, 2, 3), (1, 4, 4, 4))
    )
    seeds = torch.randint(2**32, (len(OFFSETS) - 1, 4, 1, 1))
    call = (query, key, key, OFFSETS, OFFSETS, *[None] * 5, bias, seeds)
    call += tuple(Scoring(fill=-1e9, causal=True, dropout_p=0.25).settings.values())
    output, stats = torch.ops.ragged._attention_with_stats(*call)
    for op, arguments in (
        (torch.ops.ragged._attention, call),
        (torch.ops.ragged._attention_with_stats, call),
        (torch.ops.ragged._attention_backward, (*call, output * 2, output, stats, True)),
        (torch.ops.ragged._attention_backward, (*call, output * 2, output, stats, False)),
        (
            torch.ops.ragged._linear,
            (key, [query[0], query[1]], [None, bias[0, 0, 0]], "silu", True, False),
        ),
    ):
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


def test_opcheck_accepts_the_public_ops():
    rows = (leaf(7, 4, 3), leaf(7, 2, 3), leaf(7, 1, 5), OFFSETS, OFFSETS)
    torch.library.opcheck(torch.ops.ragged.attention, rows, {"bias": leaf(3, 1, 4, 4)})
    dense = (leaf(2, 4, 5, 3), leaf(3, 2, 6, 3), leaf(3, 2, 6, 3))
    torch.library.opcheck(torch.ops.ragged.dense_attention, dense, {"key_batch": OFFSETS[:2] // 2})
    operands = (leaf(2, 3, 4), [leaf(5, 4), leaf(6, 4)], [leaf(5), None])
    torch.library.opcheck(torch.ops.ragged.linear, operands, {"activation": "relu"})


@pytest.mark.parametrize("training", [False, True])
def test_dense_attention_takes_one_graph_for_all_sizes(training):
    def run(query, key, mask, beams):
        return ops.dense_attention(query, key, key, mask=mask, key_batch=beams)

    def inputs(batch, queries, keys):
        query, key = leaf(batch, 4, queries, 8), leaf(batch + 7, 2, keys, 8)
        return query, key, torch.rand(batch, 1, queries, keys) > 0.3, torch.randint(5, (batch,))

    calls = [inputs(3, 5, 6), inputs(2, 2, 2), inputs(4, 4, 200), inputs(9, 130, 3)]
    with torch.set_grad_enabled(training):
        assert_matches_eager(run, calls, backend="aot_eager", dynamic=True, max_graphs=1)


def packed_layer(x, mask, weight, bias):
    rows = x.flatten(0, 1).index_select(0, mask.flatten().nonzero()[:, 0])
    offsets = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
    merged = ops.linear(rows, [weight, weight.t(), weight], [bias, None, None])
    attended = ops.attention(*merged.unflatten(1, (3, 2, 8)).unbind(1), offsets, offsets)
    return ops.linear(attended.flatten(1), [weight], [bias], activation="gelu").sum(0)


@pytest.mark.sampled
@pytest.mark.parametrize("training", [False, True])
def test_inductor_takes_any_token_count_and_hits_its_cache(training):
    weight, bias = (leaf(16, 16) / 4).detach().requires_grad_(), leaf(16)
    masks = [torch.rand(3, 7) > 0.5, torch.zeros(2, 5) > 0, torch.arange(8).view(4, 2) == 3]
    calls = [(leaf(*mask.shape, 16), mask, weight, bias) for mask in masks]
    options = {"dynamic": True, "fullgraph": True, "max_graphs": 1, "rtol": 1e-4, "atol": 1e-4}
    with torch.set_grad_enabled(training):
        assert_matches_eager(packed_layer, calls, backend="inductor", **options)
        counters.clear()
        assert_matches_eager(packed_layer, calls, backend="inductor", **options)
    assert counters["inductor"]["fxgraph_cache_hit"]
    assert not counters["inductor"]["fxgraph_cache_miss"]


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_dropout_draws_anew_and_its_backward_sees_the_same_draw(backend):
    query, offsets = torch.zeros(24, 1, 4), torch.tensor([0, 24])

    def attend(value):
        return ops.attention(query, query, value, offsets, offsets, dropout_p=0.5)

    def run(value):
        return attend(value), attend(value), checkpoint(attend, value, use_reentrant=False)

    value = torch.eye(24)[:, None].requires_grad_()
    outputs = (torch.compile(run, backend=backend, fullgraph=True) if backend else run)(value)
    assert not torch.equal(outputs[0], outputs[1])
    # With the identity as values, each output is its weights, and the gradient their transpose.
    (grad,) = torch.autograd.grad(outputs, value, [value.detach()] * 3)
    torch.testing.assert_close(grad[:, 0], sum(outputs)[:, 0].t())


def test_meta_tensors_give_shapes():
    x = torch.empty(2, 4, 5, 8, device="meta")
    assert ops.dense_attention(x, x, ops.linear(x, [x[0, 0]], [None])).shape == (2, 4, 5, 5)
