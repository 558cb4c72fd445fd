"""In a fresh process, since a package that another test has imported hides the fault."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import contextlib, io, json, sys
hidden, *lines = sys.argv[1:]
sys.modules.update(dict.fromkeys(hidden.split()))
from ragged_compile.cli import main

outcomes = []
for line in lines:
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        outcomes.append((main(line.split()), stderr.getvalue()))
print(json.dumps(outcomes))
"""
MODEL = """
def plain():
    import torch
    return lambda a, b, c: a @ b @ c, [(torch.ones(9, 2), torch.ones(2, 9), torch.ones(9, 3))]
def arrow():
    from ragged_compile import StringTensor
    StringTensor.from_list(["a"]).to_arrow()
def numeric():
    import numpy.linalg
"""
COMMANDS = ("dump", "recompiles", "bench")


@pytest.fixture
def without(tmp_path):
    """Run each line in one process that cannot import the hidden packages."""
    (tmp_path / "model.py").write_text(MODEL)

    def run(hidden, *lines):
        command = [sys.executable, "-c", PROGRAM, hidden, *lines]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


def assert_names(extra, outcome):
    status, stderr = outcome
    assert status == 2 and len(stderr.splitlines()) == 1, stderr
    assert stderr.endswith(f"pip install 'ragged-compile[{extra}]'\n")


def test_with_no_extra_each_command_names_the_one_that_it_needs(without):
    needs = {f"{command} --hf some/name": "hf" for command in COMMANDS}
    needs["dump model.py:plain -o page.html"] = "html"
    needs["dump model.py:numeric"] = "arrow"
    after_torch = {f"{command} model.py:arrow": "arrow" for command in COMMANDS}
    lines = [*needs, "dump model.py:plain", *after_torch]
    outcomes = dict(zip(lines, without("transformers pygraphviz pyarrow numpy", *lines)))
    assert outcomes["dump model.py:plain"][0] == 0
    for line, extra in (needs | after_torch).items():
        assert_names(extra, outcomes[line])


def test_an_extra_that_lacks_a_package_of_its_own_is_named(without):
    (outcome,) = without("huggingface_hub", "dump --hf some/name")
    assert_names("hf", outcome)
