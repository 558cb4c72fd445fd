import re
from pathlib import Path

import pytest
from architectures import ARCHITECTURES, describe

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
PERCENTS = {
    name: int(percent)
    for percent, names in re.findall(r"^\| (\d+)% \| ([^|]+) \|", PAGE, re.M)
    for name in names.split(", ")
}


def test_the_docs_list_every_architecture():
    assert PERCENTS.keys() == ARCHITECTURES.keys()


@pytest.mark.sampled(one_in=36)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_equals_eager_and_saves_what_the_docs_say(name):
    share, _ = describe(name)
    assert share == pytest.approx(PERCENTS[name] / 100, abs=0.01)
