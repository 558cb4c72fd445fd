import gc
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from ragged_compile import ops
from ragged_compile.kernels.build import count_prepacked

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}


def written_out(x, weights, biases, activation="none", gated=False):
    parts = [
        F.linear(x.double(), weight.double(), None if bias is None else bias.double())
        for weight, bias in zip(weights, biases)
    ]
    activate = ops.ACTIVATIONS[activation]
    return activate(parts[0]) * parts[1] if gated else activate(torch.cat(parts, -1))


def random_matrix(rng, rows, columns, dtype, scale=1.0):
    layout = rng.choice(["plain", "plain", "transposed", "slice", "steps"])
    shape = {
        "transposed": (columns, rows),
        "slice": (rows, columns + 3),
        "steps": (rows, 2 * columns),
    }
    base = (torch.randn(shape.get(layout, (rows, columns))) * scale).to(dtype)
    return {"transposed": base.t(), "slice": base[:, 3:], "steps": base[:, ::2]}.get(layout, base)


def random_call(seed, dtype):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows = rng.choice([0, 1, 2, 3, 7, 17, 33, 100, 800])
    inputs = rng.choice([1, 3, 17, 32, 33, 96, 300] + [1024, 1056, 2101] * (rows < 800))
    gated = rng.random() < 0.3
    sizes = [rng.choice([1, 3, 16, 17, 33, 64, 100, 208]) for _ in range(rng.randint(1, 3))]
    stored = rng.choice([dtype, dtype, torch.float32]) if dtype.itemsize == 2 else dtype
    weights = [
        random_matrix(rng, size, inputs, stored, inputs**-0.5)
        for size in (sizes[:1] * 2 if gated else sizes)
    ]
    if seed % 4 == 0:
        for weight in weights[: rng.randint(1, 3)]:
            weight.copy_(weight.bfloat16())
    biases = [rng.choice([None, random_matrix(rng, 1, len(w), stored)[0]]) for w in weights]
    x = random_matrix(rng, rows, inputs, dtype)
    if rows == 100:
        x = x.unflatten(0, (4, 25)).transpose(0, rng.choice([0, 1]))
    return (x, weights, biases), {"activation": rng.choice(list(ops.ACTIVATIONS)), "gated": gated}


def assert_near(actual, expected, dtype):
    size = max(float(expected.detach().abs().max()), 1) if expected.numel() else 1
    atol = TOLERANCE[dtype] * size
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("dtype", "count"),
    [(torch.float32, 300), (torch.bfloat16, 150), (torch.float16, 40), (torch.float64, 20)],
    ids=str,
)
def test_random_calls_match_the_written_out_form(dtype, count):
    for seed in range(count):
        print("seed", seed)
        arguments, options = random_call(seed, dtype)
        expected = written_out(*arguments, **options)
        for frozen in (False, True, True):
            actual = ops.linear(*arguments, **options, frozen=frozen)
            assert actual.dtype == dtype and actual.is_contiguous()
            assert_near(actual, expected, dtype)


@pytest.mark.parametrize("threads", [2, 5], indirect=True)
@pytest.mark.parametrize("rows", [1, 14, 211])
def test_threads_share_the_work(threads, rows):
    x, weight = torch.randn(rows, 320), torch.randn(1088, 320) / 18
    for weights in ([weight, weight[:40]], [weight.t().contiguous().t()]):
        arguments = (x, weights, [w[:, 0] for w in weights])
        for frozen in (False, True):
            assert_near(ops.linear(*arguments, frozen=frozen), written_out(*arguments), x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_match_the_written_out_form(dtype):
    for seed in range(1000, 1050):
        print("seed", seed)
        (x, weights, biases), options = random_call(seed, dtype)
        # Rounding may move a value across the kink.
        options["activation"] = options["activation"].replace("relu", "none")
        leaves = [t.requires_grad_() for t in (x, *weights, *biases)[seed % 2 :] if t is not None]
        actual, expected = (run(x, weights, biases, **options) for run in (ops.linear, written_out))
        upstream = torch.randn_like(actual)
        for got, want in zip(
            torch.autograd.grad(actual, leaves, upstream),
            torch.autograd.grad(expected, leaves, upstream.double()),
        ):
            assert got.dtype == want.dtype
            assert_near(got, want, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("batch", [0, 2])
def test_a_result_that_needs_a_gradient_may_be_edited_in_place(batch, dtype):
    x, bias = torch.randn(batch, 3, 4, dtype=dtype), torch.randn(5, dtype=dtype)
    weight = torch.randn(5, 4, dtype=dtype, requires_grad=True)
    results = ops.linear(x, [weight], [bias]), F.linear(x, weight, bias)
    torch.testing.assert_close(*(torch.autograd.grad(y.relu_().sum(), weight) for y in results))


def test_gradcheck_to_second_order():
    leaves = [
        torch.randn(s, dtype=torch.float64).requires_grad_() for s in ((2, 3, 4), (5, 4), (5,))
    ]

    def run(x, weight, bias):
        return ops.linear(x, [weight, weight * 2], [bias, None], activation="silu", gated=True)

    assert torch.autograd.gradcheck(run, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, leaves, fast_mode=True)


@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
def test_activations_are_accurate_everywhere(activation):
    x = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([1e30, -1e30, 200, -200, math.nan])])
    actual = ops.linear(x[:, None], [torch.ones(1, 1)], [None], activation=activation)[:, 0]
    expected = ops.ACTIVATIONS[activation](x.double()).float()
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 50])
def test_plain_weights_are_read_on_every_call(rows):
    x, weight = torch.ones(rows, 32), torch.zeros(64, 32)
    ops.linear(x, [weight], [None])
    weight.data[5, 7] += 1
    assert ops.linear(x, [weight], [None]).sum() == rows


def test_prepacked_copies_follow_their_weight():
    gc.collect()
    ops.forget_prepacked_weights()
    x, weight = torch.ones(50, 32), torch.zeros(64, 32)

    def total():
        return ops.linear(x, [weight], [None], frozen=True)[0].sum()

    assert total() == 0
    weight[5, 7] += 1
    assert total() == 1
    weight.data[5, 7] += 1
    assert total() == 1
    ops.forget_prepacked_weights()
    assert total() == 2
    weight.data += 1
    assert total() == 2 + 64 * 32
    for value in range(20):
        weight = None
        weight = torch.zeros(64, 32)
        weight.data[5, 7] = value
        assert total() == value
    assert count_prepacked() == 1
    weight = None
    assert count_prepacked() == 0


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("outputs", [67, 260, 1031])
def test_few_rows_meet_an_odd_number_of_outputs(rows, outputs):
    x, weight, bias = torch.randn(rows, 64), torch.randn(outputs, 64) / 8, torch.randn(outputs)
    stored = weight, weight.t().contiguous().t()
    for weights in itertools.product(stored, stored):
        for gated, frozen in itertools.product((False, True), repeat=2):
            arguments, options = (x, weights, [bias, None]), {"activation": "silu", "gated": gated}
            actual = ops.linear(*arguments, **options, frozen=frozen)
            assert_near(actual, written_out(*arguments, **options), x.dtype)


@pytest.mark.parametrize("threads", [1, 3], indirect=True)
@pytest.mark.parametrize("outputs", [5, 64, 150])
def test_weights_of_bfloat16_values_lose_no_bit_when_frozen(threads, outputs):
    weight = torch.randn(outputs, 304).bfloat16().float()
    one_finer = weight.clone()
    one_finer[-1, -1] = 1 + 2**-23
    for rows in (1, 4, 13, 304):
        x = torch.eye(304)[-rows:]
        for exact in (weight, one_finer):
            assert torch.equal(ops.linear(x, [exact], [None], frozen=True), exact[:, -rows:].t())


def test_weights_made_in_inference_mode_can_be_frozen():
    with torch.inference_mode():
        x, weight = torch.randn(2, 50, 32)
        actual = ops.linear(x, [weight], [None], frozen=True)
    torch.testing.assert_close(actual, x @ weight.t())


@pytest.mark.parametrize("rows", [0, 3])
def test_autocast_is_ignored(rows):
    x = torch.randn(rows, 4)
    with torch.autocast("cpu"):
        assert ops.linear(x, [torch.randn(2, 4)], [None]).dtype == torch.float32


W = torch.ones(3, 4)


@pytest.mark.parametrize(
    ("weights", "biases", "options", "error", "message"),
    [
        ([W.t()], [None], {}, ValueError, r"got \[2, 4\] and \[4, 3\]"),
        ([W], [torch.ones(4)], {}, ValueError, r"needs a bias of shape \[3\]"),
        ([W], [], {}, ValueError, "1 weights and 0 biases"),
        ([W.double()], [None], {}, TypeError, "a weight or bias is torch.float64"),
        ([W], [None], {"activation": "tanh"}, ValueError, "must be one of"),
        ([W, W[:2]], [None, None], {"gated": True}, ValueError, "two weights of one shape"),
    ],
)
def test_bad_input_is_named(weights, biases, options, error, message):
    with pytest.raises(error, match=message):
        ops.linear(torch.ones(2, 4), weights, biases, **options)
