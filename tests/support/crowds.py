"""Make calls from several threads meet, which a tiny model's calls would seldom do."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from ragged_compile import _machine
from ragged_compile.runner import Runner
from ragged_compile.runner.program import ARITHMETIC, Instruction, Program, Slot


def merged_calls():
    return torch.ops.ragged._count_merged()


def linear(x, weight, result):
    arguments = Slot(x), [weight], [None], "none", False, False, "full"
    return Instruction("ragged::_linear", arguments, (result,))


def calling_back():
    """A program that calls ``ARITHMETIC["round"]`` between two linear layers."""
    weight = torch.ones(1, 1)
    steps = linear(0, weight, 1), Instruction("round", (0.5,), (2,)), linear(1, weight, 3)
    runner = Runner(Program((True,), steps, (Slot(3),), 4, merges=True))
    return lambda: runner(weight)


@contextlib.contextmanager
def one_lane():
    with mock.patch.object(_machine, "count_cores", lambda: 1):
        yield


@contextlib.contextmanager
def congested(mode=torch.no_grad):
    """Another thread keeps the only lane busy, so that callers gather behind it."""
    is_over = threading.Event()

    def hold():
        block = calling_back()
        with mode():
            while not is_over.is_set():
                block()

    with one_lane(), mock.patch.dict(ARITHMETIC, round=lambda _: time.sleep(0.002) or 0):
        holders = [threading.Thread(target=hold) for _ in range(2)]
        try:
            for holder in holders:
                holder.start()
            yield
        finally:
            is_over.set()
            for holder in holders:
                holder.join()


def together(calls):
    """The futures of these calls, which have started at once and have all ended."""
    gate = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as pool:
        return [pool.submit(lambda call: (gate.wait(), call())[1], call) for call in calls]
