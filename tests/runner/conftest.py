import copy

import pytest
import torch
from forcing import runner_forced

import ragged_compile
from ragged_compile import codegen
from ragged_compile.runner import Runner
from ragged_compile.testing import assert_matches_eager


@pytest.fixture
def programs(monkeypatch):
    """Each program that the test compiles, with the runner forced and gradients off."""
    found = []

    def record(program):
        found.append(program)
        return Runner(program)

    monkeypatch.setattr(codegen, "Runner", record)
    with runner_forced(), torch.no_grad():
        yield found


@pytest.fixture
def ops_run(programs):
    """Compare with eager, strides included, and give the names of the ops in the program."""

    def check(function, *calls, tolerance=None, **options):
        compiler = ragged_compile.compile(fullgraph=True, **options)
        assert_matches_eager(function, calls, compiler=compiler, rtol=tolerance, atol=tolerance)
        ours, theirs = (run(*copy.deepcopy(calls[0])) for run in (compiler(function), function))
        if isinstance(theirs, torch.Tensor):
            assert ours.stride() == theirs.stride()
        names = (instruction.op for instruction in programs[0].instructions)
        return [name.rpartition("::")[2].partition(".")[0] for name in names]

    return check
