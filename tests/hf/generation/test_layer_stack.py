import pytest
import torch
from torch import nn

from ragged_compile._torch.layers import compile_for_layers, tracing_layers
from ragged_compile.hf.generation.stack import LayerRunner, replayable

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
    return layer(x, shared)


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
                found = run(block, x, shared)
                assert getattr(block, "last", x) is x
                torch.testing.assert_close(found, block(x, shared))
                x = found[0].clone()
            run.end_step()
    assert len(guarded) == LAYERS + (STEPS - 1) * guarded_in_a_later_step
