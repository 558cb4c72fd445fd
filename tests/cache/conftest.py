import pytest
from forcing import runner_forced


@pytest.fixture(autouse=True)
def on_the_runner():
    """Only its graphs are stored, and these tests are not about when it is chosen."""
    with runner_forced():
        yield
