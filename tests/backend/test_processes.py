"""What only a new process shows: the compile cache, and a machine with no compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import json, sys, warnings, torch
from torch._dynamo.utils import counters
from blocks import Block, every_padding
from ragged_compile import codegen
from ragged_compile.report import recording

def run(sources=None, **options):
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    if sources:
        codegen.source_digest = lambda: sources
    block, options = Block(), {"codegen": "inductor"} | options
    compiled = torch.compile(block, backend="ragged", dynamic=True, options=options)
    with torch.no_grad(), recording() as report:
        error = max((compiled(*c) - block(*c)).abs().max() for c in every_padding()[:2])
    assert error < 1e-5
    hit = counters["aot_autograd"]["autograd_cache_hit"] > 0
    return {"hit": hit, "remarks": report.fired("padding")}

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    runs = [run(**options) for options in json.loads(sys.argv[1])]
print(json.dumps([runs, [str(w.message) for w in caught if "ragged" in str(w.message)]]))
"""


def run_process(runs, **environment):
    environment["PYTHONPATH"] = str(Path(__file__).parents[1] / "support")
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, json.dumps(runs)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_the_cache_serves_only_the_same_sources_and_options(tmp_path):
    tag = {"TORCH_COMPILE_CACHE_KEY_TAG": f"{tmp_path}{os.getpid()}"}
    (first,), _ = run_process([{}], **tag)
    others = [{"freeze": True}, {"sources": "edited"}]
    (second, *rest), _ = run_process([{}, *others], **tag)
    assert not first["hit"] and second["hit"]
    assert first["remarks"] and first["remarks"] == second["remarks"]
    assert not any(run["hit"] for run in rest)


@pytest.mark.slow
def test_without_a_compiler_one_warning_says_what_to_install(tmp_path):
    empty = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "RAGGED_COMPILE_CXXFLAGS": "-DNOT_PREBUILT"}
    runs, (warning,) = run_process([{}, {"freeze": True}], CXX="no-such-compiler", **empty)
    assert "apt install g++" in warning
    assert all(run["remarks"] for run in runs)


@pytest.mark.slow
def test_a_damaged_cache_is_rebuilt(tmp_path):
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "RAGGED_COMPILE_STRICT": "0"}
    run_process([{}], **cache)
    libraries = list(tmp_path.glob("*/*.main.so"))
    for library in libraries:
        library.write_bytes(b"")
    (run,), warnings = run_process([{}], **cache)
    assert libraries and run["hit"] and run["remarks"] and not warnings
    for graph in (*tmp_path.glob("aotautograd/*/*"), *tmp_path.glob("fxgraph/*/*/*")):
        graph.write_text("damaged")
    (run,), warnings = run_process([{}], **cache)
    assert not run["hit"] and not warnings


@pytest.mark.slow
def test_a_cache_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(AssertionError, match=f"Not a directory: '{tmp_path}/file/cache'"):
        run_process([{}], TORCHINDUCTOR_CACHE_DIR=f"{tmp_path}/file/cache")
