"""The build under faults. Most tests build a one-line library in place of the kernels."""

import mmap
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ragged_compile import ops
from ragged_compile.kernels import build, recipes

FORK = multiprocessing.get_context("fork")

CORE = """
#include "answer.h"
#define EXPORTED extern "C" [[gnu::visibility("default")]]
const void* no_ops[2];
EXPORTED const void* ragged_start() { return no_ops; }
EXPORTED void ragged_forget_prepacked() {}
EXPORTED void ragged_with_team() {}
EXPORTED int answer() { return ANSWER; }
"""


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """A new loader, cache and source. The compiler logs calls, and waits while `hold` exists."""
    (tmp_path / "core.cpp").write_text(CORE)
    (tmp_path / "answer.h").write_text("#define ANSWER 42")
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f"#!/bin/sh\necho >> {tmp_path}/calls\n"
        f"while [ -e {tmp_path}/hold ]; do sleep 0.05; done\n"
        f'exec {" ".join(recipes.compiler())} "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("RAGGED_COMPILE_KERNEL_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(recipes, "SOURCES", tmp_path)
    monkeypatch.setattr(recipes, "PREBUILT", tmp_path / "prebuilt")
    monkeypatch.setattr(build, "_loader", build._Loader())
    build._loader.bridge.loaded = SimpleNamespace(ragged_register=lambda *given: None)
    return tmp_path


def answer():
    """What a new process would load."""
    return build._Loader().core.load().answer()


def builds(sandbox):
    return len((sandbox / "calls").read_text())


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def in_child(run):
    def main():
        os.setpgid(0, 0)
        run()

    child = FORK.Process(target=main, daemon=True)
    child.start()
    return child


def succeeded(child):
    child.join(120)
    return child.exitcode == 0


def expect_answer():
    assert answer() == 42


def test_the_library_is_kept_until_its_source_changes(sandbox):
    assert (answer(), answer(), builds(sandbox)) == (42, 42, 1)
    (sandbox / "answer.h").write_text("#define ANSWER 43")
    assert answer() == 43


def test_threads_share_the_background_build(sandbox):
    ops.start_build()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: ops.kernels_available(), range(4)))
    assert builds(sandbox) == 1


def test_two_processes_build_once(sandbox):
    (sandbox / "hold").touch()
    children = [in_child(expect_answer) for _ in range(2)]
    wait_for(sandbox / "calls")
    (sandbox / "hold").unlink()
    assert all(map(succeeded, children))
    assert builds(sandbox) == 1


def test_a_killed_build_blocks_nothing_and_leaves_nothing(sandbox):
    (sandbox / "hold").touch()
    child = in_child(expect_answer)
    wait_for(sandbox / "calls")
    os.killpg(child.pid, signal.SIGKILL)
    child.join()
    (sandbox / "hold").unlink()
    assert list(sandbox.glob("cache/*/build_*"))
    assert answer() == 42
    assert not list(sandbox.glob("cache/*/build_*"))


def test_a_running_build_of_other_sources_is_left_alone(sandbox, monkeypatch):
    (sandbox / "hold").touch()
    child = in_child(expect_answer)
    wait_for(sandbox / "calls")
    monkeypatch.delenv("CXX")
    assert answer() == 42
    (sandbox / "hold").unlink()
    assert succeeded(child) and len(list(sandbox.glob("cache/*/*.so"))) == 2


def test_a_fork_during_the_build_can_load_it(sandbox):
    (sandbox / "hold").touch()
    ops.start_build()
    wait_for(sandbox / "calls")
    child = in_child(lambda: sys.exit(not ops.kernels_available()))
    (sandbox / "hold").unlink()
    assert succeeded(child) and ops.kernels_available()


@pytest.mark.parametrize("length", [0, 5000])
def test_a_damaged_library_is_rebuilt(sandbox, length):
    assert succeeded(in_child(expect_answer))
    (library,) = sandbox.glob("cache/*/*.so")
    library.write_bytes(library.read_bytes()[:length])
    assert (answer(), builds(sandbox)) == (42, 2)


def test_a_cache_that_cannot_be_written_is_left_alone(sandbox):
    (sandbox / "cache").write_text("not a folder")
    assert answer() == 42


def test_a_read_only_cache_still_serves_its_library(sandbox):
    assert answer() == 42
    (folder,) = sandbox.glob("cache/*")
    (folder / "lock").unlink(missing_ok=True)
    folder.chmod(0o555)
    try:
        assert (answer(), builds(sandbox), len(list(folder.iterdir()))) == (42, 1, 1)
    finally:
        folder.chmod(0o755)


def test_a_failed_build_warns_once_with_the_compilers_words(sandbox):
    (sandbox / "answer.h").write_text("#error too old")
    with pytest.warns(RuntimeWarning, match="(?s)Install a C.*too old") as caught:
        assert not ops.kernels_available() and not ops.kernels_available()
    assert len(caught) == 1


def test_a_bridge_that_fails_to_compile_warns_once_and_leaves_the_references(sandbox):
    (sandbox / "bridge.cpp").write_text("#error another torch")
    build._loader.bridge.loaded = None
    with pytest.warns(RuntimeWarning, match="(?s)plain PyTorch.*another torch") as caught:
        assert not ops.kernels_available() and not ops.kernels_available()
    assert len(caught) == 1


def prebuild(instruction_set=None):
    recipe = recipes.core(instruction_set or build.instruction_set())
    folder = recipe.folder_in(recipes.PREBUILT)
    folder.mkdir(parents=True)
    return recipes.build(recipe, folder)


def test_a_prebuilt_library_needs_no_compiler_and_fills_the_chosen_cache(sandbox, monkeypatch):
    library = prebuild()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert answer() == 42
    library.unlink()
    assert answer() == 42


@pytest.mark.parametrize("change", ["source", "flags", "cpu", "damage", "unloadable"])
def test_a_prebuilt_library_that_does_not_fit_is_passed_over(sandbox, monkeypatch, change):
    others = set(recipes.INSTRUCTION_SETS) - {build.instruction_set()}
    library = prebuild(min(others) if change == "cpu" else None)
    if change == "source":
        (sandbox / "answer.h").write_text("#define ANSWER 43")
    elif change == "flags":
        monkeypatch.setenv("RAGGED_COMPILE_CXXFLAGS", "-g1")
    elif change == "damage":
        library.write_bytes(library.read_bytes()[:5000])
    elif change == "unloadable":
        library.write_text("made for another system")
        library.rename(library.with_name(recipes._name_of(library)))
    assert (answer(), builds(sandbox)) == (43 if change == "source" else 42, 2)


def test_a_bridge_belongs_to_one_release_of_torch(tmp_path):
    def folder(version, commit):
        lines = f"__all__ = ['__version__']\n__version__ = '{version}'\ngit_version = '{commit}'\n"
        (tmp_path / "version.py").write_text(lines)
        return recipes.bridge(tmp_path).folder_in(tmp_path)

    assert folder("2.13.0+cpu", "a") == folder("2.13.0+cu130", "a") != folder("2.13.0+cpu", "b")
    assert folder("2.13.0", "a") != folder("2.13.1", "a")
    release = (torch.__version__.partition("+")[0], torch.version.git_version)
    assert recipes.torch_release(Path(torch.__file__).parent) == release


def test_a_default_cache_that_others_can_write_to_is_not_used(sandbox, monkeypatch):
    monkeypatch.delenv("RAGGED_COMPILE_KERNEL_DIR")
    monkeypatch.setenv("RAGGED_COMPILE_CACHE_DIR", str(sandbox / "root"))
    assert (answer(), answer(), builds(sandbox)) == (42, 42, 1)
    assert list(sandbox.glob("root/kernels/*/*.so"))
    (sandbox / "root").chmod(0o777)
    assert (answer(), builds(sandbox)) == (42, 2)


def test_without_a_compiler_the_references_run():
    script = """
import torch
from ragged_compile import ops
x = torch.randn(2, 2, 5, 8)
torch.testing.assert_close(ops.linear(x, [x[0, 0]], [None], frozen=True), x @ x[0, 0].t())
expected = torch.nn.functional.scaled_dot_product_attention(x, x, x)
torch.testing.assert_close(ops.dense_attention(x, x, x), expected)
ops.forget_prepacked_weights()
"""
    env = os.environ | {"CXX": "no-such-compiler", "RAGGED_COMPILE_CXXFLAGS": "-DNOT_PREBUILT"}
    result = subprocess.run(
        [sys.executable, "-W", "always", "-c", script], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("apt install g++") == 1


def run_both_ops(x, weight):
    y = ops.linear(x, [weight], [None], frozen=True)
    return ops.dense_attention(y, y, y)


def test_threads_may_call_the_kernels_at_once():
    inputs = [torch.randn(2, 2, 20 + 9 * i, 64) for i in range(16)]
    weight = torch.randn(64, 64) / 8
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: run_both_ops(x, weight), inputs))
    torch.testing.assert_close(outputs, [run_both_ops(x, weight) for x in inputs])


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_a_forked_worker_does_not_wait_for_its_parents_threads(threads):
    x, weight = torch.randn(2, 2, 100, 64), torch.randn(64, 64) / 8
    expected = float(run_both_ops(x, weight)[1, 1, 50, 3])

    def compare():
        assert float(run_both_ops(x, weight)[1, 1, 50, 3]) == pytest.approx(expected, abs=1e-5)

    assert succeeded(in_child(compare))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_ten_thousand_shapes():
    weight = torch.randn(32, 32) / 8

    def resident_megabytes_after(calls):
        for call in calls:
            first, second = 1 + call % 101, call // 101
            x = torch.randn(first + second, 32, requires_grad=call % 10 == 0)
            kept = weight if call % 2 else weight.clone()
            y = ops.linear(x, [kept], [None], activation="gelu", frozen=True).view(-1, 2, 16)
            offsets = torch.tensor([0, first, first + second])
            output = ops.attention(y, y, y, offsets, offsets)
            if x.requires_grad:
                output.sum().backward()
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20

    before = resident_megabytes_after(range(10_000, 10_200))
    assert resident_megabytes_after(range(10_000)) < before + 4
