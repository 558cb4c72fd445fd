import pytest
import torch

from ragged_compile.ops.dropout import draw_seeds, drop_at, dropout


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("shape", [(3, 5), (2, 70, 333), (2, 3, 1, 4), (0, 4), (2, 4, 1)])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.mT, lambda x: x[..., 1:]])
def test_the_kernel_equals_the_formula(shape, rate, view):
    x = view(torch.randn(shape)).requires_grad_()
    seeds, grad = draw_seeds(x.shape[:-2], x.device), torch.randn(x.shape)
    rows, columns = map(torch.arange, x.shape[-2:])
    found, expected = dropout(x, seeds, rate), drop_at(x, seeds, rows[:, None], columns, rate)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert found.is_contiguous() == expected.is_contiguous()
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (found, expected)))
