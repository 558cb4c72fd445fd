"""Plain torch.compile traces in each process, and then loads its program."""

import pytest
import torch
from forcing import runner_forced
from torch import nn

from ragged_compile import cache, codegen


@torch.compiler.allow_in_graph
def opaque(x):
    return x * SCALE


SCALE = 2


def start(function, *calls, **settings):
    torch.compiler.reset()
    with cache.outcomes() as found, runner_forced(), torch.no_grad():
        compiled = torch.compile(function, backend="ragged", **settings)
        for call in calls:
            torch.testing.assert_close(compiled(*call), function(*call))
    return [outcome.what for outcome in found]


def block(activation=nn.GELU):
    return nn.Sequential(nn.Linear(8, 8), activation(), nn.LayerNorm(8))


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_restart_runs_no_pass(dynamic, monkeypatch):
    calls = [(torch.randn(rows, 8),) for rows in (3, 5, 7)]
    assert set(start(block(), *calls, dynamic=dynamic)) == {"stored"}
    monkeypatch.setattr(codegen, "rewrite_graph", None)
    assert set(start(block(), *calls, dynamic=dynamic)) == {"loaded"}


def test_any_other_graph_size_or_option_is_compiled():
    x = (torch.randn(3, 8),)
    assert start(block(), x) == ["stored"]
    assert start(block(nn.ReLU), x) == ["stored"]
    assert start(block(), (torch.randn(4, 8),)) == ["stored"]
    assert start(block(), (torch.randn(8, 3).t(),)) == ["stored"]
    assert start(block().double(), (x[0].double(),)) == ["stored"]
    assert start(block(), x, options={"freeze": True}) == ["stored"]
    assert start(block(), x) == ["loaded"]


def test_a_function_that_dynamo_does_not_enter_is_not_stored():
    assert start(lambda x: opaque(x) + 1, (torch.ones(3),)) == ["not stored"]
