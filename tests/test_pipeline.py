"""The pipeline is a function of an ATen graph, and needs neither Dynamo nor Inductor."""

import torch
import torch.nn.functional as F
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from ragged_compile.frontend.normalize import normalize
from ragged_compile.options import Options
from ragged_compile.pipeline import rewrite_graph


def pooled(x, weight, mask):
    return (F.linear(x, weight) * mask[..., None]).sum(1)


def test_a_graph_from_make_fx():
    def call(batch, length):
        return torch.randn(batch, length, 4), torch.randn(5, 4), torch.rand(batch, length) < 0.5

    traced = make_fx(pooled, tracing_mode="symbolic", pre_dispatch=True)(*call(3, 7))
    normalize(traced, Options())
    before = str(traced.graph)
    result = rewrite_graph(traced.graph, Options())
    assert list(result.steps) == ["padding", "linear"] and str(traced.graph) == before
    other = call(2, 9)
    torch.testing.assert_close(GraphModule(traced, result.graph)(*other), pooled(*other))
