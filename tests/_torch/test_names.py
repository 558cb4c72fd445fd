"""A release of torch that lacks a private name costs a feature, and never an answer."""

import os
import subprocess
import sys

import pytest
import sampling
import torch
from versions import needs_torch

from ragged_compile._torch import names

HIDING = """
import importlib, os, pkgutil, sys, traceback, types, warnings
import torch, torch._dynamo, torch._inductor.compile_fx
from ragged_compile._torch import names

names.TESTED_VERSIONS = ("2.0",)
model, x = torch.nn.Linear(3, 2), torch.ones(4, 3)

def use_without(name):
    path, _, last = name.rpartition(".")
    owner, held = pkgutil.resolve_name(path), pkgutil.resolve_name(name)
    find = pkgutil.resolve_name
    def hiding(wanted):
        if f"{wanted}.".startswith(f"{name}."):
            raise AttributeError(wanted)
        return find(wanted)
    pkgutil.resolve_name = hiding
    # Torch needs most of its own names, so this one is really gone only while ours are imported.
    is_plain = type(owner) is types.ModuleType and not isinstance(held, types.ModuleType)
    names._missing()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if is_plain and not names.why_off(names.ACCELERATION) is None:
            delattr(owner, last)
        import ragged_compile.backend
        from ragged_compile import compile, hf
        if is_plain:
            setattr(owner, last, held)
        assert torch.allclose(compile(model, codegen="aten")(x), model(x))
        fast = hf.accelerate(torch.nn.Sequential(model), codegen="aten")
        assert torch.allclose(fast(x), model(x)) and hf.status(fast)
        try:
            ragged_compile.VarLenTensor
        except ImportError as error:
            assert name in str(error)
        else:
            assert not names.why_off(names.TENSORS)
    ours = [str(w.message) for w in caught if "which ragged_compile uses" in str(w.message)]
    assert len(ours) == len(set(ours)) and all(name in text for text in ours), ours
    assert ours or not names.why_off(names.ACCELERATION)

for name in sys.argv[1:]:
    if not os.fork():
        try:
            use_without(name)
        except BaseException:
            print(name, traceback.format_exc()[-1500:], flush=True)
        os._exit(0)
    os.wait()
"""
EVERY = sorted(set().union(*names.private_names().values()))


def test_the_names_are_found_in_the_source():
    assert {"torch._dynamo.convert_frame._compile", "torch._guards.Source"} <= set(EVERY)
    assert not names.exists("torch._dynamo.no_such_name") and not names.exists("torch._no_module")


@needs_torch("2.13", "lacks some, for which _torch/versions.py stands in")
def test_this_torch_has_every_name():
    assert torch.__version__ and not [name for name in EVERY if not names.exists(name)]


@needs_torch("2.13", "lacks some already")
@pytest.mark.parametrize("one_in", [25, pytest.param(1, marks=pytest.mark.slow)])
def test_each_name_may_be_missing(one_in):
    chosen = [name for at, name in enumerate(EVERY) if sampling.is_chosen(at, len(EVERY), one_in)]
    command, quiet = [sys.executable, "-c", HIDING, *chosen], os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=quiet)
    assert (done.returncode, done.stdout) == (0, ""), done.stdout + done.stderr
