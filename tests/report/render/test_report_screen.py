import pytest
import torch
from report_models import Encoder, batch

from ragged_compile import explain
from ragged_compile.report import GraphReport, Report
from ragged_compile.report.render.text import format_report
from ragged_compile.rewrite.remarks import Remark, Source

SCREEN_LINES = 30


def report_of(*remarks):
    return Report([GraphReport(remarks=list(remarks))])


@torch.no_grad()
def test_layers_fold_into_one_screen():
    shallow, deep = (str(explain(Encoder(n), *batch(7, 2, 3), dynamic=False)) for n in (2, 10))
    assert len(deep.splitlines()) == len(shallow.splitlines()) <= SCREEN_LINES
    assert "x10" in deep
    assert "T = packed rows = 12 of 21 (57%)" in deep


@torch.no_grad()
def test_a_refusal_shows_its_line_and_way_out():
    explanation = explain(Encoder(pooled=False), *batch(7, 2, 3))
    text = str(explanation)
    reason, source, way_out = text[text.index("padding   refused") :].splitlines()[:3]
    assert explanation.refused("padding")[0] in reason
    assert "report_models.py:" in source
    assert "way out:" in way_out and 'padding="ignore"' in way_out


def test_says_plainly_when_nothing_applied():
    text = str(explain(lambda x: x.sin(), torch.ones(3), skip_passes="heads"))
    assert "Nothing was rewritten (no pass found its pattern)" in text
    assert "Skipped on request: heads" in text
    assert "heads" not in next(line for line in text.splitlines() if "Found nothing" in line)


def test_says_when_nothing_was_compiled():
    assert str(explain(lambda n: n + 1, 2)).startswith("Nothing was compiled")


def test_a_nested_graph_break_is_listed_once_at_its_own_line():
    def inner(x):
        print("here")
        return x.cos()

    report = explain(lambda x: inner(x.sin()) + 1, torch.ones(3))
    (found,) = report.breaks
    assert found.source.code == 'print("here")'
    assert not found.skips_function
    assert "1 graph break" in str(report) and 'print("here")' in str(report)


def test_a_break_in_a_loop_says_that_the_function_runs_in_eager():
    def halve(x):
        for _ in range(2):
            if x.sum() > 0:
                x = x / 2
        return x

    report = explain(halve, torch.ones(3))
    assert [found.skips_function for found in report.breaks] == [True]
    assert "Nothing was compiled: it ran in eager" in str(report)
    assert "if x.sum() > 0:" in str(report)


def test_remarks_that_differ_only_in_node_numbers_fold():
    messages = ["add_ edits mul in place", "add__1 edits mul_7 in place", "cannot prove 2 == 3"]
    text = str(report_of(*(Remark("heads", False, message) for message in messages)))
    assert "refused x2    add_ edits mul in place" in text
    assert "cannot prove 2 == 3" in text


def test_a_crowded_screen_keeps_the_refusals_that_have_a_way_out():
    remarks = [Remark("padding", False, f"reason {letter}") for letter in "abcdefgh"]
    report = report_of(*remarks, Remark("padding", False, "fixable", "do this"))
    assert "way out: do this" in str(report)
    assert "6 more kinds" in str(report) and "--all" in str(report)
    assert "reason h" not in str(report)
    assert "reason h" in report.to_text(everything=True)


@pytest.mark.parametrize("color", [False, True])
def test_source_text_cannot_drive_the_terminal(color):
    source = Source("a\nb.py", 1, "x  # \x1b]0;title\x07 größe")
    text = format_report(report_of(Remark("heads", True, "done", "", source)).record, color=color)
    assert r"a\nb.py:1: x  # \x1b]0;title\x07 größe" in text
    assert ("\x1b" in text) == color
