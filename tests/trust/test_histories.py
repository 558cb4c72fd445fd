"""What happens between calls never makes an accelerated model differ from a stock one."""

import pytest
import sampling
from histories import WEIGHTS, History

from ragged_compile.cache.snapshot import Snapshot
from ragged_compile.hf import overrides


def test_a_short_history():
    History(int(sampling.TURN) % 1000, dict.fromkeys(WEIGHTS, 1)).run(10)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_long_history(seed):
    History(seed).run(2000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "step", "owner", "name", "broken"),
    [
        (1, "edit", Snapshot, "holds", lambda _: True),
        (0, "edit", Snapshot, "holds", lambda _: True),
        (0, "callback", Snapshot, "holds", lambda _: True),
        (1, "shallow", overrides, "_follow_copies", lambda _: None),
    ],
)
def test_a_history_notices_a_missing_check(seed, step, owner, name, broken, monkeypatch):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match="At step"):
        History(seed, {"call": 2, step: 1}).run(100)
