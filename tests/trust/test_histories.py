"""What happens between calls never makes an accelerated model differ from a stock one."""

import contextlib
import functools

import pytest
import sampling
from histories import WEIGHTS, History

from ragged_compile._torch import frames
from ragged_compile.cache import bound
from ragged_compile.cache.snapshot import Snapshot
from ragged_compile.hf import overrides
from ragged_compile.hf.generation import attempt, prefix_cache, shown
from ragged_compile.hf.independence import Obstacles
from ragged_compile.ops.page_pool import PagePool


def test_a_short_history():
    History(int(sampling.TURN) % 1000, dict.fromkeys(WEIGHTS, 1)).run(10)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_long_history(seed):
    (history := History(seed)).run(2000)
    assert sum(history.fallbacks) < 0.02 * len(history.fallbacks)


_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 12}
_LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
# Each with a history that can draw it, and what takes its fix out.
FAULTS = {
    "a changed attribute is ignored": (
        lambda: History(1, {"call": 2, "edit": 1}, ["attribute", "config", "global number"]),
        (Snapshot, "holds", lambda _: True),
    ),
    "a hook is ignored": (
        lambda: History(1, {"call": 2, "edit": 1}, ["forward hook", "pre-hook"]),
        (frames, "_guard_settings", contextlib.nullcontext),
    ),
    "a patched class is ignored": (
        lambda: History(1, {"call": 2, "edit": 1}, ["class's forward", "class's method"]),
        (bound._Methods, "_members", lambda _: ()),
    ),
    "a shallow copy runs the original": (
        lambda: History(1, {"call": 2, "shallow": 1}),
        (overrides, "_follow_copies", lambda _: None),
    ),
    "an edit from a callback is ignored": (
        lambda: History(0, {"callback": 1}),
        (attempt.Attempt, "follow_changes", lambda _: False),
    ),
    "an ended row changes the rotary embedding": (
        lambda: History(0, {"call": 1}, rope_parameters=_LONG_ROPE),
        (attempt.Attempt, "obstacles", lambda *_: Obstacles()),
    ),
    "a passed cache is stale": (
        lambda: History(0, {"call": 1}),
        (shown.LazyLayer, "get_seq_length", lambda _: 0),
    ),
    "a returned cache is not ordinary": (
        lambda: History(0, {"call": 1}),
        (shown.LazyLayer, "__reduce_ex__", lambda layer, _: (type(layer), ())),
    ),
    "generate fails after an interrupt": (
        lambda: History(2, {"call": 1, "interrupt": 3}),
        (prefix_cache, "PagePool", functools.partial(PagePool, max_pages=64)),
    ),
}
# Any other fault shows as a result that differs.
SYMPTOMS = {
    "a returned cache is not ordinary": (AssertionError, "a saved cache"),
    "generate fails after an interrupt": (RuntimeError, "is full"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_history_finds_a_fault_whose_fix_is_taken_out(fault, monkeypatch):
    history, broken = FAULTS[fault]
    monkeypatch.setattr(*broken)
    error, words = SYMPTOMS.get(fault, (AssertionError, "At step"))
    with pytest.raises(error, match=words):
        history().run(1500)
