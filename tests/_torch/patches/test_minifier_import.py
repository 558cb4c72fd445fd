import sys

import pytest
import torch

import ragged_compile


def test_only_our_backend_goes_without_the_minifier(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._dynamo.repro.after_dynamo", None)
    ragged_compile.compile(torch.relu)
    try:
        torch._dynamo.optimize(lambda module, inputs: module)
    except ImportError:
        return
    pytest.fail("Dynamo does not import its minifier for each backend: remove the patch")


def test_the_minifier_can_still_be_switched_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._dynamo.repro.after_dynamo", None)
    with torch._dynamo.config.patch(repro_after="dynamo"), pytest.raises(ImportError):
        ragged_compile.compile(torch.relu)
