"""A compile under threads and under Ctrl-C, and what counts towards the recompile limit."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from forcing import runner_forced
from torch import nn
from torch.testing import assert_close

import ragged_compile
from ragged_compile import cache, pipeline
from ragged_compile._torch import compiler
from ragged_compile.report import recording
from ragged_compile.testing import record_graphs


def small():
    return nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32)).requires_grad_(False)


@pytest.mark.parametrize("is_plain", [False, True])
def test_threads_that_wait_for_a_compile_use_its_graph(is_plain):
    model, x, start = small(), torch.randn(4, 9, 32), threading.Barrier(12)
    settings = {"fullgraph": True, "options": {"codegen": "aten"}}
    compiler = torch.compile if is_plain else ragged_compile.compile
    compiled = compiler(lambda x: model(x), **settings, **{"backend": "ragged"} if is_plain else {})
    with record_graphs() as log, ThreadPoolExecutor(12) as pool:
        for given in (x, x[:1]):
            for found in pool.map(lambda x: (start.wait(), compiled(x))[1], [given] * 12):
                assert_close(found, model(given))
    assert log.graphs == 2 and not log.fell_back


def test_other_threads_are_not_told_that_they_are_compiling(monkeypatch):
    seen = []

    def ask(editor):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(torch.compiler.is_compiling).result())

    monkeypatch.setattr(pipeline, "PASSES", (("linear", ask),))
    compiled = ragged_compile.compile(lambda x: x + torch.compiler.is_compiling(), codegen="aten")
    assert compiled(torch.zeros(2)).eq(1).all() and seen == [False]


def test_wrappers_with_other_options_each_have_a_limit_of_their_own():
    model, x = small(), torch.randn(4, 32)
    with torch._dynamo.config.patch(recompile_limit=2), record_graphs() as log:
        for skipped in ("heads", "beams", "chains"):
            compiled = ragged_compile.compile(model, codegen="aten", skip_passes=skipped)
            compiled(x), compiled(x[:1])
    assert log.graphs == 6 and not log.fell_back


def test_a_low_precision_holds_past_the_recompile_limit():
    model, x = small(), torch.randn(4, 32)
    compiled = ragged_compile.compile(model, codegen="aten", freeze=True, precision="int8")
    with torch._dynamo.config.patch(recompile_limit=1):
        assert_close(compiled(x)[:1], compiled(x[:1]))
    assert not torch.allclose(compiled(x[:1]), model(x[:1]), atol=1e-4)


def converted():
    try:
        raise KeyboardInterrupt
    finally:
        raise AssertionError("torch's clean-up found a broken state")


def cleared(then=None):
    try:
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait(5)
    except KeyboardInterrupt:
        pass
    if then:
        raise then


def failing():
    raise MemoryError("a passing shortage")


@pytest.mark.parametrize(
    ("trouble", "codegen"),
    [
        (converted, "auto"),
        (cleared, "auto"),
        (lambda: cleared(TypeError("bad argument")), "auto"),
        (failing, "auto"),
        (failing, "inductor"),
    ],
)
def test_no_graph_is_stored_that_a_failure_shaped(trouble, codegen, monkeypatch, request):
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    model, x = small(), torch.randn(4, 32)
    # Inductor's cache outlives the test.
    tag = torch.compiler.config.patch(cache_key_tag=os.urandom(8).hex())

    def ops_run():
        torch.compiler.reset()
        compiled = ragged_compile.compile(model, codegen=codegen)
        compiled(x)
        with torch.profiler.profile() as profile:
            assert_close(compiled(x), model(x))
        return {event.name for event in profile.events()}

    with tag, runner_forced(), cache.outcomes() as outcomes:
        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "PASSES", (("linear", lambda editor: trouble()),))
            if trouble is failing:
                assert "ragged::_linear" not in ops_run()
            else:
                with pytest.raises(KeyboardInterrupt):
                    ops_run()
        assert all(outcome.what == "not stored" for outcome in outcomes)
        assert "ragged::_linear" in ops_run()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_call_from_the_handler_of_an_interrupt_is_not_taken_for_interrupted(monkeypatch):
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    monkeypatch.setattr(pipeline, "PASSES", (("linear", lambda editor: failing()),))
    model, x = small(), torch.randn(4, 32)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert_close(ragged_compile.compile(model, codegen="aten")(x), model(x))


def test_int8_outlasts_a_failure_of_inductor(monkeypatch):
    def fail(module, inputs, settings, rewrite, key):
        rewrite()
        raise RuntimeError("no lowering")

    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    model, x, options = small(), torch.randn(4, 32), {"freeze": True, "precision": "int8"}
    expected = ragged_compile.compile(model, codegen="aten", **options)(x)
    monkeypatch.setattr(compiler, "compile_with_inductor", fail)
    with pytest.warns(UserWarning, match="Inductor could not compile"), recording() as report:
        assert_close(ragged_compile.compile(model, codegen="inductor", **options)(x), expected)
    assert report.fired("linear")


def test_no_graph_is_borrowed_from_before_a_reset():
    compiled = ragged_compile.compile(lambda x: x.sin(), codegen="aten")
    for _ in range(2):
        torch.compiler.reset()
        with record_graphs() as log:
            compiled(torch.ones(2))
        assert log.graphs == 1
