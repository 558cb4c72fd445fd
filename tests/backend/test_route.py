"""Writes, aliases and modes come through a rewritten graph as they do in eager."""

import copy
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from blocks import WIDTH, Block, check, every_padding, inputs
from torch import nn
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.exc import CppCompileError

import ragged_compile
from ragged_compile import pipeline
from ragged_compile.report import recording
from ragged_compile.rewrite import remarks
from ragged_compile.testing import assert_max_graphs

WEIGHT = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


def layer(x):
    return F.linear(x, WEIGHT)


def write_to_an_input(x, out):
    out.copy_(layer(x).detach())
    return layer(out)


def write_through_a_view(x, out):
    y = layer(x)
    row = y[0]
    y += 1
    row.mul_(2)
    return y, row


def write_between_two_reads(x, out):
    first = layer(out)
    out.add_(1)
    return first + layer(out) + x


def inner_no_grad(x, out):
    with torch.no_grad():
        scale = layer(x).abs().sum()
    return layer(x) * scale


def inner_autocast(x, out):
    with torch.autocast("cpu"):
        low = layer(x)
    return low, layer(x)


def strided_result(x, out):
    return layer(x.t().contiguous().t()).t() * 2


def fill_by_mask(x, out):
    y = layer(x)
    y[out[:, 0] > 0] = 2.0
    return F.pad(y, (1, 0), value=3.0)


PROGRAMS = [
    write_to_an_input,
    write_through_a_view,
    write_between_two_reads,
    inner_no_grad,
    inner_autocast,
    strided_result,
    fill_by_mask,
]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("codegen", ["aten", "inductor"])
def test_effects_survive_a_rewrite(program, codegen):
    calls = [(torch.randn(n, 4, requires_grad=True), torch.randn(n, 4)) for n in (3, 6)]
    tolerance = 0.05 if program is inner_autocast else None
    assert check(program, calls, codegen=codegen, tolerance=tolerance).fired("linear")


def test_outputs_share_memory_only_where_eager_ones_do():
    def outputs(x):
        y = layer(x)
        return y, y[1:], layer(x), x.t()

    x = torch.randn(3, 4)
    y, view, again, transposed = ragged_compile.compile(outputs, codegen="aten")(x)
    assert view.data_ptr() == y[1:].data_ptr() and transposed.data_ptr() == x.data_ptr()
    assert again.untyped_storage().data_ptr() != y.untyped_storage().data_ptr()


def test_shapes_that_eager_rejects_are_rejected():
    compiled, (x, mask) = ragged_compile.compile(Block(), codegen="aten"), inputs()
    compiled(x, mask)
    for wrong in (mask[:, :-1], mask[:-1]):
        with pytest.raises(RuntimeError):
            compiled(x, wrong)


def test_an_index_out_of_range_raises():
    embed, block = nn.Embedding(5, WIDTH), Block()
    compiled = ragged_compile.compile(lambda ids, mask: block(embed(ids), mask), codegen="aten")
    with pytest.raises(IndexError):
        compiled(torch.full((2, 3), 5), torch.ones(2, 3))


def test_a_counter_on_a_module_takes_one_graph():
    class Counting(nn.Module):
        position = 0

        def forward(self, x):
            self.position += x.shape[0]
            return layer(x) + self.position

    first, second = Counting(), Counting()
    first.position = second.position = 5
    calls = [(torch.randn(n, 4),) for n in (2, 3, 5, 7)]
    check(first, calls, reference=second)
    assert first.position == second.position == 22


def test_a_float_that_changes_is_not_compiled_in_each_time():
    calls = [(torch.randn(3, 4), 0.5 + n) for n in range(5)]
    check(lambda x, scale: layer(x) * scale, calls, graphs=2, codegen="inductor")


def test_a_copy_runs_its_own_weights():
    block, call = Block(), inputs()
    compiled = ragged_compile.compile(block, codegen="aten")
    expected = compiled(*call)
    copies = copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))
    nn.init.zeros_(block.out.weight)
    for other in copies:
        torch.testing.assert_close(other(*call), expected)


def test_threads_share_one_model():
    block, calls = Block(), every_padding()
    compiled, errors = ragged_compile.compile(block, codegen="aten", freeze=True), []

    @torch.no_grad()
    def serve():
        errors.extend((compiled(*call) - block(*call)).abs().max() for call in calls * 10)

    threads = [threading.Thread(target=serve) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) == 4 * 10 * len(calls) and max(errors) < 1e-5


def test_explain_can_be_used_without_limit():
    limit = 3
    with torch._dynamo.config.patch(recompile_limit=limit, accumulated_recompile_limit=limit):
        for size in range(2, 2 * limit + 2):
            assert ragged_compile.explain(layer, torch.ones(size, 4)).fired("linear")


def test_a_pass_that_raises_is_left_out_with_one_warning(monkeypatch):
    def broken(editor):
        next(iter(editor.graph.find_nodes(op="placeholder"))).replace_all_uses_with(None)
        raise KeyError("half done")

    monkeypatch.setattr(pipeline, "PASSES", (("beams", broken), *pipeline.PASSES))
    monkeypatch.setattr(remarks, "_warned", set())
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    with pytest.warns(UserWarning, match="the beams pass failed") as caught:
        reports = [check(Block(), [inputs()]) for _ in range(2)]
    assert sum("pass failed" in str(warning.message) for warning in caught) == 1
    assert all(report.fired("padding") and report.refused("beams") for report in reports)


@pytest.mark.sampled
@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_a_result_that_inductor_cannot_compile_is_dropped(stage, monkeypatch):
    def lower(module, example, is_backward=False, **keywords):
        if is_backward == (stage == "backward") and "u0" in module.print_readable(False):
            raise KeyError("no rule")
        return make_boxed_func(module.forward)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx_inner", lower)
    monkeypatch.setattr(remarks, "_warned", set())
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    with (
        torch.compiler.config.patch(force_disable_caches=True),
        pytest.warns(UserWarning, match="padding pass failed.*Inductor could not compile"),
    ):
        report = check(Block(), [inputs()], codegen="inductor", dynamic=False)
    assert report.fired("linear") and not report.fired("padding")
    assert "KeyError" in report.refused("padding")[0]


def test_sizes_that_are_equal_at_first_may_part():
    compiled = ragged_compile.compile(Block(), codegen="aten")
    with assert_max_graphs(1):
        for batch, length in ((WIDTH, WIDTH), (2, 2), (3, 40), (40, 3)):
            compiled(*inputs("right", batch, length))


@pytest.mark.sampled
@pytest.mark.parametrize("codegen", ["aten", "inductor"])
def test_inference_mode(codegen):
    with torch.inference_mode():
        block = Block()
        calls = [(x.detach(), mask) for x, mask in every_padding()]
        assert check(block, calls, codegen=codegen, freeze=True).fired("padding")


def test_another_device_is_left_to_inductor():
    block, (x, mask) = Block().to("meta"), inputs()
    report = ragged_compile.explain(block, x.to("meta"), mask.to("meta"))
    assert not report.graphs[0].steps
    assert report.refused("padding") == ["packing has no kernels for meta"]


@pytest.mark.sampled
@pytest.mark.parametrize("codegen", ["aten", "inductor"])
def test_weights_that_inductors_freezing_makes_constants(codegen):
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        report = check(Block(), every_padding()[:2], codegen=codegen)
    assert report.fired("padding") and report.fired("linear")


def test_a_buffer_with_a_static_address():
    block = Block(lambda hidden, mask: block.total.add_(hidden[:, 0].sum(0)) * 1)
    block.register_buffer("total", torch.zeros(WIDTH))
    torch._dynamo.mark_static_address(block.total, guard=True)
    with torch.no_grad(), recording() as report:
        first = ragged_compile.compile(block, codegen="aten")(*(call := inputs()))
        torch.testing.assert_close(block(*call), 2 * first)
    assert report.fired("padding")


def test_each_new_cause_of_failure_gets_its_warning(monkeypatch):
    monkeypatch.setattr(remarks, "_warned", set())
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    with pytest.warns(UserWarning) as caught:
        for cause in ("one", "other", "one"):
            remarks.failure("padding", ValueError(cause))
    assert len(caught) == 2


@pytest.mark.parametrize("codegen", ["auto", "inductor"])
def test_as_strided_reaches_outside_a_slice(codegen):
    def program(x):
        hidden = x.sin() / 2
        return hidden[:, :1].as_strided(x.shape, hidden.stride()) * 3

    x = torch.randn(3, 4, requires_grad=True)
    with recording() as report:
        torch.testing.assert_close(ragged_compile.compile(program, codegen=codegen)(x), program(x))
    assert ("misreads as_strided" in str(report)) == (codegen == "inductor")


def heads_first(x):
    return x.unflatten(-1, (4, 2)).permute(2, 0, 1, 3)


def returns_what_it_wrote_transposed(x, weight):
    hidden = x @ weight
    heads_first(hidden).neg_()
    return hidden[:, ::2]


def writes_to_an_input_that_it_read(x, weight):
    hidden = torch.nn.functional.linear(x.transpose(0, 1), weight).transpose(0, 1)
    x.mul_(2)
    return hidden.sin()


def fills_a_transposed_view(x, weight):
    hidden = x @ weight
    heads_first(hidden).masked_fill_(heads_first(x) > 0, 0.5)
    return hidden.sum(0)


def writes_by_address(x, weight):
    hidden = x @ weight
    hidden[:].as_strided(x.shape, hidden.stride()).mul_(2)
    return hidden.sum(0)


def writes_to_windows(x, weight):
    hidden = x @ weight
    hidden.unfold(-1, 2, 4).mul_(2)
    return hidden.sum(0)


def scales_its_heads(x, weight):
    return heads_first(x @ weight).mul_(2).sum(0)


def saves_the_input_that_it_writes(x, weight):
    return x.sin_() @ weight


def counts_its_calls(x, weight):
    CALLS.add_(1)
    return x @ weight


CALLS = torch.zeros(())


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (returns_what_it_wrote_transposed, "changes the strides"),
        (writes_to_an_input_that_it_read, "may read an input"),
        (fills_a_transposed_view, "cannot functionalize"),
        (writes_by_address, "cannot functionalize"),
        (writes_to_windows, "between the windows"),
        (scales_its_heads, ""),
        (saves_the_input_that_it_writes, "may read an input"),
        (counts_its_calls, ""),
    ],
)
def test_only_the_writes_that_inductor_gets_wrong_are_kept_from_it(program, reason):
    x, weight = torch.randn(4, 2, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)

    def observe(function):
        given = x.clone()
        result = function(given, weight)
        return result, result.stride(), given, torch.autograd.grad(result.sum(), [x, weight])

    torch.testing.assert_close(observe(ragged_compile.compile(program)), observe(program))
    with recording() as report:
        compiled = ragged_compile.compile(program, codegen="inductor")
        torch.testing.assert_close(observe(compiled), observe(program))
    refusals = " ".join(report.refused("runner"))
    assert reason in refusals if reason else not refusals


@pytest.mark.filterwarnings("ignore:Use of masked_fill_")
@pytest.mark.parametrize("codegen", ["auto", "inductor"])
@pytest.mark.parametrize(
    "view", [lambda x: x[:1].expand(4, 6), lambda x: x.flatten()[:9].unfold(0, 6, 1)]
)
def test_a_write_shows_in_every_element_at_its_address(view, codegen):
    def program(x):
        return view(x + 1).masked_fill_(x > 1, 0.5) * 2

    x = torch.randn(4, 6)
    torch.testing.assert_close(ragged_compile.compile(program, codegen=codegen)(x), program(x))


def test_cpp_that_does_not_compile_costs_only_speed(monkeypatch):
    def fail(*arguments, **keywords):
        raise CppCompileError(["g++"], "kernel.cpp:1:2: error: expected a type")

    monkeypatch.setattr("torch._inductor.graph.GraphLowering.compile_to_module", fail)
    compiled = ragged_compile.compile(lambda x: x.sin() * 1.375, codegen="inductor")
    x = torch.randn(5)
    with (
        torch._inductor.config.patch(force_disable_caches=True),
        pytest.warns(RuntimeWarning, match=r"op by op.*does not compile \(expected a type\)"),
    ):
        torch.testing.assert_close(compiled(x), x.sin() * 1.375)
