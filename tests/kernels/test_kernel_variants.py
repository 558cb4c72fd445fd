"""The kernels' and the runner's tests, in each other build that this CPU can run."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from ragged_compile.kernels import build, recipes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="names the x86 instruction sets"),
]

HERE = Path(__file__).parent
OPS = ("attention", "linear", "precision", "fused", "equal_rows", "dropout")
TESTS = [
    *(HERE.parent / "ops" / f"test_{op}_op.py" for op in OPS),
    HERE.parent / "runner" / "test_runner_execution.py",
    HERE.parent / "runner" / "test_recurrence.py",
    HERE.parent / "runner" / "test_invariance.py",
    f"{HERE.parent / 'runner' / 'test_merging.py'}::test_a_team_gives_the_bits_of_one_thread",
    f"{HERE / 'test_kernel_build.py'}::test_threads_may_call_the_kernels_at_once",
]
# The sets go from the newest to the oldest, and a CPU that has one has all that follow.
SETS = list(recipes.INSTRUCTION_SETS)
SETS = SETS[SETS.index(build.instruction_set()) :]
SANITIZERS = {
    "address": ("libasan.so", {"ASAN_OPTIONS": "detect_leaks=0"}),
    "thread": ("libtsan.so", {"TSAN_OPTIONS": "ignore_noninstrumented_modules=1 halt_on_error=1"}),
}


def run_tests(instruction_set, flags="", launcher=(), **env):
    capability = {"avx512_bf16": "avx512", "portable": "default"}.get(instruction_set)
    env["ATEN_CPU_CAPABILITY"] = capability or instruction_set
    if instruction_set == "avx512":
        flags += " -mno-avx512bf16"
    env |= {"RAGGED_COMPILE_CXXFLAGS": flags, "OMP_WAIT_POLICY": "passive"}
    command = [*launcher, sys.executable, "-m", "pytest", "-q", "-x", "--capture=sys", *TESTS]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[:6000]


def test_the_int8_tile_without_vnni():
    run_tests(SETS[0], "-DRAGGED_NO_VNNI")


def test_the_tiles_of_avx512_in_plain_vectors():
    run_tests("portable", f"-include {HERE / 'wide_lanes.h'} -mavx2")


@pytest.mark.parametrize("instruction_set", SETS[1:])
def test_an_older_instruction_set(instruction_set):
    run_tests(instruction_set)


@pytest.mark.parametrize("instruction_set", SETS)
@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_under_a_sanitizer(sanitizer, instruction_set):
    runtime, settings = SANITIZERS[sanitizer]
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (runtime, "libstdc++.so")
    ]
    # The sanitizers need a layout of memory that some kernels' random addresses break.
    launcher = ["setarch", "--addr-no-randomize", "env", f"LD_PRELOAD={' '.join(libraries)}"]
    flags = f"-fsanitize={sanitizer} -g1"
    run_tests(instruction_set, flags, launcher, CXX="g++", **settings)
