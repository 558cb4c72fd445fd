import logging
import os

import guards
import pytest
import torch

# A pass that fails or adds a guard must fail the test, not fall back.
os.environ["RAGGED_COMPILE_STRICT"] = "1"
guards.check_every_pass()

# Given a handler on this log, such as pytest's, torch formats every graph that it compiles.
logging.getLogger("torch.__trace").addHandler = lambda handler: None


@pytest.fixture(autouse=True)
def fresh_compiler():
    """A graph cached by an earlier test would hide the pass under test."""
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def threads(request):
    """Run with this many threads: the kernels cut their work by that number."""
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)
