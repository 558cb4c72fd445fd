import subprocess
import sys

import pytest

from ragged_compile.cli.arguments import parse
from ragged_compile.options import OPTION_NAMES, Options

MODEL = """
def fine(): return torch.sin, [(torch.ones(2),)]
def nothing(): pass
def three(): return torch.sin, [], []
def swapped(): return [(torch.ones(2),)], torch.sin
def bare(): return torch.sin, torch.ones(2)
def flat(): return torch.sin, [torch.ones(2)]
def empty(): return torch.sin, []
def needy(size): pass
number = 3
layer = torch.nn.ReLU()
"""


@pytest.mark.parametrize(
    "line", ["--help", "--version", "dump --help", "dump missing.py:f", "bench --hf x --text none"]
)
def test_help_and_early_errors_import_no_torch(line, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "ragged_compile", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "ragged_compile.cli" in imported and "torch" not in imported
    assert done.returncode == (0 if line.endswith(("help", "version")) else 2)


def test_every_option_of_the_backend_is_a_flag():
    flags = (
        "--padding ignore --freeze --precision int8 --codegen aten --no-merge "
        "--skip-passes heads,beams --skip-passes chains "
        "--mode lite --inductor a.b=2 --inductor c=True --inductor d=text"
    )
    options = parse(["bench", "m:f", *flags.split()]).options
    assert options.skip_passes == ("heads", "beams", "chains")
    assert options.inductor == {"a.b": 2, "c": True, "d": "text"}
    assert all(getattr(options, name) != getattr(Options(), name) for name in OPTION_NAMES)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: command"),
        ("dump", "give one of"),
        ("dump model.py:fine --hf name", "give one of"),
        ("dump model.py", "expected file.py:function"),
        ("dump absent.py:fine", "there is no file absent.py"),
        ("dump absent.inner:fine", "there is no module absent.inner"),
        ("dump model.py:typo", "no function typo; it has bare, empty, fine"),
        ("dump model.py:number", "is of type int"),
        ("dump model.py:layer", "is a model"),
        ("dump model.py:needy", "must take no arguments"),
        ("dump model.py:nothing", "it returned NoneType"),
        ("dump model.py:three", "it returned 3 values"),
        ("dump model.py:swapped", "the model is list"),
        ("dump model.py:bare", "the examples are Tensor"),
        ("bench model.py:flat", "example 1 is Tensor, not a tuple"),
        ("recompiles model.py:empty", "the list is empty"),
        ("dump model.py:fine --example 2", "the last example is 1"),
        ("dump model.py:fine --text lines.txt", "--text goes with --hf"),
        ("dump model.py:fine --encoding cp1252", "--encoding goes with --text"),
        ("dump --hf name --text model.py --encoding typo", "but got 'typo'"),
        ("bench --hf name --text model.py --encoding hex", "takes a text encoding"),
        ("recompiles --hf name --text absent.txt", "cannot read absent.txt: No such file"),
        ("dump model.py:fine --skip-passes typo", "'padding'"),
        ("dump model.py:fine --padding typo", "exact"),
        ("dump model.py:fine --inductor typo=1", "typo"),
        ("dump model.py:fine --inductor typo", "NAME=VALUE"),
        ("dump model.py:fine --after --format json", "--after goes with text"),
        ("dump model.py:fine -o absent/out.txt", "there is no folder absent"),
        ("dump model.py:fine --folder model.py", "cannot write into model.py"),
        ("dump absent.json", "cannot read absent.json: No such file"),
        ("bench model.py:fine --rounds 0", "whole number from 1"),
        ("bench model.py:fine --tolerance nan", "--tolerance must be 0 or more"),
    ],
)
def test_bad_input_gets_one_line(error_of, write_model, line, message):
    write_model(MODEL)
    assert message in error_of(line)


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import absent_dependency", ModuleNotFoundError),
        ("def build(): open('absent')", FileNotFoundError),
        ("def build(): return lambda x: x @ x, [(torch.ones(2, 3),)]", RuntimeError),
    ],
)
def test_the_users_own_exception_keeps_its_traceback(cli, write_model, source, error):
    write_model(source)
    with pytest.raises(error) as raised:
        cli("dump model.py:build")
    assert raised.type is error and raised.value.__context__ is None
    assert raised.traceback[-1].path.name == "model.py"


@pytest.mark.parametrize("command", ["dump", "recompiles", "bench"])
def test_every_command_takes_an_encoding(command, tmp_path):
    path = tmp_path / "lines.txt"
    path.write_bytes("café".encode("cp1252"))
    flags = ["--hf", "name", "--text", str(path), "--encoding", "cp1252"]
    assert parse([command, *flags]).lines == ["café"]
