"""The patches that `import ragged_compile` makes."""

import importlib
import inspect
import io
import subprocess
import sys

import pytest
import torch

import ragged_compile
from ragged_compile._torch.patches.after_import import after_import


def test_actions_wait_for_the_import_and_leave_nothing_behind(tmp_path, monkeypatch):
    (tmp_path / "a_library.py").write_text("loaded = True")
    monkeypatch.syspath_prepend(tmp_path)
    finders, seen = list(sys.meta_path), []
    for _ in range(2):
        after_import("a_library", lambda module: seen.append(module.loaded))
    assert importlib.util.find_spec("a_library") and not seen
    importlib.import_module("a_library")
    del sys.modules["a_library"]
    assert seen == [True, True] and sys.meta_path == finders


def test_accelerate_alone_still_refuses_the_backends_name():
    from accelerate.utils import dataclasses

    scope = dict(vars(dataclasses))
    exec(inspect.getsource(dataclasses.DynamoBackend), scope)
    with pytest.raises(ValueError):
        scope["DynamoBackend"]("RAGGED")
        pytest.fail("accelerate takes the name now: remove the patch")
    assert dataclasses.DynamoBackend("RAGGED").value == "RAGGED"


def test_torch_alone_still_refuses_our_saved_tensors():
    saved, allowed = io.BytesIO(), torch.serialization.get_safe_globals()
    torch.save(ragged_compile.StringTensor.from_list(["a"]), saved)
    assert torch.load(io.BytesIO(saved.getvalue())).tolist() == ["a"]
    torch.serialization.clear_safe_globals()
    try:
        with pytest.raises(Exception, match="rebuild_tensor"):
            torch.load(io.BytesIO(saved.getvalue()))
            pytest.fail("torch loads our tensors by itself now: remove the patch")
    finally:
        torch.serialization.add_safe_globals(allowed)


CHANGES = """
import sentence_transformers, torch._inductor.scheduler
from torch._dynamo import convert_frame, eval_frame

def state():
    owners = [convert_frame, eval_frame, torch._inductor.scheduler.SchedulerNode]
    owners += [sentence_transformers.SentenceTransformer, sentence_transformers.CrossEncoder]
    return {(at, name): x for at, owner in enumerate(owners) for name, x in vars(owner).items()}

before = state()
import ragged_compile.hf, ragged_compile.testing
ragged_compile.compile
print([name for name, x in state().items() if before.get(name) is not x])
"""


@pytest.mark.slow
def test_importing_the_package_leaves_the_compiler_and_the_libraries_alone():
    printed = subprocess.run([sys.executable, "-c", CHANGES], capture_output=True, text=True)
    assert printed.stdout == "[]\n", printed.stdout + printed.stderr
