"""Both executors run any op as eager does."""

import gc
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from blocks import Block, every_padding

import ragged_compile
from ragged_compile.runner import Program, Runner, native
from ragged_compile.runner.program import ARITHMETIC, Instruction, Slot

seen = []


class Complaint(Exception):
    pass


@torch.library.custom_op("runner_tests::watch", mutates_args=())
def watch(x: torch.Tensor, scale: float, name: str) -> torch.Tensor:
    """Notes whether the tensor of the call before is still alive."""
    if name == "complain":
        raise Complaint("from Python")
    seen.append((weakref.ref(x.untyped_storage()), bool(seen) and seen[-1][0]() is not None))
    return x * scale


watch.register_fake(lambda x, scale, name: torch.empty_like(x))


@pytest.fixture(autouse=True, params=["native", "reference"])
def executor(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(native, "is_built", lambda: False)
    else:
        assert native.is_built()


def every_kind_of_argument(x, index):
    rows, width = x.shape
    values, places = x.max(0)
    image = x[None, None].contiguous(memory_format=torch.channels_last)
    return (
        torch.add(x, 2, alpha=3) * rows + True,
        torch.div(index, 2, rounding_mode="floor"),
        (x * 1j).imag,
        x[:, index].to(torch.float64),
        torch.cat(x.split([1, width - 1], 1)[::-1], 1),
        F.max_pool2d(image, 2),
        F.pad(x, (1, rows), value=-math.inf),
        F.interpolate(image, scale_factor=2.0),
        torch.full((rows,), width, device="cpu", dtype=torch.int16),
        torch.tensor([1.0, 2.0]) + x[0, 0],
        x.half() * 1e-3 * width**-0.5,
        x.cumsum(0).clamp(max=rows).var(),
        values + places,
        rows * width // 2,
        None,
    )


def test_every_kind_of_argument_and_result(ops_run):
    calls = [(torch.randn(n, n + 2), torch.tensor([2, 0, 1])) for n in (4, 5)]
    assert "split_with_sizes" in ops_run(every_kind_of_argument, *calls)


@pytest.mark.parametrize(
    "name", "add sub mul floordiv mod sym_min sym_max eq ne lt le gt ge pow".split()
)
def test_arithmetic_is_pythons(name):
    step = Instruction(name, (Slot(0), Slot(1)), (2,))
    run = Runner(Program((False, False), (step,), (Slot(2),), 3))
    for operands in [(7, 2), (2, 7), (3, 3), (-7, 2), (7, -2), (0, 5), (7.5, 2), (True, 2)]:
        (found,), expected = run(*operands), ARITHMETIC[name](*operands)
        assert (found, type(found)) == (expected, type(expected))
    if name in ("floordiv", "mod"):
        with pytest.raises(ZeroDivisionError):
            run(1, 0)


def test_errors_keep_their_type_and_come_after_earlier_writes(programs):
    def look_up(count, table, index):
        count.add_(1)
        return F.embedding(index, table)

    compiled, count, table = ragged_compile.compile(look_up), torch.zeros(2), torch.eye(3)
    with pytest.raises(IndexError, match="index out of range"):
        compiled(count, table, torch.tensor([0, 3]))
    assert torch.equal(compiled(count, table, torch.tensor([0, 2])), table[::2])
    assert count.tolist() == [2, 2] and len(programs) == 1
    with pytest.raises(Complaint, match="from Python"):
        ragged_compile.compile(lambda x: watch(x, 1.0, "complain"))(table)


def test_a_value_is_freed_after_its_last_use(programs):
    def twice(x):
        return watch(watch(x + 1, 2, "first"), 3, "second")

    seen.clear()
    assert ragged_compile.compile(twice)(torch.ones(2)).tolist() == [12, 12]
    assert [is_alive for _, is_alive in seen] == [False, False] and programs


def test_autograd_sees_the_writes_and_views_that_the_caller_does(programs):
    def edit(x):
        x[1:].mul_(2)
        return x.t()

    x = torch.ones(2, 3)
    assert ragged_compile.compile(edit)(x)._base is x and x._version == 1 and programs


def test_a_constant_is_computed_once_unless_it_is_edited_or_returned(ops_run):
    def constants(x):
        edited = torch.zeros(3)
        edited[1:].add_(x[0])
        return x * torch.arange(3).cos() + edited, torch.ones(2)

    names = ops_run(constants, (torch.randn(3),), (torch.randn(3),), dynamic=False)
    assert "cos" not in names and {"zeros", "ones"} <= set(names)


def test_random_ops_draw_as_eager_does(programs):
    def noisy(x):
        return x + torch.rand(3) + torch.bernoulli(x / 2)

    compiled, found = ragged_compile.compile(noisy), []
    for run in (compiled, compiled, noisy):
        torch.manual_seed(1)
        found.append(torch.stack([run(torch.ones(3)) for _ in range(2)]))
    assert torch.equal(found[1], found[2]) and programs


@pytest.mark.sampled
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_holds(mode, programs):
    block, call = Block(), every_padding()[0]
    with mode():
        found, expected = ragged_compile.compile(block)(*call), block(*call)
    torch.testing.assert_close(found, expected, atol=3e-2, rtol=0)
    assert found.is_inference() == expected.is_inference() and programs


@pytest.mark.sampled
def test_a_stored_program_serves_several_threads_and_the_profiler(programs, monkeypatch):
    block, calls, launches = Block(), every_padding()[:3], []
    compiled, run = ragged_compile.compile(block), Runner.__call__
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "__call__", lambda *given: launches.append(given[1:]) or run(*given))
        expected = [compiled(*call) for call in calls]
    (program,) = programs
    loaded = pickle.loads(pickle.dumps(Runner(program)))
    gc.collect()

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad()(lambda inputs: loaded(*inputs)[0]), launches * 40))
    torch.testing.assert_close(found, expected * 40)

    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        loaded(*launches[0])
    shapes = {event.name: event.input_shapes for event in profile.function_events}
    assert shapes["ragged::_linear"][0][-1] == 12
    assert shapes["ragged::_attention"][0][1:] == [2, 6]
    assert not {"ragged::linear", "ragged::attention"} & shapes.keys()


def put(pages, rows, values, accumulate=False):
    step = Instruction(
        "aten::index_put_", (Slot(0), [Slot(1)], Slot(2), accumulate), (3,), (), True
    )
    return Runner(Program((True,) * 3, (step,), (Slot(3),), 4))(pages, rows, values)[0]


ROWS = torch.tensor([[4, 0], [2, 7]])
PUTS = {
    "dense": lambda: (torch.randn(8, 3, 4), ROWS, torch.randn(2, 2, 3, 4)),
    "rows apart": lambda: (torch.randn(8, 3, 4), ROWS, torch.randn(2, 2, 9, 4)[:, :, 3:6].mT.mT),
    "transposed": lambda: (torch.randn(8, 3, 4), ROWS, torch.randn(2, 2, 4, 3).mT),
    "transposed rows": lambda: (torch.randn(8, 4), ROWS.T, torch.randn(2, 2, 4)),
    "strided pages": lambda: (torch.randn(4, 8).T, ROWS, torch.randn(2, 2, 4)),
    "broadcast": lambda: (torch.randn(8, 4), ROWS, torch.randn(2, 1, 4)),
    "from the end": lambda: (torch.randn(8, 4), -ROWS, torch.randn(2, 2, 4)),
    "a mask": lambda: (torch.randn(2, 4), torch.tensor([True, True]), torch.randn(2, 4)),
    "negated lazily": lambda: (torch.randn(8), ROWS, torch.randn(2, 2).cfloat().conj().imag),
    "added": lambda: (torch.randn(8, 4), ROWS, torch.randn(2, 2, 4), True),
}


@pytest.mark.parametrize("case", PUTS)
def test_a_few_rows_are_put_as_torch_puts_them(case):
    pages, rows, *others = PUTS[case]()
    expected, version = pages.clone().index_put_((rows,), *others), pages._version
    with torch.profiler.profile() as profile:
        assert put(pages, rows, *others) is pages
    assert torch.equal(pages, expected) and pages._version > version
    is_torchs = any(event.name == "aten::index_put_" for event in profile.events())
    assert is_torchs != (native.is_built() and case in ("dense", "rows apart"))


def test_a_row_out_of_range_raises():
    with pytest.raises(IndexError):
        put(torch.zeros(7, 4), ROWS, torch.ones(2, 2, 4))
