"""The pytest plugin, for ``-p ragged_compile.testing.plugin`` where autoloading is turned off."""

from pytest_ragged_compile import *  # noqa: F403
