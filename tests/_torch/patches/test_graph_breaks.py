import torch
from torch._dynamo.utils import graph_break_reasons

from ragged_compile.report import recording


def halve(x):
    for _ in range(2):
        if x.sum() > 0:
            x = x / 2
    return x


def test_dynamos_own_list_lacks_a_break_that_skips_a_function():
    torch.compile(halve, backend="eager")(torch.ones(3))
    assert not graph_break_reasons, "Dynamo lists these breaks itself: remove the patch"


def test_the_patch_hears_of_it():
    with recording() as report:
        torch.compile(halve, backend="eager")(torch.ones(3))
    assert [(found.source.code, found.skips_function) for found in report.breaks] == [
        ("if x.sum() > 0:", True)
    ]
