"""Packed heads under Inductor."""

import pytest
import torch
from torch._inductor import ir
from torch._inductor.exc import InductorError

from ragged_compile._torch.patches import install
from ragged_compile._torch.patches.lowering import safe_lowering

X = torch.randn(5, 4, 2)


def one_head(x, mask):
    values = x[mask][None, :, :1].transpose(1, 2) * 2
    return torch.ops.ragged._bmm(values.transpose(1, 2)[0], values.transpose(1, 2)[0].mT)


def folded_heads(x, mask):
    heads = x[mask].transpose(0, 1).contiguous()
    return heads.reshape(2, 2 * heads.shape[1], 2).sin()


def check(function):
    options = {"fx_graph_cache": False, **safe_lowering({})}
    compiled = torch.compile(function, fullgraph=True, options=options)
    for mask in torch.arange(5) < torch.tensor([[3], [1], [0]]):
        torch.testing.assert_close(compiled(X, mask), function(X, mask))


@pytest.mark.parametrize("function", [one_head, folded_heads])
def test_it_compiles_with_the_patch(function):
    install("Inductor")
    check(function)


@pytest.mark.slow
@pytest.mark.parametrize("function", [one_head, folded_heads])
def test_inductor_needs_the_patch(function, monkeypatch):
    install("Inductor")
    for owner, name in ((ir.FlexibleLayout, "same_ordered"), (ir.View, "dynamic_reshape_indexer")):
        monkeypatch.setattr(owner, name, staticmethod(getattr(owner, name).__wrapped__))
    with pytest.raises(InductorError):
        check(function)
