"""The ops that are taken to round alike in any batch do so, with one thread or several."""

import pytest
import torch

from ragged_compile import ops
from ragged_compile.ops.fused import POOLED_SUM
from ragged_compile.runner import invariance

pytestmark = pytest.mark.parametrize("threads", [1, 3], indirect=True)

_BINARY = [torch.maximum, torch.minimum, torch.mul, torch.div, torch.add, torch.sub]
_UNARY = "neg abs sqrt rsqrt reciprocal relu cos sin tanh exp log square".split()
FUNCTIONS = {f: lambda x, f=f: f(x, x.flip(-1)) for f in _BINARY}
FUNCTIONS |= {name: getattr(torch, name) for name in _UNARY}
FUNCTIONS |= {f: lambda x, f=f: f(x, -1) for f in (torch.sum, torch.mean, torch.softmax)}
FUNCTIONS |= {"outer product": lambda x: x[:, :5, None] @ x[:, None, :]}
FUNCTIONS |= {"norm": lambda x: x.norm(dim=-1), "by a number": lambda x: x / 3 * 0.7 + 0.1}


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_torchs_ops(threads):
    assert torch.ops.aten.sigmoid.default not in invariance._ALWAYS
    for width in (7, 50, 1501):
        x = torch.randn(29, width) * 3
        for function in FUNCTIONS.values():
            assert_same_bits(torch.cat([function(row.clone()) for row in x.split(1)]), function(x))


@pytest.mark.parametrize("width", [1, 20, 300])
def test_a_pooled_sum_ignores_padding(width, threads):
    x = torch.randn(5, 700, width)
    x[1, 37:] = 0
    assert_same_bits(POOLED_SUM(x)[1], POOLED_SUM(x[1:2, :37])[0])
    for given in (x, x[..., ::2], x[..., :1].expand_as(x), x[:, :0]):
        torch.testing.assert_close(POOLED_SUM(given), given.double().sum(1).float())


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_linear_layer(is_frozen, threads):
    x, weight = torch.randn(200 if is_frozen else 30, 128), torch.randn(144, 128)
    whole = ops.linear(x, [weight], [None], frozen=is_frozen)
    for rows in (1, 2, 7, 30):
        assert_same_bits(ops.linear(x[:rows], [weight], [None], frozen=is_frozen), whole[:rows])


@pytest.mark.parametrize(("heads", "groups"), [(9, 3), (4, 4), (32, 1)])
def test_a_step_of_attention_ignores_left_padding_and_the_batch(heads, groups, threads):
    lengths, width = torch.tensor([1, 3, 64, 65, 300, 1100]), 1100
    query, (keys, values) = torch.randn(6, heads, 32), torch.randn(2, 6, width, groups, 32)
    mask = torch.arange(width).flip(0) < lengths[:, None]

    def attend(rows, count):
        sequences = torch.arange(len(query[rows]) + 1)
        given = (x[rows, -count:].flatten(0, 1) for x in (keys, values))
        visible = mask[rows, None, None, -count:]
        return ops.attention(query[rows], *given, sequences, sequences * count, mask=visible)

    alone = [attend(slice(at, at + 1), count) for at, count in enumerate(lengths.tolist())]
    assert_same_bits(torch.cat(alone), attend(slice(None), width))


def test_packed_attention_ignores_how_many_queries_a_sequence_has(threads):
    query, keys, values = torch.randn(3, 150, 2, 32)
    places = torch.arange(150)

    def attend(count):
        offsets = torch.tensor([0, count]), torch.tensor([0, 150])
        positions = {"query_positions": places[-count:], "key_positions": places}
        return ops.attention(query[-count:], keys, values, *offsets, **positions, causal=True)

    for count in (1, 5, 40):
        assert_same_bits(attend(count), attend(150)[-count:])
