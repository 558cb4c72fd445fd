import field_models
import pytest

BY_DEFAULT = ("InterestInTheCandidate", "EquivariantSet", "ProteinLanguage")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in BY_DEFAULT else pytest.mark.slow)
        for name in field_models.MODELS
    ],
)
def test_equals_eager_and_reports_what_it_saves(name):
    found = field_models.check(name)
    assert not found.difference
    if found.graphs == 1:
        assert found.reported == pytest.approx(found.measured, abs=0.02)
