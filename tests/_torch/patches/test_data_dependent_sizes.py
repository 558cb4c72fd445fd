import pytest
import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import DynamicOutputShapeException

from ragged_compile._torch.patches.data_dependent_sizes import data_dependent_sizes


def test_a_backend_still_needs_it_for_nonzero():
    counts = []

    def backend(module, inputs):
        with detect_fake_mode(inputs) as mode:
            with pytest.raises(DynamicOutputShapeException):
                torch.ones(3).nonzero()
                pytest.fail("a backend may call nonzero now: remove the patch")
            with data_dependent_sizes(mode), mode.shape_env.ignore_fresh_unbacked_symbols():
                counts.append(torch.ones(3).nonzero().shape[0])
        return module.forward

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    assert isinstance(counts[0], torch.SymInt)
