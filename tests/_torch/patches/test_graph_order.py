"""Threads that need different graphs of one function at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ragged_compile
from ragged_compile._torch.patches.graph_order import keep_graphs_in_order
from ragged_compile._torch.versions import all_graphs

WORDS = ["a", "bb", "ccc", "dddd"]


def misses_in_threads(calls):
    """A miss compiles nothing, since it borrows the graph, but adds an entry to Dynamo's list."""

    def add(x, word):
        return x + len(word)

    compiled, x = ragged_compile.compile(add, codegen="aten"), torch.ones(3)

    def work(word):
        return all(compiled(x, word).equal(x + len(word)) for _ in range(calls))

    for word in WORDS:
        compiled(x, word)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, WORDS * 2))
    return len(all_graphs(add.__code__)) - len(WORDS)


def test_no_thread_misses_its_graph():
    assert misses_in_threads(1000) == 0


@pytest.mark.slow
def test_dynamo_alone_still_misses_one(request):
    request.addfinalizer(keep_graphs_in_order)
    ragged_compile.compile(torch.neg, codegen="aten")(torch.ones(1))
    torch._C._dynamo.eval_frame._set_lru_cache(True)
    assert misses_in_threads(5000) > 0, "Dynamo is safe now: remove the patch"
