"""The patches ``outer_sizes`` and ``inner_sizes``, each taken away in turn."""

import pytest
import torch
from torch._functorch._aot_autograd import graph_capture_wrappers, subclass_utils

from ragged_compile.tensors import VarLenTensor
from ragged_compile.tensors.wrapper import WrapperTensor


def survives_a_late_guard(training):
    def fn(x):
        return x * 2, x.sum(1)[1:]

    x = VarLenTensor.from_list([torch.ones(2, 4), torch.ones(1, 4)]).requires_grad_(training)
    try:
        found = torch.compile(fn, backend="aot_eager")(x)
        return [y.tolist() for y in found] == [y.tolist() for y in fn(x)]
    except (AssertionError, AttributeError, IndexError, RuntimeError):
        return False


@pytest.mark.parametrize("training", [False, True])
def test_both_patches_together_suffice(training):
    assert survives_a_late_guard(training)


def test_outer_sizes_are_miscounted_without_the_patch(monkeypatch):
    monkeypatch.delattr(WrapperTensor, "size")
    monkeypatch.delattr(WrapperTensor, "stride")
    assert not survives_a_late_guard(training=False), "torch now counts right: remove the patch"


@pytest.mark.skipif(torch.__version__ < "2.14", reason="earlier versions pass no inner sizes")
def test_inner_sizes_are_miscounted_without_the_patch(monkeypatch):
    stock = subclass_utils.create_subclass_metadata.__wrapped__
    monkeypatch.setattr(subclass_utils, "create_subclass_metadata", stock)
    for name in ("unwrap_tensor_subclasses", "remap_unwrapped_subclass_arg_indices"):
        monkeypatch.setattr(graph_capture_wrappers, name, getattr(subclass_utils, name))
    assert not survives_a_late_guard(training=True), "torch now counts right: remove the patch"
