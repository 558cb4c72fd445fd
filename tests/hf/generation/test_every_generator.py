import every_generator
import pytest


@pytest.mark.sampled(one_in=150)
@pytest.mark.parametrize("kind", every_generator.CLASSES)
def test_what_works_in_stock_gives_the_same_when_accelerated(kind, monkeypatch):
    # A layer that torch cannot trace falls back, as it does for users.
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    try:
        every_generator.check(kind)
    except every_generator.CannotRun as reason:
        pytest.skip(f"no small model of this type runs in stock: {reason}")
