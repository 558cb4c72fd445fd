"""The linear op in int8 and bfloat16, and with weights that are integers already."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_linear_op import assert_near, random_call, written_out

from ragged_compile import ops
from ragged_compile.kernels.build import count_prepacked
from ragged_compile.ops.quantise import GROUP, rounded_input, rounded_weight

DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16]


def in_int8(x, *weights, **settings):
    biases = [None] * len(weights)
    return ops.linear(x, weights, biases, frozen=True, precision="int8", **settings)


@pytest.mark.parametrize("threads", [1, 3], indirect=True)
@pytest.mark.parametrize("precision", ["int8", "bfloat16", "int4"])
def test_it_multiplies_the_rounded_operands(precision, threads):
    for seed in range(60):
        dtype = DTYPES[seed % 4]
        (x, weights, biases), settings = random_call(seed, dtype)
        # Only some CPUs round the input to bfloat16, and a library rounds the product too.
        x = x.bfloat16().to(dtype) if precision == "bfloat16" else x
        found = ops.linear(x, weights, biases, **settings, frozen=True, precision=precision)
        rounded = [rounded_weight(weight, precision) for weight in weights]
        expected = written_out(rounded_input(x, precision), rounded, biases, **settings)
        assert found.dtype == dtype and found.is_contiguous()
        on_matrix_unit = precision == "bfloat16" and torch.cpu.get_capabilities().get("amx_bf16")
        coarsest = torch.bfloat16 if on_matrix_unit else dtype
        assert_near(found / 4, expected / 4, coarsest)


def test_the_reference_rounds_as_the_kernel_does():
    x, weights = torch.randn(9, 100), [torch.randn(20, 100) / 10]
    expected = torch.ops.ragged._linear_reference(x, weights, [None], "gelu", False, True, "int8")
    torch.testing.assert_close(in_int8(x, *weights, activation="gelu"), expected, rtol=0, atol=2e-5)
    assert 1e-4 < (expected - written_out(x, weights, [None], "gelu")).abs().max() < 0.1


@pytest.mark.parametrize("threads", [1, 2], indirect=True)
def test_a_row_is_the_same_to_the_bit_in_any_batch(threads):
    x, weights = torch.randn(300, 200), [torch.randn(130, 200) for _ in range(2)]
    whole = in_int8(x, *weights, activation="silu", gated=True)
    for rows in (slice(0, 1), slice(7, 9), slice(50, 57), slice(100, 131), slice(299, 300)):
        assert torch.equal(in_int8(x[rows], *weights, activation="silu", gated=True), whole[rows])


@pytest.mark.parametrize("rows", [1, 6, 40])
@pytest.mark.parametrize("is_gated", [False, True])
def test_four_bits_are_the_references(rows, is_gated):
    x, weights = torch.randn(rows, 200), [torch.randn(150, 200) ** power for power in (1, 3)]
    weights[0][3], weights[0][4, :40], weights[0][5, 0] = 0, 1, 100
    call = x, weights, [None] * 2, "silu", is_gated, True, "int4"
    expected = torch.ops.ragged._linear_reference(*call)
    torch.testing.assert_close(torch.ops.ragged._linear(*call), expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("rows", [1, 6, 40])
def test_one_call_may_mix_four_bits_with_eight(rows):
    x, weights = torch.randn(rows, 320), [torch.randn(outputs, 320) for outputs in (320, 130, 170)]
    call = x, weights, [None] * 3, "none", False, True, "int4"
    expected = torch.ops.ragged._linear_reference(*call)
    torch.testing.assert_close(torch.ops.ragged._linear(*call), expected, rtol=1e-3, atol=1e-2)


def test_four_bits_have_sixteen_levels_in_a_run_but_spare_sensitive_layers():
    def levels(*shape):
        runs = rounded_weight(torch.randn(shape), "int4")[:8].reshape(-1, 32)
        return max(len(run.unique()) for run in runs)

    assert levels(256, 256) <= 16 < min(levels(20_000, 256), levels(16, 256), levels(128, 512))
    weight = torch.randn(256, 256)
    assert (rounded_weight(weight, "int4") - weight).std() < 0.08


@pytest.mark.parametrize("precision", ["full", "int8", "int4", "bfloat16"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_only_the_experts_with_rows_are_read(precision, is_transposed):
    x, weights = torch.randn(50, 70), torch.randn(5, 130, 70)
    weights = weights.mT.contiguous().mT if is_transposed else weights
    weights[1] = weights[4] = math.nan
    ends, before = torch.tensor([1, 1, 8, 48, 48], dtype=torch.int32), count_prepacked()
    found = ops.GROUPED_LINEAR(x, weights, ends, True, precision)
    assert count_prepacked() - before <= 3 and not found[48:].any()
    for expert, rows in ((0, slice(1)), (2, slice(1, 8)), (3, slice(8, 48))):
        alone = ops.linear(x[rows], [weights[expert]], [None], frozen=True, precision=precision)
        assert torch.equal(found[rows], alone)
    with pytest.raises(ValueError, match="the ends must rise"):
        ops.GROUPED_LINEAR(x, weights, ends.flip(0), True, precision)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_operands_do_not_saturate(sign):
    x, weight = torch.full((3, 4096), 2.0 * sign), torch.full((5, 4096), 0.5)
    x[1, ::2] = 0
    torch.testing.assert_close(in_int8(x, weight), x @ weight.T, rtol=0.01, atol=0)


def test_an_outlier_costs_only_its_own_group():
    x, weight = torch.randn(4, 4 * GROUP), torch.randn(8, 4 * GROUP)
    x[:, 0], weight[:, :GROUP] = 1e3, 0
    assert torch.cosine_similarity(in_int8(x, weight), x @ weight.T).min() > 0.999


@pytest.mark.parametrize("activation", ["none", "relu"])
def test_nan_infinity_and_zeros_stay_in_their_row(activation):
    x, weight = torch.randn(7, 130), torch.randn(70, 130)
    expected = in_int8(x, weight, activation=activation)
    x[1, 3], x[2, 129], x[3, 64], x[4] = math.nan, math.inf, -math.inf, 0
    found = in_int8(x, weight, activation=activation)
    assert found[1:4].isnan().all() and not found[4].any()
    assert torch.equal(found[[0, 5, 6]], expected[[0, 5, 6]])


def test_a_nan_or_zeros_in_a_weight_stay_in_their_column():
    x, weight = torch.randn(3, 40), torch.randn(5, 40)
    weight[1, 2], weight[3] = math.nan, 0
    found = in_int8(x, weight)
    assert found[:, 1].isnan().all() and not found[:, 3].any() and found[:, ::2].isfinite().all()


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize(("frozen", "precision"), [(False, "full"), (True, "full"), (True, "int8")])
def test_integer_weights_are_taken_as_they_are(rows, frozen, precision):
    x, integers = torch.randn(rows, 90), torch.randint(-128, 128, (90, 90), dtype=torch.int8)
    weights = [integers, integers.T, integers[::2]]
    found = ops.linear(x, weights, [None] * 3, frozen=frozen, precision=precision)
    given = rounded_input(x, "int8") if precision == "int8" else x
    assert_near(found, written_out(given, weights, [None] * 3), torch.float32)


def test_a_low_precision_needs_frozen_weights_and_has_no_derivative():
    x, weight = torch.randn(2, 8), torch.randn(4, 8)
    with pytest.raises(ValueError, match="frozen=False"):
        ops.linear(x, [weight], [None], precision="int8")
    with pytest.raises(NotImplementedError, match="no derivative"):
        in_int8(x.requires_grad_(), weight)


@pytest.mark.slow
def test_a_cpu_with_a_matrix_unit_calls_torchs_product_and_no_reference():
    script = """
import torch
features = dict(torch.cpu.get_capabilities(), amx_bf16=True)
torch.cpu.get_capabilities = lambda: features
from test_linear_op import *
calls = [random_call(seed, [torch.bfloat16, torch.float32][seed % 2]) for seed in range(40)]
calls = [(call, settings, written_out(*call, **settings)) for call, settings in calls]
with torch.profiler.profile() as profile:
    for number, (call, settings, expected) in enumerate(calls):
        if call[0].numel():
            settings |= dict(frozen=number % 4 > 0, precision=["full", "bfloat16"][number % 2])
            assert_near(ops.linear(*call, **settings), expected, torch.bfloat16)
names = {event.name for event in profile.events()}
assert "aten::mm" in names and "aten::linear" not in names
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parent)
