"""Writes and views around a value that is read through a mask."""

import copy

import pytest
import torch
import torch.nn.functional as F
import zoo
from blocks import WIDTH, check, inputs
from torch import nn

WEIGHT = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))


def layer(x):
    return F.linear(x, WEIGHT)


def residual_into_the_input(x, mask):
    x += layer(x)
    return zoo.mean_pool(layer(x), mask)


def out_into_the_input(x, mask):
    return zoo.mean_pool(layer(torch.tanh(layer(x), out=x)), mask)


def write_through_a_view_of_the_input(x, mask):
    written = x.transpose(0, 1).mul_(layer(x).transpose(0, 1))
    return zoo.mean_pool(layer(written.transpose(0, 1)), mask)


def write_that_another_view_shows(x, mask):
    total = x * 1
    last = total[:, -1]
    return zoo.mean_pool(layer(total.add_(layer(x))), mask), last * 1


def strided_view_past_the_selected_row(x, mask):
    hidden = layer(x)
    wider = hidden[:, 0].as_strided((len(x), 2, WIDTH), hidden.stride())
    return wider * 1, zoo.mean_pool(layer(x.sin()), mask)


def strided_view_of_one_of_two_projections(x, mask):
    first, second = layer(x), F.linear(x, WEIGHT.t())
    return second.as_strided((4,), (WIDTH,), 1) * 1, zoo.mean_pool(layer(first), mask)


@pytest.mark.parametrize(
    "program",
    [
        residual_into_the_input,
        out_into_the_input,
        write_through_a_view_of_the_input,
        write_that_another_view_shows,
        strided_view_past_the_selected_row,
        strided_view_of_one_of_two_projections,
    ],
)
def test_the_write_or_view_sees_every_row_and_later_work_is_packed(program):
    x, mask = inputs()
    with torch.no_grad():
        report = check(program, [(x.detach(), mask)], dynamic=False, tolerance=1e-4)
    assert report.fired("padding")


def test_a_running_total_in_a_buffer():
    class Total(nn.Module):
        def forward(self, x, mask):
            return zoo.mean_pool(self.total.add_(layer(x)), mask)

    model = Total()
    model.register_buffer("total", torch.zeros(3, 7, WIDTH))
    eager = copy.deepcopy(model)
    with torch.no_grad():
        report = check(model, [inputs(), inputs()], reference=eager, tolerance=1e-4)
    torch.testing.assert_close(model.total, eager.total, atol=1e-4, rtol=1e-4)
    assert not report.fired("padding")


@pytest.mark.parametrize("like", [torch.zeros_like, torch.ones_like])
def test_a_tensor_shaped_like_a_value_with_no_real_row(like):
    def program(x, mask):
        hidden = layer(x)
        return (hidden * mask[..., None]).sum(1) + layer(like(hidden) + x)[:, 0]

    x, mask = inputs()
    assert len(check(program, [(x, mask * 0)], dynamic=False).fired("padding")) == 2
