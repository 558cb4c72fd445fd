"""Grouped-query attention that repeats its keys and values, compiled so that it copies neither."""

import torch
import torch.nn.functional as F

import ragged_compile


def repeat_heads(x, times):
    batch, heads, length, width = x.shape
    wide = x[:, :, None].expand(batch, heads, times, length, width)
    return wide.reshape(batch, heads * times, length, width)


def decode(q, k, v, mask):
    return F.scaled_dot_product_attention(q, repeat_heads(k, 4), repeat_heads(v, 4), mask)


def inputs(length):
    k, v = (torch.randn(3, 2, length, 32) for _ in range(2))
    return torch.randn(3, 8, 1, 32), k, v, torch.rand(3, 1, 1, length) < 0.9


print(ragged_compile.explain(decode, *inputs(100)))

compiled = ragged_compile.compile(decode, codegen="aten")  # starts sooner than Inductor
with ragged_compile.testing.assert_max_graphs(1):
    for length in (100, 17, 500):
        given = inputs(length)
        torch.testing.assert_close(compiled(*given), decode(*given))
print("One graph gave eager's results at three lengths.")
