"""Runs from several threads share their linear layers, and none can tell."""

import functools
import os
import random
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
from crowds import calling_back, congested, linear, merged_calls, one_lane, together
from torch import nn

import ragged_compile
from ragged_compile import ops
from ragged_compile.runner import Runner
from ragged_compile.runner.program import ARITHMETIC, Instruction, Program, Slot

SETTINGS = [(False, "full"), (True, "full"), (True, "bfloat16"), (True, "int8"), (True, "int4")]


@pytest.fixture(autouse=True)
def kernels():
    assert ops.kernels_available()


@pytest.mark.parametrize("threads", [1, 3], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("frozen", "precision"), SETTINGS)
def test_a_row_has_the_same_bits_beside_any_others(frozen, precision, dtype, threads):
    chooser = random.Random(0)
    for _ in range(25):
        inputs, outputs = chooser.choice([7, 64, 96, 1100]), chooser.choice([5, 64, 130, 256])
        is_gated, has_bias, is_transposed, fits_bf16 = (chooser.random() < 0.4 for _ in range(4))
        weights = [torch.randn(outputs, inputs) for _ in range(1 + is_gated)]
        weights = [(w.bfloat16() if fits_bf16 else w).to(dtype) for w in weights]
        weights = [w.T.contiguous().T if is_transposed else w for w in weights]
        biases = [torch.randn(outputs).to(dtype) if has_bias else None for _ in weights]
        activation = chooser.choice(["none", "gelu", "silu"])
        rest = weights, biases, activation, is_gated, frozen, precision
        counts = chooser.choices([1, 1, 2, 6, 7, 13, 30, 31, 70], k=chooser.randint(2, 9))
        xs = [torch.randn(1, rows, inputs).to(dtype) for rows in counts]
        xs[0] = xs[0].mT.contiguous().mT if chooser.random() < 0.2 else xs[0]
        found = torch.ops.ragged._linear_of_each(xs, *rest)
        for x, result in zip(xs, found, strict=True):
            assert torch.equal(result, torch.ops.ragged._linear(x, *rest))
            assert result.untyped_storage().nbytes() == result.nbytes


@pytest.mark.parametrize("threads", [2, 5], indirect=True)
@pytest.mark.parametrize("merges", [False, True])
def test_a_team_gives_the_bits_of_one_thread(merges, threads):
    """Between its linear layers, a short run keeps the threads. An error must let them go."""
    first, second = torch.randn(2, 512, 512)
    picking = Instruction("aten::index_select", (Slot(2), 0, Slot(1)), (3,))
    steps = linear(0, first, 2), picking, linear(3, second, 4)
    runner = Runner(Program((True, True), steps, (Slot(4),), 5, merges=merges))
    x, rows = torch.randn(9, 512), torch.arange(9).flip(0)
    expected = ops.linear(ops.linear(x, [first], [None])[rows], [second], [None])
    for _ in range(5):
        calls = [functools.partial(runner, x, rows + 9 * (at == 1)) for at in range(3)]
        fine, failed, other = together(calls)
        assert torch.equal(fine.result()[0], expected) and torch.equal(other.result()[0], expected)
        assert isinstance(failed.exception(), IndexError)


def mixing_rows():
    """Its rows are not independent, which merging does not need."""

    class Centre(nn.Module):
        def forward(self, x):
            return (x - x.mean(0)).tanh()

    return nn.Sequential(nn.Linear(48, 64), nn.GELU(), Centre(), nn.Linear(64, 64), nn.GELU())


def no_grad_call(model, x):
    return torch.no_grad()(functools.partial(model, x))


def run_crowd(calls, times=8):
    expected, before = [call() for call in calls], merged_calls()
    with congested():
        for _ in range(times):
            for future, own in zip(together(calls), expected):
                assert torch.equal(future.result(), own)
    return merged_calls() - before


@pytest.mark.parametrize("options", [{}, {"freeze": True, "precision": "int8"}, {"merge": False}])
def test_calls_merge_unless_that_is_turned_off(options, programs):
    model = ragged_compile.compile(mixing_rows(), **options)
    calls = [no_grad_call(model, torch.randn(rows, 48)) for rows in (2, 3, 9, 40, 50, 300)]
    assert bool(run_crowd(calls)) == options.get("merge", True)


def test_calls_on_other_weights_or_under_other_modes_stay_apart(programs):
    x, models = torch.randn(3, 48), [ragged_compile.compile(mixing_rows()) for _ in range(3)]
    inferring = torch.inference_mode()(functools.partial(models[0], x))
    assert not run_crowd([*(no_grad_call(model, x) for model in models), inferring])


def test_runs_that_part_after_their_first_layer_use_their_own_weights():
    first, x = torch.randn(16, 16), torch.randn(2, 16)
    steps = [(linear(0, first, 1), linear(1, torch.randn(16, 16), 2)) for _ in range(4)]
    runners = [Runner(Program((True,), own, (Slot(2),), 3, merges=True)) for own in steps]
    assert run_crowd([no_grad_call(lambda x, run=run: run(x)[0], x) for run in runners])


def test_an_error_stays_with_its_caller():
    weight, x = torch.randn(16, 16), torch.randn(2, 16)
    pick = Instruction("aten::index_select", (Slot(2), 0, Slot(1)), (3,))
    steps = linear(0, weight, 2), pick, linear(3, weight, 4)
    run = torch.no_grad()(Runner(Program((True, True), steps, (Slot(4),), 5, True)).__call__)
    good, bad = torch.tensor([1]), torch.tensor([9])
    calls = [
        functools.partial(run, *given) for given in [(x, good), (x, bad), (x[:, :5], good)] * 2
    ]
    before = merged_calls()
    with congested():
        for _ in range(10):
            fine, no_row, too_narrow, *_ = together(calls)
            assert torch.equal(fine.result()[0], run(x, good)[0])
            assert isinstance(no_row.exception(), IndexError)
            assert "linear needs x of shape" in str(too_narrow.exception())
    assert merged_calls() > before


def test_a_long_run_lets_short_ones_pass():
    weight, ended = torch.ones(1, 1), []
    slow = Instruction("round", (0.5,), (1,))
    long = Runner(Program((True,), (linear(0, weight, 0), slow) * 100, (Slot(0),), 2, True))
    short = Runner(Program((True,), (linear(0, weight, 1),), (Slot(1),), 2, True))
    has_begun = threading.Event()

    def pause(_):
        has_begun.set()
        return time.sleep(0.005) or 0

    calls = [
        lambda: (long(torch.ones(1000, 1)), ended.append("long")),
        lambda: (has_begun.wait(), [short(weight) for _ in range(5)], ended.append("short")),
    ]
    with one_lane(), mock.patch.dict(ARITHMETIC, round=pause):
        together(calls)
    assert ended == ["short", "long"]


def test_the_main_thread_runs_nobody_elses_ops():
    weight, seen = torch.ones(1, 1), set()
    note = Instruction("abs", (Slot(1),), (3,))
    steps = linear(0, weight, 2), note, linear(2, weight, 4)
    run = torch.no_grad()(Runner(Program((True, False), steps, (Slot(4),), 5, True)).__call__)

    def note_thread(caller):
        seen.add((caller, threading.current_thread() is threading.main_thread()))
        return 0

    others = [lambda: [run(weight, 2.0) for _ in range(30)]] * 3
    with mock.patch.dict(ARITHMETIC, abs=note_thread), congested():
        crowd = threading.Thread(target=together, args=[others])
        crowd.start()
        while crowd.is_alive():
            run(weight, 1.0)
    assert (1.0, False) in seen and (2.0, True) not in seen


def test_an_op_may_call_a_program_again():
    outer, weight = calling_back(), torch.ones(1, 1)
    inner = Runner(Program((True,), (linear(0, weight, 1),), (Slot(1),), 2, True))
    with one_lane(), mock.patch.dict(ARITHMETIC, round=lambda _: int(inner(weight)[0])):
        assert [future.result()[0].item() for future in together([outer] * 3)] == [1] * 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    call = torch.no_grad()(calling_back())
    with congested():
        time.sleep(0.05)
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(int(call()[0]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_a_process_ends_while_its_threads_wait():
    program = """
import threading, time, crowds
from ragged_compile.runner.program import ARITHMETIC
crowds.one_lane().__enter__()
ARITHMETIC["round"] = lambda _: time.sleep(1000)
for call in [crowds.calling_back()] * 4:
    threading.Thread(target=call, daemon=True).start()
time.sleep(0.5)
"""
    paths = os.pathsep.join(sys.path)
    subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"PYTHONPATH": paths},
        timeout=90,
        check=True,
    )
