import json
from pathlib import Path

import pytest
import torch
from report_models import Encoder, batch

from ragged_compile import explain
from ragged_compile.report import Report

FIXTURE = Path(__file__).parents[1] / "report_v1.json"


@torch.no_grad()
def test_a_reopened_report_says_the_same():
    report = explain(Encoder(), *batch(7, 2, 3))
    reopened = Report.from_json(report.to_json())
    assert reopened.remarks == report.remarks != []
    assert str(reopened) == str(report)
    assert reopened.to_json() == report.to_json()


def test_version_1_is_still_read_and_written():
    report = Report.from_json(FIXTURE.read_bytes())
    assert json.loads(report.to_json()) == json.loads(FIXTURE.read_text())
    assert report.fired("linear") and report.breaks[0].source.code == 'print("done")'
    flops = [stage.flops.value for stage in report.graphs[0].details.stages]
    assert flops == [2 * 64 * 2 * 64 + 2 * 64 * 64 * 3] * 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "has version 2, but .* reads version 1"),
        ('"format"', '"kind"', "not a report"),
        ('"title"', "title", "not valid JSON"),
        ('"fired": true', '"fired": 1', r"graphs\[0\].remarks\[0\].fired must be of type bool"),
        ('"stages"', '"steps"', "details.stages must be of type list, but it is missing"),
    ],
)
def test_other_json_is_refused_with_its_fault(old, new, message):
    with pytest.raises(ValueError, match=message):
        Report.from_json(FIXTURE.read_text().replace(old, new))
