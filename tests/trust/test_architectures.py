from pathlib import Path

import pytest
from architectures import ARCHITECTURES, table_row

TABLE = (Path(__file__).parents[2] / "docs" / "models.md").read_text().splitlines()
QUICK = ("albert", "bloom", "vit")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in ARCHITECTURES],
)
def test_equals_eager_and_is_packed_as_the_docs_say(name):
    assert table_row(name) in TABLE
