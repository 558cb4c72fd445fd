"""A hook that is added after the first call runs, and one that is removed does not."""

import pytest
import torch
from forcing import runner_forced
from torch import nn
from torch.nn.modules import module as every_module
from torch.testing import assert_close

import ragged_compile
from ragged_compile import cache

HOOKS = {
    "forward": lambda inner: inner.register_forward_hook(lambda _, x, y: y * 2),
    "pre": lambda inner: inner.register_forward_pre_hook(lambda _, x: x[0] + 1),
    "keywords": lambda inner: inner.register_forward_hook(lambda _, x, k, y: -y, with_kwargs=True),
    "global": lambda inner: every_module.register_module_forward_hook(
        lambda module, x, y: y * 2 if type(module) is nn.GELU else None
    ),
    "backward": lambda inner: inner.register_full_backward_hook(lambda _, x, y: (x[0] * 2,)),
}
COMPILERS = {"ours": ragged_compile.compile, "plain": lambda f: torch.compile(f, backend="ragged")}


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("kind", HOOKS)
def test_a_late_hook_on_an_inner_module(kind, compiler):
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.GELU(), nn.Linear(8, 8)))
    x = torch.randn(3, 8, requires_grad=True)

    def observe(function):
        with torch.set_grad_enabled(kind == "backward"):
            y = function(x)
            return torch.autograd.grad(y.sum(), x) if y.requires_grad else y

    with runner_forced():
        compiled = COMPILERS[compiler](lambda x: model(x))
        before = observe(compiled)
        with HOOKS[kind](model[1][0]):
            assert_close(observe(compiled), observe(model))
        assert_close(observe(compiled), before)


@torch.no_grad()
def test_a_stored_graph_notices_a_late_hook():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()), torch.randn(3, 8)
    with runner_forced(), cache.outcomes() as outcomes:
        for _ in range(2):
            torch.compiler.reset()
            (compiled := ragged_compile.compile(model))(x)
        assert [outcome.what for outcome in outcomes] == ["stored", "loaded"]
        HOOKS["forward"](model[1])
        assert_close(compiled(x), model(x))
