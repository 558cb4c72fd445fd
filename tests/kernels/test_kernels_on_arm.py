"""The core, compiled for aarch64 and emulated. This shows that it is right, not that it is fast."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import emulated
import pytest
import torch
from filelock import FileLock

from ragged_compile import ops
from ragged_compile.kernels import recipes

COMPILER, EMULATOR, HERE = "aarch64-linux-gnu-g++", "qemu-aarch64", Path(__file__).parent
pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, (COMPILER, EMULATOR))),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
CPUS = {"cortex-a72": "none", "neoverse-n1": "sdot", "max": "i8mm"}
FILES = ["linear", "precision", "attention", "fused", "equal_rows", "dropout"]
# These are about torch's side of the bridge, its threads or its memory.
NOT_ARITHMETIC = "prepack or copy or copies or memory or opcheck or thread or profil or reference"


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """Built once for all the workers of a run."""
    folder = tmp_path_factory.getbasetemp()
    built = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "core_for_arm"
    flags = f"-std=c++20 -static -pthread -w {recipes.core('portable').flags} -I{recipes.SOURCES}"
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            command = [COMPILER, *shlex.split(flags), HERE / "standalone.cpp", "-o", built]
            subprocess.run(command, check=True)
    return str(built)


@pytest.mark.parametrize("cpu", CPUS)
def test_each_int8_tile_gives_the_exact_integer_sums(cpu, program):
    """With a peak of 127 in each group, nothing is rounded, here or there."""
    core = emulated.Core([EMULATOR, "-cpu", cpu, program])
    for rows in (*range(1, 14), 40):
        x = torch.randint(-63, 64, (rows, 192)).float()
        x[:, ::64], x[:, 1::64] = 127, 0
        weight = torch.randint(-127, 128, (37, 192), dtype=torch.int8)
        here = ops.linear(x, [weight], [None], frozen=True, precision="int8")
        with core:
            there = ops.linear(x, [weight], [None], frozen=True, precision="int8")
        assert torch.equal(there, here) and torch.equal(there, x @ weight.float().T)
    core.close()
    assert (core.dot, core.calls) == (CPUS[cpu], 14)


@pytest.mark.sampled(one_in=8)
@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("op", FILES)
def test_the_kernels_own_comparisons(op, cpu, program):
    tests = HERE.parent / "ops" / f"test_{op}_op.py"
    command = ["-m", "pytest", "-qx", "-p", "emulated", tests, "-k", f"not ({NOT_ARITHMETIC})"]
    settings = {emulated.VARIABLE: f"{EMULATOR} -cpu {cpu} {program}"}
    settings["PYTHONPATH"] = str(Path(emulated.__file__).parent)
    done = subprocess.run(
        [sys.executable, *command], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
