"""What a program may do with the results of a compiled forward pass."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ragged_compile


class Classifier(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 2))

    def forward(self, x):
        hidden = self[1](self[0](x)).tanh()
        return self[2](hidden), hidden, hidden[:, 0]


def example():
    return torch.linspace(-1, 1, 80).view(5, 16).requires_grad_()


@pytest.mark.parametrize("dynamic", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_retained_graph_runs_backward_again(dynamic):
    def gradient(model):
        x = example()
        model(x)[0].sum().backward()
        logits = model(x)[0]
        logits[:, 0].sum().backward(retain_graph=True)
        logits[:, 1].square().sum().backward()
        return x.grad

    model = Classifier()
    assert_close(gradient(ragged_compile.compile(model, dynamic=dynamic)), gradient(model))


ASKING = {
    "retain_grad": lambda total, hidden: (hidden.retain_grad(), total.backward(), hidden.grad)[2],
    "a hook": lambda total, hidden: (
        hidden.register_hook((seen := []).append),
        total.backward(),
        seen[0],
    )[2],
    "a gradient": lambda total, hidden: torch.autograd.grad(total, hidden)[0],
}


@pytest.mark.parametrize("codegen", ["auto", "inductor", "aten"])
@pytest.mark.parametrize("way", ASKING)
def test_a_returned_hidden_state_gets_its_whole_gradient_or_an_error(way, codegen):
    model = Classifier()
    compiled = ragged_compile.compile(model, codegen=codegen)

    def gradient(model, *used):
        results = model(example())
        return ASKING[way](sum(results[at].sum() for at in used), results[1])

    # Nothing is missing if the logits get no gradient.
    if way != "a gradient" or codegen == "inductor":
        assert_close(gradient(compiled, 1, 2), gradient(model, 1, 2))
    with pytest.raises(RuntimeError, match=f"{way}.* would get only a part"):
        gradient(compiled, 0, 1)


def test_a_hook_outlives_its_tensor_and_the_last_result_may_be_watched():
    compiled = ragged_compile.compile(Classifier())
    logits = compiled(example())[0]
    logits.retain_grad()
    logits.sum().backward()
    assert logits.grad.eq(1).all()
    logits, hidden, column = compiled(example())
    hidden.register_hook(print)
    del hidden, column
    with pytest.raises(RuntimeError, match="a hook"):
        logits.sum().backward()
