"""Each of these is a promise: add to them, and never take away."""

import dataclasses
import inspect
import subprocess
import sys

import pytest

import ragged_compile
from ragged_compile.options import Options

NAMES = {
    "": """CategoricalTensor PagedCache StringTensor VarLenTensor compile explain hf matprod
        multi_dot refresh testing""",
    "hf": "accelerate report restore status warm_up",
    "testing": """Compilation GraphLog assert_matches_eager assert_max_graphs read_lines
        record_graphs""",
}


@pytest.mark.parametrize("name", NAMES)
def test_public_names(name):
    module = getattr(ragged_compile, name) if name else ragged_compile
    assert sorted(module.__all__) == NAMES[name].split()
    assert all(getattr(module, public) for public in module.__all__)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("compile", "(model=None, *, fullgraph=False, dynamic=True, **options)"),
        ("explain", "(model, /, *inputs, fullgraph=False, dynamic=False, **keywords)"),
        ("refresh", "(model=None)"),
    ],
)
def test_signatures(name, expected):
    parameters = inspect.signature(getattr(ragged_compile, name)).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    assert str(inspect.Signature(bare)) == expected


def test_options_and_their_defaults():
    assert dataclasses.asdict(Options()) == {
        "padding": "exact",
        "freeze": False,
        "codegen": "auto",
        "skip_passes": (),
        "inductor": {},
        "mode": None,
        "precision": "full",
        "merge": True,
    }


def test_the_import_alone_lets_the_trainer_take_the_backends_name():
    program = "import ragged_compile, accelerate; print(accelerate.utils.DynamoBackend('RAGGED'))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "RAGGED\n"
