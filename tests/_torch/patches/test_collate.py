from unittest import mock

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from ragged_compile.tensors import StringTensor


def test_a_worker_needs_the_patch_to_batch_a_wrapper(monkeypatch):
    batch = list(StringTensor.from_list(["a", "b"]))
    monkeypatch.setattr(torch.utils.data, "get_worker_info", lambda: "a worker")
    assert default_collate(batch).tolist() == ["a", "b"]

    with mock.patch.dict(
        default_collate_fn_map, {StringTensor: default_collate_fn_map[torch.Tensor]}
    ):
        try:
            kind = type(default_collate(batch))
        except RuntimeError:
            kind = None
    assert kind is not StringTensor, "torch now keeps the subclass: remove the patch"
