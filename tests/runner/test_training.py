"""Training graphs run as programs, under autograd."""

import copy

import pytest
import torch
import torch.nn.functional as F
from forcing import runner_forced
from torch import nn
from torch.utils.checkpoint import checkpoint

import ragged_compile
from ragged_compile import cache
from ragged_compile.ops import head_loss
from ragged_compile.report import recording
from ragged_compile.testing import assert_matches_eager


@pytest.fixture(autouse=True)
def on_the_runner():
    with runner_forced():
        yield


class Stack(nn.Module):
    def __init__(self, checkpoints, dropout=0.0):
        super().__init__()
        self.checkpoints = checkpoints
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Dropout(dropout), nn.Linear(256, 16))
            for _ in range(3)
        )

    def forward(self, x, mask):
        for layer in self.layers:
            x = x + (checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x))
        return (x * mask[..., None]).sum(1).square().mean()


def inputs():
    return torch.randn(3, 20, 16), (torch.arange(20) < torch.tensor([[20], [4], [9]])).float()


def saved_bytes(call):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda x: x):
        call()
    return sum(sizes)


def test_checkpoints_save_memory_and_repeat_their_dropout():
    whole, x = Stack(False, 0.3), inputs()
    parted = copy.deepcopy(whole)
    parted.checkpoints = True
    compiled = [ragged_compile.compile(model) for model in (whole, parted)]
    for run in compiled:
        torch.manual_seed(1)
        loss = run(*x)
        loss.backward(retain_graph=True)
        loss.backward()
    torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in (whole, parted)))
    assert saved_bytes(lambda: compiled[1](*x)) < saved_bytes(lambda: compiled[0](*x)) / 10


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_restart_loads_a_training_program(checkpoints):
    model, fates = Stack(checkpoints), []
    for _ in range(2):
        torch.compiler.reset()
        with cache.outcomes() as found:
            compiled = ragged_compile.compile(model)
            gradients = torch.autograd.grad(compiled(*(x := inputs())), [*model.parameters()])
        torch.testing.assert_close(gradients, torch.autograd.grad(model(*x), [*model.parameters()]))
        fates += [outcome.what for outcome in found]
    assert fates == ["stored", "loaded"]


def test_a_loaded_program_still_refuses_a_partial_gradient():
    def both(x):
        hidden = x.sin()
        return hidden, hidden.exp().sum()

    for fate in ("stored", "loaded"):
        torch.compiler.reset()
        with cache.outcomes() as found:
            hidden, loss = ragged_compile.compile(both)(torch.ones(3, requires_grad=True))
        hidden.retain_grad()
        with pytest.raises(RuntimeError, match="only a part of its own"):
            loss.backward()
        assert found[0].what == fate


def loss_call(rows=11, dtype=torch.float32):
    labels = torch.randint(5000, (2, rows)).masked_fill(torch.rand(2, rows) < 0.4, -100)
    x, weight = torch.randn(2, rows, 8, dtype=dtype), torch.randn(5000, 8, dtype=dtype)
    return x.requires_grad_(), weight.requires_grad_(), labels


def loss_of(x, head, labels, **settings):
    return F.cross_entropy(F.linear(x, head).float().flatten(0, 1), labels.flatten(), **settings)


@pytest.mark.parametrize("codegen", ["auto", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("trains_the_head", [False, True])
def test_the_head_runs_in_chunks_of_the_rows_that_count(
    trains_the_head, reduction, codegen, monkeypatch
):
    monkeypatch.setattr(head_loss, "CHUNK", 0)
    monkeypatch.setattr(head_loss, "FEWEST_ROWS", 4)
    rows, linear = [], head_loss.linear
    monkeypatch.setattr(
        head_loss, "linear", lambda x, *rest: rows.append(len(x)) or linear(x, *rest)
    )
    calls = [(x, w.requires_grad_(trains_the_head), y) for x, w, y in (loss_call(), loss_call(5))]
    compiler = ragged_compile.compile(codegen=codegen, skip_passes="padding")
    assert_matches_eager(
        lambda *given: loss_of(*given, reduction=reduction),
        calls,
        compiler=compiler,
        atol=1e-4,
        rtol=1e-4,
    )
    assert max(rows) <= 4 and sum(rows) == (2 + trains_the_head) * sum(
        int((call[2] >= 0).sum()) for call in calls
    )


def test_the_fused_loss_at_its_edges():
    compiled, (x, weight, labels) = ragged_compile.compile(loss_of), loss_call()
    seconds = []
    for run in (compiled, loss_of):
        (slope,) = torch.autograd.grad(run(x, weight, labels), x, create_graph=True)
        seconds.append(torch.autograd.grad(slope.square().sum(), (x, weight)))
        nothing = run(x, weight, torch.full_like(labels, -100))
        assert nothing.isnan() and not torch.autograd.grad(nothing, x)[0].any()
        with pytest.raises(IndexError, match="out of bounds"):
            run(x, weight, torch.full_like(labels, -3))
    torch.testing.assert_close(*seconds, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda *given: loss_of(*given, label_smoothing=0.1),
        lambda x, w, y: loss_of(x, w, y, weight=w[:, 0].detach().abs()),
        lambda x, w, y: F.cross_entropy(F.linear(x[0], w, w[:, 0]), y[0]),
        lambda x, w, y: F.cross_entropy(logits := F.linear(x[0], w), y[0]) + logits.mean(),
    ],
)
def test_other_losses_are_not_fused(near_miss):
    with recording() as report:
        assert_matches_eager(
            near_miss, [loss_call()], compiler=ragged_compile.compile, atol=1e-4, rtol=1e-4
        )
    assert report.refused("linear") and not any("loss" in x for x in report.fired("linear"))
