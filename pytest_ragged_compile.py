"""A pytest plugin: the ``max_graphs`` marker and the ``assert_max_graphs`` fixture.

Pytest loads it in every run in this environment. So it lies outside the package, and imports
neither that nor torch until a test asks for the marker or the fixture.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any

import pytest


def _forget_graphs() -> None:
    import torch

    torch.compiler.reset()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "max_graphs(n): fail unless the test compiles between 1 and n graphs"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    # Before the fixtures, which may warm a model up on purpose.
    if item.get_closest_marker("max_graphs") is not None:
        _forget_graphs()
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    marker = item.get_closest_marker("max_graphs")
    if marker is None:
        return (yield)
    from ragged_compile import testing

    with testing.assert_max_graphs(*marker.args, **marker.kwargs):
        return (yield)


@pytest.fixture
def assert_max_graphs() -> Callable[..., Any]:
    """``ragged_compile.testing.assert_max_graphs``, with earlier tests' graphs forgotten."""
    from ragged_compile import testing

    _forget_graphs()
    return testing.assert_max_graphs
