import math
import random

import pytest
import torch

from ragged_compile.ops import NORM, ROTARY

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
NORMS = [NORM, torch.ops.ragged._norm_reference.default]
ROTARIES = [ROTARY, torch.ops.ragged._rotary_reference.default]
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


def random_operand(rng, shape, dtype, broadcasts=False):
    if broadcasts:
        shape = [
            *(rng.choice([size, 1]) for size in shape[rng.randrange(len(shape)) : -1]),
            shape[-1],
        ]
        dtype = rng.choice([dtype, dtype, torch.float32]) if dtype.itemsize == 2 else dtype
    wide = torch.randn(*shape[:-1], 2 * shape[-1]).to(dtype)
    if len(shape) > 2 and rng.random() < 0.3:
        wide = wide.transpose(0, 1).contiguous().transpose(0, 1)
    half = wide[..., shape[-1] :]
    return rng.choice([half, half, half.contiguous(), wide[..., ::2]])


def random_shape(rng, widths):
    rows = [rng.choice([0, *[1, 2, 3, 5] * 4]) for _ in range(rng.choice([0, 1, 2, 2, 3, 3, 4]))]
    return [*rows, rng.choice(widths)]


def assert_near(actual, expected, dtype):
    assert actual.dtype == dtype and actual.is_contiguous() and actual.storage_offset() == 0
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


@each_dtype
@pytest.mark.parametrize("norm", NORMS, ids=["kernel", "reference"])
def test_norms_match_the_written_out_form(norm, dtype):
    for seed in range(100):
        print("seed", seed)
        rng = random.Random(seed)
        shape = random_shape(rng, [1, 7, 16, 33, 384, 1030])
        x = random_operand(rng, shape, dtype)
        residual, weight, bias = (
            rng.choice([None, random_operand(rng, shape, dtype, broadcasts=True)]) for _ in range(3)
        )
        centered, keeps_sum = rng.random() < 0.5, rng.random() < 0.5
        result, kept = norm(x, residual, weight, bias, 1e-3, centered, keeps_sum)

        total = x if residual is None else x + residual
        expected = total.double() - centered * total.double().mean(-1, keepdim=True)
        expected = expected / (expected.square().mean(-1, keepdim=True) + 1e-3).sqrt()
        expected = expected * (1 if weight is None else weight) + (0 if bias is None else bias)
        assert_near(result, expected, total.dtype)
        assert torch.equal(kept, total) if keeps_sum else kept.shape == (0,)


@each_dtype
@pytest.mark.parametrize("rotary", ROTARIES, ids=["kernel", "reference"])
def test_rotations_match_the_written_out_form(rotary, dtype):
    for seed in range(100):
        print("seed", seed)
        rng = random.Random(seed)
        shape = random_shape(rng, [2, 6, 16, 34, 64, 1030])
        x = random_operand(rng, shape, dtype)
        cos, sin = (random_operand(rng, shape, dtype, broadcasts=True) for _ in range(2))
        first, second = x.double().chunk(2, -1)
        assert_near(
            rotary(x, cos, sin), x.double() * cos + torch.cat([-second, first], -1) * sin, dtype
        )


def test_a_large_mean_costs_no_precision_and_a_bad_row_spoils_only_itself():
    x = torch.randn(4, 100) + 1000
    x[1, 99], x[2, 0] = math.inf, math.nan
    result, _ = NORM(x, None, None, None, 1e-12, True, False)
    expected = torch.layer_norm(x.double(), [100], eps=1e-12).float()
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-3, equal_nan=True)


def test_bad_operands_are_named():
    x = torch.ones(2, 4)
    with pytest.raises(ValueError, match=r"weight of shape \[3\] does not broadcast"):
        NORM(x, None, torch.ones(3), None, 1e-5, True, False)
    with pytest.raises(ValueError, match=r"sin of shape \[3, 4\] does not broadcast"):
        ROTARY(x, x, torch.ones(3, 4))
    with pytest.raises(TypeError, match="residual must be floating point"):
        NORM(x, x.long(), None, None, 1e-5, True, False)
    with pytest.raises(ValueError, match="even width"):
        ROTARY(*[torch.ones(2, 3)] * 3)


def test_fakes_and_derivatives_agree_with_the_ops():
    x, y, weight = torch.randn(2, 3, 4), torch.randn(3, 4).bfloat16(), torch.randn(4)
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(NORM, (x, y, weight, None, 1e-5, False, True), test_utils=checks)
    torch.library.opcheck(ROTARY, (x, y, weight), test_utils=checks)
    given = [tensor.double().requires_grad_() for tensor in (x, y, weight)]
    assert torch.autograd.gradcheck(lambda *some: NORM(*some, None, 1e-5, True, True), given)
    assert torch.autograd.gradcheck(ROTARY, given)
