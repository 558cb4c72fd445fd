from types import SimpleNamespace

import pytest
import torch

import ragged_compile
from ragged_compile.testing import assert_max_graphs, record_graphs


def double(x, *rest):
    return x * 2


def failure(fn, calls, n=1, **options):
    compiled = torch.compile(fn, backend="eager", **options)
    with pytest.raises(AssertionError) as caught, assert_max_graphs(n):
        for args in calls:
            compiled(*args)
    return str(caught.value)


def test_passes_within_the_limit():
    compiled = torch.compile(double, backend="eager")
    with assert_max_graphs(2) as log:
        for size in (3, 4, 5, 6):
            compiled(torch.ones(size))
    assert (log.graphs, log.calls, log.cache_hits) == (2, 4, 2)


def test_names_the_call_the_input_and_the_remedy():
    message = failure(double, [(torch.ones(n, 3),) for n in (8, 5, 6, 1)], dynamic=True)
    assert "expected at most 1 graph, but compiled 2" in message
    assert "call 4 recompiled double" in message
    assert "x: size of dimension 0 went from 8 to 1" in message
    assert "sizes 0 and 1" in message


def add_all(xs):
    return sum(xs)


def scale(x, factor):
    return x if factor is None else x * len(factor)


ones = torch.ones


@pytest.mark.parametrize(
    ("fn", "first", "second", "change", "advice"),
    [
        (double, [ones(8)], [ones(5)], "x: size of dimension 0 went from 8 to 5", "dynamic=True"),
        (double, [ones(2)], [ones(2).double()], "x: dtype went from torch.float32 to", "convert"),
        (double, [ones(2)], [ones(2, 2)], "x: number of dimensions went from 1 to 2", "convert"),
        (double, [ones(2, 2)], [ones(2, 2).T], "x: strides went from (2, 1) to (1, 2)", "contig"),
        (double, [ones(2)], [ones(2, requires_grad=True)], "x: requires_grad went", "convert"),
        (add_all, [[ones(2)] * 2], [[ones(2)] * 3], "xs: length went from 2 to 3", "VarLenTensor"),
        (add_all, [[ones(2)]], [[ones(3)]], "xs[0]: size of dimension 0 went", "dynamic=True"),
        (scale, [ones(2), "a"], [ones(2), "bc"], "factor: went from 'a' to 'bc'", "as a tensor"),
    ],
)
def test_says_what_changed(fn, first, second, change, advice):
    message = failure(fn, [first, second])
    assert change in message
    assert advice in message


def test_sizes_that_were_equal_at_first():
    calls = [(ones(6), ones(6)), (ones(6), ones(9))]
    message = failure(lambda x, y: x.sum() + y.sum(), calls, dynamic=True)
    assert "y: size of dimension 0 went from 6 to 9" in message
    assert "were equal when traced" in message


def test_counter_on_a_module():
    class Counter(torch.nn.Module):
        seen = 0

        def forward(self, x):
            self.seen += 1
            return x + self.seen

    assert "self.seen: went from 1 to 2" in failure(Counter(), [(ones(2),)] * 3)


def test_grad_mode():
    compiled = torch.compile(double, backend="eager")
    with record_graphs() as log:
        compiled(ones(2))
        with torch.no_grad():
            compiled(ones(2))
    assert "grad_mode" in log.compilations[1].change


def test_graph_break():
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    message = failure(broken, [(ones(2),)] * 2)
    assert "call 1 compiled another part, broken" in message
    assert "fullgraph=True" in message


@pytest.mark.parametrize("fullgraph", [False, True])
def test_falling_back_at_the_limit_fails(fullgraph):
    calls = [(ones(n),) for n in range(2, 12)]
    message = failure(double, calls, n=100, dynamic=False, fullgraph=fullgraph)
    assert "call 9 hit the recompile limit" in message


def test_compiling_nothing_fails():
    for n in (0, 1):
        with pytest.raises(AssertionError, match="nothing was compiled"), assert_max_graphs(n):
            double(ones(2))


def test_after_a_warm_up():
    compiled = torch.compile(double, backend="eager")
    compiled(ones(2))
    with assert_max_graphs(0):
        compiled(ones(2))
    with pytest.raises(AssertionError, match="from before the block"), assert_max_graphs(1):
        compiled(ones(2))
    with pytest.raises(AssertionError, match="went from 2 to 3"), assert_max_graphs(0):
        compiled(ones(3))


def test_blocks_nest_and_leave_torch_as_it_was():
    original = torch._dynamo.convert_frame._compile
    compiled = torch.compile(double, backend="eager")
    with pytest.raises(KeyError), assert_max_graphs(2) as outer:
        compiled(ones(2))
        with assert_max_graphs(1) as inner:
            compiled(ones(3))
        raise KeyError
    assert (outer.graphs, inner.graphs) == (2, 1)
    assert torch._dynamo.convert_frame._compile is original


@pytest.mark.parametrize(("n", "error"), [(-1, ValueError), (1.5, TypeError)])
def test_bad_limit(n, error):
    with pytest.raises(error, match="n must be"), assert_max_graphs(n):
        pass


def test_tensors_are_found_inside_objects_and_beside_cycles():
    def state(dtype):
        cycle = []
        cycle.append(cycle)
        return SimpleNamespace(layers=[SimpleNamespace(keys=ones(2, dtype=dtype))]), cycle

    calls = [state(torch.float32), state(torch.float64)]
    message = failure(lambda cache, cycle: cache.layers[0].keys * 2, calls)
    assert "cache.layers[0].keys: dtype went from torch.float32 to torch.float64" in message


def test_the_advice_about_an_int_on_a_module_is_what_happens():
    class Shift(torch.nn.Module):
        def forward(self, x):
            return x + self.by

    model = Shift()
    compiled = ragged_compile.compile(model, codegen="aten")
    with record_graphs() as log:
        for model.by in (2, 3, 4, 5):
            assert compiled(ones(2)).tolist() == [1 + model.by] * 2
    assert log.graphs == 2
    assert "once it is seen to change, which costs one more graph" in log.compilations[1].advice
