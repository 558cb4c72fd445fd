import io
import sys
import threading

import pytest
import torch
from hf_models import tiny

import ragged_compile
from ragged_compile import _progress


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.written = is_terminal, threading.Condition()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        with self.written:
            super().write(text)
            self.written.notify_all()

    def wait_for(self, text):
        with self.written:
            assert self.written.wait_for(lambda: text in self.getvalue(), timeout=60)


@pytest.fixture
def stderr(monkeypatch):
    def replace(*, is_terminal=False, patience=0):
        monkeypatch.delenv("RAGGED_COMPILE_QUIET")
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(_progress, "PATIENCE_SECONDS", patience)
        monkeypatch.setattr(sys, "stderr", Stream(is_terminal))
        return sys.stderr

    return replace


@pytest.mark.parametrize("route", ["compile", "backend"])
def test_a_log_gets_two_plain_lines_for_a_long_compile(stderr, monkeypatch, route):
    stream, model = stderr(), torch.nn.Linear(2, 2)
    monkeypatch.setattr(_progress, "step", lambda name: stream.wait_for("compiling"))
    if route == "compile":
        compiled = ragged_compile.compile(model, codegen="aten")
    else:
        compiled = torch.compile(model, backend="ragged", options={"codegen": "aten"})
    for _ in range(2):
        compiled(torch.ones(3, 2))
    start, end = stream.getvalue().splitlines()
    assert start.startswith("ragged_compile: compiling Linear") and "QUIET=1" in start
    assert end.startswith("ragged_compile: finished compiling Linear after")


def test_a_terminal_sees_each_step_and_a_failure(stderr):
    stream = stderr(is_terminal=True)
    with pytest.raises(KeyError), _progress.announcing("compiling f", "tracing"):
        stream.wait_for("\r\x1b[Kragged_compile: tracing, ")
        _progress.step("rewriting")
        stream.wait_for("\r\x1b[Kragged_compile: rewriting, ")
        raise KeyError
    assert "stopped compiling f after" in stream.getvalue()


def test_a_warm_up_is_one_notice_with_a_count(stderr, monkeypatch):
    stream, step = stderr(is_terminal=True), _progress.step
    model = ragged_compile.hf.accelerate(tiny("BertModel"), codegen="aten")
    monkeypatch.setattr(_progress, "step", lambda name: (step(name), stream.wait_for("call 1 of ")))
    ragged_compile.hf.warm_up(model)
    assert stream.getvalue().count("takes a while") == stream.getvalue().count("finished") == 1


def test_a_short_compile_says_nothing(stderr):
    stream = stderr(patience=600)
    with _progress.announcing("compiling f", "tracing"):
        pass
    assert stream.getvalue() == ""


def test_the_variable_turns_it_off(stderr, monkeypatch):
    stream, threads = stderr(), threading.active_count()
    monkeypatch.setenv("RAGGED_COMPILE_QUIET", "1")
    with _progress.announcing("compiling f", "tracing"):
        assert threading.active_count() <= threads
    assert stream.getvalue() == ""
