"""The benchmarks are too slow to run here, so this checks that they still fit the package."""

import ast
import inspect
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The chart needs a package that the tests do not install.
BENCHMARKS = sorted(path for path in ROOT.glob("benchmarks/*.py") if path.stem != "chart")
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
OURS = {"ragged_compile", *(path.stem for path in BENCHMARKS)}


@pytest.fixture(autouse=True)
def as_a_script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def has_flags(script):
    return "import argparse" in script.read_text()


def name_of(script):
    return f"{script.parent.name}/{script.name}"


@pytest.mark.parametrize("script", list(filter(has_flags, BENCHMARKS + EXAMPLES)), ids=name_of)
def test_a_script_answers_help(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(script), "--help"])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(script), run_name="__main__")
    assert stopped.value.code == 0 and "usage:" in capsys.readouterr().out


def resolve(node, scope):
    """What a dotted name stands for, if it starts with one of our imports."""
    if isinstance(node, ast.Attribute):
        owner = resolve(node.value, scope)
        return None if owner is None else getattr(owner, node.attr)
    return scope.get(node.id) if isinstance(node, ast.Name) else None


@pytest.mark.parametrize("script", BENCHMARKS + EXAMPLES, ids=name_of)
def test_what_a_script_uses_of_ours_exists_and_takes_its_arguments(script):
    nodes, scope = list(ast.walk(ast.parse(script.read_text()))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", node.names[0].name)
            if module.partition(".")[0] in OURS:
                exec(ast.unparse(node), scope)
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        function = resolve(call.func, scope)
        keywords = {keyword.arg: None for keyword in call.keywords}
        is_unpacked = None in keywords or any(isinstance(a, ast.Starred) for a in call.args)
        if inspect.isfunction(function) and not is_unpacked:
            inspect.signature(function).bind(*call.args, **keywords)


def test_the_figures_of_a_run_replace_those_of_its_block_alone():
    from update_docs import _COMMAND, PAGE, as_markdown, with_block

    race = '{"title": "%s", "seconds": {"stock": 0.5, "ours": %s}, "against": "stock"}\n'
    printed = "a CPU\n" + race % ("one", 0.25) + "a   note\n" + race % ("two", 0.005)
    figures = as_markdown(printed, left_out="a CPU")
    assert figures.splitlines() == [
        "| ms (speed) | stock | ours |",
        "|---|---|---|",
        "| one | 500 (1.00x) | 250 (2.00x) |",
        "| two | 500 (1.00x) | 5.00 (100.00x) |",
        "",
        "- a note",
    ]
    commands = _COMMAND.findall(page := PAGE.read_text())
    assert all((ROOT / "benchmarks" / command.split()[0]).exists() for command in commands)
    changed = with_block(page, commands[1], figures)
    assert changed.count(figures) == 1 and _COMMAND.findall(changed) == commands
    assert with_block(changed, commands[1], "") == with_block(page, commands[1], "")
