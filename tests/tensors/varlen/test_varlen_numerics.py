"""Long sums are as accurate as torch's, and derivatives of every order are right or refused."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from varlen_cases import make, random_rows

from ragged_compile.tensors import VarLenTensor
from ragged_compile.tensors.varlen.group_sum import NARROW_SLOT

LONG = 100_000
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]

# Each takes [batch, length, width], and a gain [batch, 1, width].
PROGRAMS = {
    "sum": lambda x, gain: x.sum(1),
    "mean": lambda x, gain: x.mean(1),
    "var": lambda x, gain: (x + 100).var(1),
    "norm": lambda x, gain: x.norm(dim=1),
    "logsumexp": lambda x, gain: x.logsumexp(1),
    "softmax": lambda x, gain: x.softmax(1),
    "log_softmax": lambda x, gain: x.log_softmax(1),
    "cumsum": lambda x, gain: x.cumsum(1),
    "gain": lambda x, gain: x * gain,
    "ties": lambda x, gain: x.clamp(max=0.1).amax(1),
}


def results(program, x, gain):
    """The last sequence's result, and the gradients of a tenth of its sum."""
    x, gain = x.detach().requires_grad_(), gain.detach().requires_grad_()
    result = program(x, gain)[-1]
    grads = torch.autograd.grad(result, (x, gain), torch.full_like(result, 0.1), allow_unused=True)
    return [result, *(grad[-1] for grad in grads if grad is not None)]


def check_accuracy(program, run, dtype, holes, width=2):
    long = (torch.rand(LONG, width) * torch.linspace(0, 0.1, width) + 0.1).to(dtype)
    gain = torch.ones(3, 1, width, dtype=dtype)
    ours = results(run, make([long[:37], long[:0], long], holes), gain)
    dense = results(program, long[None], gain[:1])
    # Torch's float64 stands in for the exact answer, so there the allowance covers both errors.
    exact = results(program, long[None].double(), gain[:1].double())
    limits = torch.finfo(dtype)
    for found, theirs, expected in zip(ours, dense, exact, strict=True):
        scale = max(expected.abs().max(), limits.tiny)
        allowed = 2 * (theirs - expected).abs().max() + 16 * limits.eps * scale
        if dtype == torch.float64:
            allowed = 1e-10 * max(scale, 1e-6)
        assert (found - expected).abs().max() <= allowed


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_long_sequences(name, dtype):
    check_accuracy(PROGRAMS[name], PROGRAMS[name], dtype, holes=name in ("sum", "softmax", "gain"))


@pytest.mark.parametrize("name", ["mean", "var", "softmax", "gain"])
def test_long_sequences_of_wide_rows(name):
    check_accuracy(PROGRAMS[name], PROGRAMS[name], torch.float32, True, NARROW_SLOT + 1)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("ragged", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["mean", "softmax", "gain"])
def test_long_sequences_compiled(name, backend):
    compiled = torch.compile(PROGRAMS[name], backend=backend, fullgraph=True)
    check_accuracy(PROGRAMS[name], compiled, torch.float32, holes=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_million_tenths(dtype):
    x = VarLenTensor.from_list([torch.full((10**6,), 0.1, dtype=dtype)])
    assert x.mean(1).item() == pytest.approx(0.1, rel=4 * torch.finfo(dtype).eps, abs=0)
    assert x.var(1).item() == 0


@pytest.mark.parametrize("holes", [False, True])
def test_every_length_around_a_run(holes):
    sequences = [torch.randint(-9, 9, (length,)) for length in [*range(40), 255, 256, 257, 0, 4099]]
    assert make(sequences, holes).sum(1).tolist() == [int(part.sum()) for part in sequences]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_gradient_of_a_value_for_each_position(dtype):
    x = VarLenTensor(torch.full((3 * LONG,), 0.1, dtype=dtype), torch.arange(LONG + 1) * 3)[:, :2]
    gain = torch.ones(2, dtype=dtype, requires_grad=True)
    (x * gain).sum().backward()
    assert_close(
        gain.grad, torch.full_like(gain, LONG * 0.1), rtol=4 * torch.finfo(dtype).eps, atol=0
    )


SMOOTH = {
    "softmax": lambda x, gain: (x * gain).softmax(1),
    "var": lambda x, gain: x.var(1) * x.logsumexp(1) * gain[:, 0],
    "layer_norm": lambda x, gain: F.layer_norm(torch.cat([x, x * gain], 1), (6, 2)),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_second_derivatives(name):
    def fn(values, gain):
        result = SMOOTH[name](VarLenTensor(values, [0, 3, 6], [2, 3]), gain)
        return result.to_padded() if isinstance(result, VarLenTensor) else result

    inputs = [torch.randn(shape).double().requires_grad_() for shape in [(6, 2), (2, 1, 2)]]
    assert torch.autograd.gradcheck(fn, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(fn, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, dense: VarLenTensor(dense, [0, 1, 2]).sum(1),
        lambda x, dense: (x * dense[:, None]).sum(1),
        lambda x, dense: F.linear(x, dense).sum(1),
        lambda x, dense: x.clone().add_(dense[0]).sum(1),
        lambda x, dense: torch.cat([x, dense[:, None]], 1).sum(1),
    ],
)
def test_a_derivative_that_would_be_lost_is_refused(fn):
    x, dense = make(random_rows((2, 1), 3)), torch.randn(2, 3)
    refused = pytest.raises(NotImplementedError, match="cannot carry forward-mode")
    with refused, forward_ad.dual_level():
        fn(x, forward_ad.make_dual(dense, dense))
    with refused:
        torch.func.jvp(lambda dense: fn(x, dense), (dense,), (dense,))
    with refused:
        torch.vmap(lambda dense: fn(x, dense))(dense[None].requires_grad_())
