"""One step of a recurrent layer runs as fused ops."""

import pytest
import torch
import torch.nn.functional as F


def delta_step(state, decay, key, value, beta, query, recall=None, dim=-2):
    decayed = decay * state
    delta = (value - (decayed * (key if recall is None else recall)).sum(dim)) * beta
    updated = decayed + key * delta.unsqueeze(-2)
    output = (updated * query).sum(-2)
    state.copy_(updated)
    return output


def operands(batch, heads, depth, width):
    rests = (depth, width), (1, 1), (depth, 1), (width,), (1,), (depth, 1)
    return tuple(torch.randn(batch, heads, *rest) for rest in rests)


def test_the_delta_rule_is_one_op(ops_run):
    ops = ops_run(delta_step, operands(2, 3, 8, 20), operands(3, 5, 70, 128), tolerance=1e-3)
    assert "_delta_step" in ops and not {"mul", "sum"} & {*ops}


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda *given: delta_step(*given, recall=given[-1]),
        lambda *given: delta_step(*given, dim=-1),
        lambda state, decay, *rest: delta_step(state, decay * rest[0], *rest),
        lambda *given: delta_step(*(x.double() for x in given)),
    ],
)
def test_other_recurrences_are_left_alone(near_miss, ops_run):
    assert "_delta_step" not in ops_run(near_miss, operands(2, 3, 8, 8), tolerance=1e-3)


@pytest.mark.parametrize(
    ("settings", "is_fused"),
    [({}, True), ({"padding": 1}, False), ({"stride": 2}, False), ({"dilation": 2}, False)],
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_short_convolution_of_each_channel(settings, is_fused, has_bias, ops_run):
    def convolve(x, weight, bias):
        return F.conv1d(x, weight, bias if has_bias else None, groups=6, **settings)

    calls = [
        (torch.randn(b, 6, n), torch.nn.Parameter(torch.randn(6, 1, 3)), torch.randn(6))
        for b, n in [(2, 7), (3, 40)]
    ]
    assert ("_short_convolution" in ops_run(convolve, *calls)) == is_fused


@pytest.mark.parametrize("threads", [1, 3], indirect=True)
@pytest.mark.parametrize(("depth", "width", "decays"), [(32, 150, 1), (5, 3, 5), (16, 64, 16)])
def test_a_scan_equals_its_steps(depth, width, decays, threads):
    key, query = torch.nn.functional.normalize(torch.randn(2, 2, 40, 3, depth), dim=-1)
    decay, beta, value = (torch.rand(2, 40, 3, size) for size in (decays, 1, width))
    operands = torch.randn(2, 3, depth, width), decay, key, value, beta, query
    expected = torch.ops.ragged._delta_scan_reference(*operands)
    torch.testing.assert_close(torch.ops.ragged._delta_scan(*operands), expected)
