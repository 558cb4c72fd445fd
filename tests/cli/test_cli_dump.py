import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import report_models
import torch

import ragged_compile

BREAKING = """
def build():
    print("loading")
    def model(x, *, scale):
        y = x.sin()
        print("running")
        return y * scale
    return model, [{"x": torch.ones(3), "scale": 2}]
"""


def test_dump_is_the_screen_of_explain(cli):
    status, out, err = cli("dump report_models:pooled --example 2")
    model, examples = report_models.pooled()
    with torch.no_grad():
        report = ragged_compile.explain(model, *examples[1], dynamic=True)
    assert (status, err) == (0, "compiling ...\n")
    assert out == f"report_models:pooled, example 2 of 2\n{report}\n"


def test_options_reach_the_backend(cli):
    out = cli("dump report_models:unpooled --padding ignore --skip-passes linear").out
    assert "padding   fired" in out and "Skipped on request: linear" in out


def test_the_way_out_is_a_flag(cli):
    out = cli("dump report_models:unpooled").out
    assert "pass --padding ignore if" in out.splitlines()[2] and 'padding="' not in out


def test_graphs_diffs_and_numbered_files(cli, tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    (folder / "graph1-9-chains.txt").touch()
    (folder / "notes.txt").touch()
    out = cli("dump report_models:pooled --before --after --diff linear --folder out").out
    before, rest = out.split("# before the passes\n")[1].split("--- before linear\n")
    diff, after = rest.split("# after the passes\n")
    assert "ids: i64[B, L] = input" in before and "f32[B, L, 48] = linear(" in before
    assert "D, 48] = ragged.linear(" in after
    assert all("ragged.attention(" not in line for line in diff.splitlines() if line[:1] in "+-")
    assert sorted(path.name for path in folder.iterdir()) == [
        "graph1-0-before.txt",
        "graph1-1-padding.txt",
        "graph1-2-sharing.txt",
        "graph1-3-linear.txt",
        "notes.txt",
        "report.json",
        "report.txt",
    ]
    assert (folder / "graph1-3-linear.txt").read_text() == after

    reopened = cli("dump out/report.json --diff heads").out
    assert reopened.startswith(out.partition("# graph 1")[0])
    assert reopened.endswith("# heads changed nothing\n")


def test_the_users_prints_stay_out_of_the_result(cli, write_model):
    write_model(BREAKING)
    _, out, err = cli("dump model.py:build --format json")
    report = json.loads(out)
    assert (report["version"], len(report["graphs"]), len(report["breaks"])) == (1, 2, 1)
    assert "loading" in err and "running" in err


def test_a_forbidden_graph_break_names_its_line(cli, write_model):
    write_model(BREAKING)
    status, _, err = cli("dump model.py:build --padding ignore")
    assert status == 2
    assert "allow no graph break" in err.splitlines()[-1] and "model.py:7" in err.splitlines()[-1]


def test_the_output_name_chooses_the_format(cli, tmp_path):
    pytest.importorskip("pygraphviz", reason="needs the html extra")
    assert cli("dump report_models:pooled -o page.html").out == ""
    assert "<svg" in (tmp_path / "page.html").read_text()


def test_colour_only_on_a_terminal(cli, monkeypatch):
    saved = Path(__file__).parents[1] / "report" / "report_v1.json"
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b" not in cli(f"dump {saved}").out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\x1b[32mfired" in cli(f"dump {saved}").out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in cli(f"dump {saved}").out


@pytest.mark.slow
def test_another_process_prints_the_same_text(cli):
    line = f"dump {report_models.__file__}:pooled --before --after"
    command = [sys.executable, "-m", "ragged_compile", *line.split()]
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert done.stdout == cli(line).out
