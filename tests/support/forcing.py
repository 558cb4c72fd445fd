"""Tiny graphs are mostly pointwise, so the default would send them to Inductor."""

from contextlib import contextmanager
from unittest import mock

from ragged_compile import codegen
from ragged_compile._torch import compiler

AUTOMATIC = codegen.CODEGENS["auto"]


def _as_if_no_compiler(*arguments):
    with (
        mock.patch.object(compiler, "has_cpp_compiler", lambda: False),
        mock.patch.object(codegen, "_warn_of_no_compiler", lambda: None),
    ):
        return AUTOMATIC(*arguments)


@contextmanager
def runner_forced():
    """Meanwhile the default is the runner wherever it can run, and op by op elsewhere."""
    with mock.patch.dict(codegen.CODEGENS, auto=_as_if_no_compiler):
        yield
