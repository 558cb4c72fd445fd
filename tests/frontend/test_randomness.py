"""One RNG state gives one result, however the forward pass is run."""

import blocks
import pytest
import torch
import torch.nn.functional as F
from forcing import runner_forced
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ragged_compile
from ragged_compile.options import PASS_NAMES
from ragged_compile.report import recording

sdpa = F.scaled_dot_product_attention


def fused(q, k, v, mask):
    return sdpa(q, k, v, (mask != 0)[:, None, None], dropout_p=0.3)


def written_out(q, k, v, mask):
    scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(mask[:, None, None] == 0, -torch.inf)
    return F.dropout(scores.softmax(-1), 0.3) @ v


def heads_on_the_batch(q, k, v, mask):
    q, k, v = (x.transpose(0, 1).flatten(0, 1) for x in (q, k, v))
    seen = (mask != 0).repeat(blocks.HEADS, 1)[:, None]
    return sdpa(q, k, v, seen, dropout_p=0.3).unflatten(0, (blocks.HEADS, -1)).transpose(0, 1)


def shared_heads(q, k, v, mask):
    return sdpa(q, k[:, :1], v[:, :1], (mask != 0)[:, None, None], 0.3, enable_gqa=True)


class Hidden(torch.autograd.Function):
    """With gradients the passes cannot see into it, and without they can."""

    @staticmethod
    def forward(ctx, x):
        return F.dropout(x, 0.3)

    @staticmethod
    def backward(ctx, grad):
        return grad


class Layer(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(blocks.WIDTH, blocks.HEADS, 16, dropout=0.3, batch_first=True)

    def forward(self, x, mask):
        return (super().forward(x, src_key_padding_mask=mask == 0) * mask[..., None]).sum(1)


MODELS = {
    "fused": lambda: blocks.Block(attend=fused, between=nn.Dropout(0.3)),
    "written out": lambda: blocks.Block(attend=written_out, between=nn.Dropout(0.3, inplace=True)),
    "heads on the batch": lambda: blocks.Block(attend=heads_on_the_batch),
    "shared heads": lambda: blocks.Block(attend=shared_heads),
    "noise": lambda: blocks.Block(attend=fused, between=lambda x: x + torch.randn_like(x)),
    "alpha dropout": lambda: blocks.Block(between=nn.AlphaDropout(0.3)),
    "custom function": lambda: blocks.Block(between=Hidden.apply),
    "torch's layer": Layer,
}


def seeded(model, *inputs, grad=False):
    torch.manual_seed(5)
    with torch.set_grad_enabled(grad):
        output = model(*inputs)
    gradients = torch.autograd.grad(output.square().sum(), inputs[0]) if grad else ()
    return output.detach(), torch.rand(()), *gradients


@pytest.mark.parametrize("name", MODELS)
def test_the_mask_does_not_depend_on_the_passes_or_the_grad_mode(name):
    if name == "custom function" and torch.__version__ < "2.12":
        pytest.skip("Dynamo cannot trace this function")
    model, call = MODELS[name](), blocks.inputs("holes", 4, 9)
    plain = ragged_compile.compile(model, codegen="aten", skip_passes=PASS_NAMES)
    expected = seeded(plain, *call, grad=True)
    with runner_forced(), recording() as report:
        compiled = ragged_compile.compile(model)
        assert_close(seeded(compiled, *call), expected[:2])
        assert_close(seeded(compiled, *call, grad=True), expected, rtol=1e-4, atol=1e-4)
    assert report.fired("padding") and report.fired("runner")
    assert not torch.allclose(compiled(*call), compiled(*call))


@pytest.mark.sampled(one_in=8)
@pytest.mark.parametrize("name", MODELS)
def test_inductor_replays_what_the_runner_drew(name):
    model, call = MODELS[name](), blocks.inputs("left", 4, 9)
    with runner_forced():
        first = seeded(ragged_compile.compile(model), *call)
        expected = seeded(ragged_compile.compile(model), *call, grad=True)
    found = seeded(ragged_compile.compile(model, codegen="inductor"), *call, grad=True)
    assert_close(found[:2], first, rtol=1e-4, atol=1e-4)
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_checkpoint_gets_the_gradient_of_the_mask_that_it_used(is_inside):
    """With no bias, sum(y) equals sum(x * dy/dx) only under one mask."""
    block = nn.Sequential(nn.Linear(64, 256, False), nn.Dropout(0.5), nn.Linear(256, 64, False))
    x = torch.randn(40, 64, requires_grad=True)
    if is_inside:
        total = ragged_compile.compile(lambda x: checkpoint(block, x, use_reentrant=False))(x).sum()
    else:
        total = checkpoint(ragged_compile.compile(block), x, use_reentrant=True).sum()
    total.backward()
    assert_close((x * x.grad).sum(), total, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 4)] * 3,
        [(3, 5, 4), (1, 6, 4), (6, 4)],
        [(1, 2, 5, 4), (3, 2, 6, 4), (3, 1, 6, 2)],
        [(2, 3, 2, 5, 4), (1, 3, 1, 5, 4), (2, 1, 2, 5, 4)],
    ],
    ids=str,
)
def test_attention_of_any_rank_equals_eager_where_nothing_drops(shapes):
    def attend(q, k, v):
        return sdpa(q, k, v, dropout_p=1e-9, is_causal=True)

    call = [torch.randn(shape) for shape in shapes]
    found, expected = ragged_compile.compile(attend, codegen="aten")(*call), attend(*call)
    assert_close(found, expected, check_stride=True)


@pytest.mark.parametrize("shape", [(), (100_000,), (300, 400), (30, 50, 80)], ids=str)
def test_dropout_keeps_its_share_independently(shape):
    drop = ragged_compile.compile(lambda x: F.dropout(x, 0.25), codegen="aten")
    first, second = (drop(torch.ones(shape)) for _ in range(2))
    assert first.shape == shape and set(first.mul(3).round().unique().tolist()) <= {0, 4}
    for other in (second, *(first.roll(1, dim) for dim in range(len(shape)))) if shape else ():
        assert (first * other).ne(0).float().mean().item() == pytest.approx(0.75**2, abs=0.01)


def test_past_the_recompile_limit_no_call_gets_eagers_mask():
    drop = ragged_compile.compile(lambda x: F.dropout(x, 0.5), codegen="aten", dynamic=False)
    x = torch.ones(20, 20, requires_grad=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        assert_close(seeded(drop, x), seeded(drop, x, grad=True)[:2])
