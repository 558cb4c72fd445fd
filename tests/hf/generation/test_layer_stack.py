import pytest
import torch
from torch import nn

from ragged_compile._torch.layers import compile_for_layers, tracing_layers
from ragged_compile.backend import compile_graph
from ragged_compile.hf.generation.checks import Unsupported
from ragged_compile.hf.generation.stack import LayerRunner, replayable
from ragged_compile.options import Options

LAYERS, STEPS = 3, 4


class Plain(nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx = layer_idx
        self.linear = nn.Linear(4, 4)
        self.own = torch.randn(4)

    def forward(self, x, shared):
        return self.linear(x) * shared["factor"] + self.own * self.layer_idx, shared["factor"]


class Remembering(Plain):
    def forward(self, x, shared):
        self.last = x
        return super().forward(x, shared)


class ReturningItsOwn(Plain):
    def forward(self, x, shared):
        return super().forward(x, shared)[0], self.own


class Alternating(Plain):
    def __init__(self, layer_idx):
        super().__init__(layer_idx)
        self.negates = layer_idx == 1

    def forward(self, x, shared):
        return super().forward(-x if self.negates else x, shared)


class Shrinking(Plain):
    def forward(self, x, shared):
        return self.linear(x)[1:], None


def call(layer, x, shared):
    return (layer(x, shared),)


def through(runner):
    def run(layer, x, shared):
        replayed = runner.replay(layer, [x], [shared])
        return replayed or runner.run_guarded(layer, (x, shared), [x], [shared])[0]

    return run


@pytest.mark.parametrize(
    ("kind", "guarded_in_a_later_step"),
    [(Plain, 1), (Alternating, 2), (Remembering, 3), (ReturningItsOwn, 3), (Shrinking, 3)],
)
@torch.no_grad()
def test_only_layers_that_repeat_another_skip_their_guards(kind, guarded_in_a_later_step):
    compiled = compile_for_layers(call, lambda module, _: replayable(module, module.forward))
    guarded = []

    def counted(block, *arguments):
        guarded.append(block)
        return compiled(block, *arguments)

    blocks, run = [kind(index) for index in range(LAYERS)], LayerRunner(counted)
    with tracing_layers():
        for step in range(STEPS):
            x, shared = torch.randn(6 + step, 4), {"factor": torch.randn(4)}
            for block in blocks:
                found = through(run)(block, x, shared)
                assert getattr(block, "last", x) is x
                torch.testing.assert_close(found, block(x, shared))
                x = found[0].clone()
            run.end_step()
    assert len(guarded) == LAYERS + (STEPS - 1) * guarded_in_a_later_step


def lowered(module, inputs):
    return replayable(module, compile_graph(module, inputs, Options()))


def run_steps(between):
    blocks = [Plain(index) for index in range(4)]
    run = LayerRunner(compile_for_layers(call, lowered))
    with tracing_layers(), torch.no_grad():
        for _ in range(3):
            start, factor, results = torch.randn(6, 4), torch.randn(4), []
            for call_block in (through(run), Plain.__call__):
                x, shared, seen = start, {"factor": factor.clone()}, []
                for block in blocks:
                    x = between(call_block(block, x, shared)[0], shared, seen)
                run.end_step()
                results.append([x * 1, *seen])
            torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "between",
    [
        lambda x, shared, seen: x,
        lambda x, shared, seen: x.mul_(2),
        lambda x, shared, seen: seen.append(x.sum()) or x,
        lambda x, shared, seen: x if x[0, 0] > 0 else -x,
    ],
)
def test_a_model_may_use_a_layers_result_before_the_next_layer(between):
    run_steps(between)


def test_an_argument_that_is_edited_behind_a_noted_layer_is_noticed():
    with pytest.raises(Unsupported, match="edits a layer's argument"):
        run_steps(lambda x, shared, seen: (shared["factor"].add_(1), x)[1])
