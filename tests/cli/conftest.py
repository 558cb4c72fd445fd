import sys
import textwrap
from typing import NamedTuple

import pytest
import torch

from ragged_compile.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        torch.compiler.reset()
        capsys.readouterr()
        return Outcome(main(line.split()), *capsys.readouterr())

    return run


@pytest.fixture
def error_of(cli):
    """The one line with which the command must stop."""

    def run(line):
        status, out, err = cli(line)
        (error,) = (line for line in err.splitlines() if not line.endswith(" ..."))
        assert (status, out) == (2, "") and error.startswith("ragged-compile: error: ")
        return error

    return run


@pytest.fixture
def write_model(tmp_path):
    def write(source):
        (tmp_path / "model.py").write_text("import torch\n" + textwrap.dedent(source))

    return write
