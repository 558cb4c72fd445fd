"""The native check that objects are as they were, and the guards that it stands in for."""

import collections
import gc
import random
import weakref

import pytest
import torch
from forcing import runner_forced
from torch import nn

import ragged_compile
from ragged_compile._torch.recompiles import graphs_compiled
from ragged_compile.cache import bound
from ragged_compile.cache.snapshot import Snapshot
from ragged_compile.ops import kernels_available
from ragged_compile.testing import assert_max_graphs, record_graphs

pytestmark = pytest.mark.skipif(not kernels_available(), reason="the check is native code")


def test_it_holds_exactly_while_the_contents_are_the_same():
    chance, values = random.Random(0), [object(), object(), None, 1.5, "a"]
    held = [{}, [], collections.OrderedDict(), set(), collections.deque()]

    def described():
        return [list(x.items()) if isinstance(x, dict) else list(x) for x in held]

    def edit(x):
        key, value = chance.choice("ab"), chance.choice(values)
        if chance.random() < 0.4 and x:
            return x.popitem() if isinstance(x, dict) else x.pop()
        if isinstance(x, collections.OrderedDict) and key in x:
            return x.move_to_end(key)
        return x.update({key: value}) if isinstance(x, dict | set) else x.append(value)

    verdicts = collections.Counter()
    for _ in range(2000):
        snapshot, before = Snapshot(), described()
        for x in held:
            snapshot.watch(x)
        snapshot.finish()
        x = chance.choice(held)
        for _ in range(chance.randint(1, 2)):
            edit(x)
        verdicts[snapshot.holds()] += 1
        assert snapshot.holds() == (described() == before)
    assert min(verdicts[True], verdicts[False]) > 100


def test_a_weight_that_changes_its_type_or_dies_is_noticed():
    layer, snapshot = nn.Linear(2, 2), Snapshot()
    snapshot.watch(layer)
    snapshot.hold(layer.weight)
    assert snapshot.finish().holds()
    assert layer.half() and not snapshot.holds()
    assert layer.float() and snapshot.holds()
    weight = weakref.ref(layer.weight)
    layer.weight = None
    assert weight() is None and not snapshot.holds()


@pytest.fixture
def slow_checks(monkeypatch):
    """An entry for each time that all of a graph's guards run."""
    nested, calls = bound.entries.nested_check, []

    def counted(guards):
        check = nested(guards)
        return lambda given: calls.append(None) or check(given)

    monkeypatch.setattr(bound.entries, "nested_check", counted)
    return calls


def small():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU())


@torch.no_grad()
def test_an_unchanged_model_runs_none_of_its_guards(slow_checks):
    model, x = small(), torch.randn(3, 4)
    with runner_forced(), assert_max_graphs(1):
        compiled = ragged_compile.compile(model)
        for _ in range(5):
            compiled(x)
        assert not slow_checks
        model.note = "harmless"
        for _ in range(20):
            compiled(x)
    assert len(slow_checks) == 2


@torch.no_grad()
def test_a_model_that_changes_harmlessly_in_each_call_is_seldom_recorded(monkeypatch):
    model, x, taken, take = small(), torch.randn(3, 4), [], bound._ModelCheck._take
    monkeypatch.setattr(bound._ModelCheck, "_take", lambda *a: taken.append(None) or take(*a))
    with runner_forced(), assert_max_graphs(1):
        compiled = ragged_compile.compile(model)
        for count in range(100):
            model.calls = 1000 + count
            torch.testing.assert_close(compiled(x), model(x))
    assert len(taken) <= 8


@torch.no_grad()
def test_a_graph_keeps_no_model_alive_and_serves_the_next():
    compiled, x = ragged_compile.compile(lambda model, x: model(x)), torch.randn(3, 4)
    before = graphs_compiled()
    with runner_forced():
        for _ in range(5):
            model = small()
            torch.testing.assert_close([compiled(model, x), compiled(model, x)], [model(x)] * 2)
            gone = weakref.ref(model[0].weight)
            del model
            gc.collect()
            assert gone() is None
    assert graphs_compiled() == before + 1


def test_a_recompile_for_a_patched_class_says_so(monkeypatch):
    class Block(nn.Module):
        def forward(self, x):
            return x + 1

    compiled = ragged_compile.compile(nn.Sequential(Block()), codegen="aten")
    with record_graphs() as log:
        assert compiled(torch.ones(2))[0] == 2
        monkeypatch.setattr(Block, "forward", lambda self, x: x + 2)
        assert compiled(torch.ones(2))[0] == 3
    # From torch 2.15, Dynamo has a guard of its own on a forward.
    assert bound.CODE_CHANGED in str(log) or "__code__: is another object" in str(log)
