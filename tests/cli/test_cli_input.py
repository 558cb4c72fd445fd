import subprocess
import sys

import pytest

from ragged_compile._text import read_lines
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
        "--padding ignore --freeze --codegen aten --skip-passes heads,beams --skip-passes chains "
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


def test_a_missing_extra_is_named(error_of, write_model, monkeypatch):
    write_model(MODEL)
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "ragged-compile[html]" in error_of("dump model.py:fine --format html")
    assert "ragged-compile[hf]" in error_of("dump --hf some/name")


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_is_read_as_people_save_it(tmp_path, encoding, end):
    path = tmp_path / "lines.txt"
    path.write_bytes(end.join(["café ", "", " \t", "one\u2028text", "東京"]).encode(encoding))
    assert read_lines(path) == ["café", "one\u2028text", "東京"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("one\ncafé\n".encode("cp1252"), "line 2: byte 0xe9 is not valid UTF-8"),
        (b"PK\x03\x04\x14\x00\x00", "not plain text"),
        (b"\xef\xbb\xbf\r\n\r\n", "holds no text"),
        (b"", "holds no text"),
    ],
)
def test_unreadable_text_says_what_is_wrong(error_of, tmp_path, data, message):
    (tmp_path / "lines.txt").write_bytes(data)
    assert message in error_of("dump --hf name --text lines.txt")
