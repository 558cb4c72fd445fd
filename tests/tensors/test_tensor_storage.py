"""Copies, pickles, files and worker processes."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from varlen_cases import DEVICES

from ragged_compile.tensors import CategoricalTensor, StringTensor, VarLenTensor, rebuild_tensor

VERSION_1 = Path(__file__).with_name("tensors_v1.pt")


def samples():
    values = torch.arange(12.0).view(6, 2)
    words = StringTensor.from_list(["x", "a", "é", None, "", "b"])
    return {
        "tight": VarLenTensor(values, [0, 2, 2, 6], max_length=5).requires_grad_(),
        "holes": VarLenTensor(values, [0, 3, 6], [1, 2]).transpose(1, 2),
        "strings": words.view(2, 3).T,
        "categories": CategoricalTensor([[1, -1], [0, 1]], words[1:3]),
    }


def describe(x):
    holes = (x.offsets().tolist(), x.has_holes) if isinstance(x, VarLenTensor) else None
    return type(x), x.shape, x.stride(), x.dtype, x.requires_grad, x.tolist(), holes


def through_a_file(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", samples())
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, copy.copy, through_a_file, lambda x: pickle.loads(pickle.dumps(x))],
)
def test_round_trip(duplicate, name, device):
    x = samples()[name]
    x = x.detach().to(device).requires_grad_(x.requires_grad)
    assert describe(duplicate(x)) == describe(x)
    assert duplicate(x).device == x.device


def test_a_deep_copy_has_its_own_values():
    x = samples()["holes"]
    copy.deepcopy(x).zero_()
    assert describe(x) == describe(samples()["holes"])


@pytest.mark.parametrize("name", samples())
def test_to_moves_every_part(name):
    x = samples()[name]
    moved = x.to("meta")
    assert x.to("cpu") is x and moved.shape == x.shape and "meta" in repr(moved)
    assert all(getattr(moved, part).is_meta for part in moved.__tensor_flatten__()[0])


def test_workers():
    loader = DataLoader(list(samples().values()), batch_size=None, num_workers=1)
    assert list(map(describe, loader)) == list(map(describe, samples().values()))
    rows = [[1, 2], [], [3]]
    batches = DataLoader(rows, batch_size=2, num_workers=1, collate_fn=VarLenTensor.from_list)
    assert [batch.tolist() for batch in batches] == [rows[:2], rows[2:]]
    words = CategoricalTensor.from_list(["a", "b", None, "a"])
    batches = DataLoader(words, batch_size=3, num_workers=1)
    assert [batch.tolist() for batch in batches] == [["a", "b", None], ["a"]]


def test_version_1_still_loads():
    loaded = torch.load(VERSION_1, weights_only=True)
    assert list(map(describe, loaded.values())) == list(map(describe, samples().values()))


@pytest.mark.parametrize("imports", ["ragged_compile, torch", "torch, ragged_compile"])
def test_importing_the_package_is_enough_to_load(imports):
    code = f"import {imports}; print(torch.load({str(VERSION_1)!r})['categories'].tolist())"
    result = subprocess.run([sys.executable, "-X", "utf8", "-c", code], capture_output=True)
    assert result.stdout.decode().strip() == "[['é', None], ['a', 'é']]", result.stderr


def test_a_damaged_or_newer_file_is_refused():
    _, (kind, version, fields) = samples()["tight"].__reduce_ex__(2)
    with pytest.raises(ValueError, match="format version 2"):
        rebuild_tensor(kind, version + 1, fields)
    with pytest.raises(ValueError, match=r"dimensions, \(0, 0\), are not valid"):
        rebuild_tensor(kind, version, fields | {"dims": (0, 0)})
    with pytest.raises(ValueError, match="row 0: offsets run to 99"):
        rebuild_tensor(kind, version, fields | {"offsets": torch.tensor([0, 99])})
