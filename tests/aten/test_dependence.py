"""The marks against the truth: a change to one input element may change only what has its mark."""

import random

import pytest
import torch
import torch.nn.functional as F

from ragged_compile.aten.dependence import Dependence, Unproven

SHAPE = (2, 3, 4)
WEIGHT = torch.linspace(-1, 1, 16).view(4, 4)
BITS = (2 ** torch.arange(24, dtype=torch.int32)).view(SHAPE)


def through_a_view(x):
    y = x.clone()
    y[:, 0].mul_(y[:, 2])
    return y


def through_a_buffer(x):
    return x * torch.zeros(4).copy_(x[0, 0]).double().float()


# Those in the first table keep the two sequences apart.
APART = {
    "pointwise": lambda x: x.tanh() * x.flip(-1),
    "linear": lambda x: F.linear(x, WEIGHT, WEIGHT[0]),
    "norm": lambda x: F.layer_norm(x, (4,)),
    "by row": lambda x: (x / x.abs().amax(-1, keepdim=True) * 9).round(),
    "running sum": lambda x: x.cumsum(1),
    "moves": lambda x: torch.cat([F.pad(x[:, :1], (1, -1)), x[:, 1:].roll(1, 2)], 1),
    "copying reshape": lambda x: x.mT.reshape(SHAPE),
    "attention": lambda x: (x @ x.mT).softmax(-1) @ x,
    "fused": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)[:, 0],
    "lookup": lambda x: WEIGHT[x.argmax(-1)] + F.embedding(x.argmin(-1), WEIGHT),
    "gather": lambda x: x.gather(2, x.argsort(2)),
    "scatter": lambda x: x.scatter(2, x.topk(2).indices, 0.5),
    "view": through_a_view,
}
MIXING = {
    "by tensor": lambda x: x / x.abs().max(),
    "batch mean": lambda x: x - x.mean(0),
    "reinterpreted": lambda x: x.reshape(3, 2, 4).transpose(0, 1),
    "reversed": lambda x: x[torch.tensor([1, 0])],
    "picked": lambda x: x[x[:, 0, 0].argsort()],
    "product": lambda x: (x.flatten(0, 1) @ x.flatten(0, 1).T)[:, :4].reshape(SHAPE),
    "unknown op": lambda x: F.batch_norm(x, None, None, training=True),
    "buffer": through_a_buffer,
}


def marks_of(function, x):
    dependence = Dependence()
    given = dependence.mark(x.clone(), BITS)
    with dependence.following():
        result = function(given)
    return dependence.marks(result)


@pytest.mark.parametrize("name", [*APART, *MIXING])
def test_sequences_are_found_apart_only_where_they_are(name):
    marks = marks_of((APART | MIXING)[name], torch.randn(SHAPE))
    is_mixed = (marks[0] >= 2**12).any() or (marks[1] % 2**12).any()
    assert is_mixed == (name in MIXING)


def test_no_element_changes_without_its_mark():
    for seed in range(150):
        steps = random.Random(seed).choices(list((APART | MIXING).items()), k=3)

        def program(x, steps=steps):
            return steps[2][1](steps[1][1](steps[0][1](x)))

        marks = marks_of(program, torch.randn(SHAPE))
        x = torch.randn(SHAPE)  # other data than the marks were found on
        for bit in BITS.flatten()[seed % 4 :: 4]:
            has_changed = ~program(x + 5 * (bit == BITS)).isclose(program(x), equal_nan=True)
            assert not (has_changed & (marks & bit == 0)).any(), (seed, dict(steps).keys())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.tolist()[0][0][0],
        lambda x: x[x > 0],
        lambda x: F.dropout(x),
        lambda x: x.view(torch.int16) + 1,
    ],
)
def test_what_cannot_be_followed_is_refused(function):
    with pytest.raises(Unproven):
        marks_of(function, torch.randn(SHAPE))
