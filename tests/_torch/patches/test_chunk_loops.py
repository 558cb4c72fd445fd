import pytest
import torch

import ragged_compile
from ragged_compile.testing import record_graphs


def by_chunks(chunk):
    def total(x):
        found = 0
        for start in range(0, len(x), chunk or len(x)):
            found = found + x[start : start + (chunk or len(x))].sum() * (start + 1)
        return found

    return total


def graphs(function, compiled, lengths):
    with record_graphs() as log:
        for x in map(torch.randn, lengths):
            torch.testing.assert_close(compiled(x), function(x))
    return log.graphs


def test_dynamo_still_takes_a_graph_for_each_length():
    total = by_chunks(None)
    assert graphs(total, torch.compile(total, backend="eager", dynamic=True), [5, 6, 7]) == 3


@pytest.mark.parametrize(("chunk", "expected"), [(None, 1), (16, 2)])
def test_a_graph_serves_every_length_with_as_many_chunks(chunk, expected):
    total = by_chunks(chunk)
    compiled = ragged_compile.compile(total, codegen="aten")
    assert graphs(total, compiled, [5, 6, 7, 20, 29, 9]) == expected


def test_a_range_that_is_looked_at_stays_as_it_is():
    def stop(x):
        return x * range(0, len(x), 4).stop

    assert graphs(stop, ragged_compile.compile(stop, codegen="aten"), [5, 6]) == 2
