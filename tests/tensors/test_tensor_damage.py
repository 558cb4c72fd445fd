"""A damaged file is refused, or loads as a tensor that is whole. It never crashes the process."""

import copy
import io
import random

import pytest
import torch
from damage import damaged

from ragged_compile import CategoricalTensor, PagedCache, StringTensor, VarLenTensor

WORDS = StringTensor.from_list(["x", "a", "é", None, "", "b"])
VALUES = torch.arange(12.0).view(6, 2)
SAMPLES = {
    "tight": VarLenTensor(VALUES, [0, 2, 2, 6], max_length=5),
    "holes": VarLenTensor(VALUES, [0, 3, 6], [1, 2]).transpose(1, 2),
    "strings": WORDS.view(2, 3).T,
    "categories": CategoricalTensor([[1, -1], [0, 1]], WORDS[1:3]),
    "cache": PagedCache.from_dense(VALUES.view(2, 1, 3, 2))[torch.tensor([1, 1, 0])],
}
REPLACEMENTS = [None, -1, 2**62, 0.5, "", "x", (), (7, 7), [], True, torch.tensor(3)]
TENSOR_EDITS = [
    lambda x: x[1:],
    lambda x: x[:-1],
    lambda x: x[:0],
    lambda x: x[None],
    lambda x: x.flip(0),
    lambda x: x.flatten(),
    lambda x: x.double(),
    lambda x: x.to(torch.int8),
    lambda x: x.bool(),
    lambda x: x + 99,
    lambda x: x - 99,
]


def read_all_of(x):
    for each in (x, copy.deepcopy(x)):
        (each.to_dense() if isinstance(each, PagedCache) else each).tolist()


def edited(value, chooser):
    """With one of its parts changed."""
    if isinstance(value, dict) and chooser.random() < 0.95:
        name = chooser.choice(list(value))
        others = {key: given for key, given in value.items() if key != name}
        return others if chooser.random() < 0.1 else value | {name: edited(value[name], chooser)}
    if isinstance(value, tuple) and value and chooser.random() < 0.9:
        at = chooser.randrange(len(value))
        return (*value[:at], edited(value[at], chooser), *value[at + 1 :])
    if type(value) is torch.Tensor and chooser.random() < 0.7:
        return chooser.choice(TENSOR_EDITS)(value)
    return chooser.choice(REPLACEMENTS)


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_fields_are_refused_by_name(name):
    rebuild, arguments = SAMPLES[name].__reduce_ex__(2)
    kind, refused = type(SAMPLES[name]).__name__, 0
    start = arguments.index(1) + 1  # after the format's version
    for seed in range(400):
        fields = edited(arguments[start:], random.Random(seed))
        if not isinstance(fields, tuple) or len(fields) != len(arguments) - start:
            continue
        try:
            loaded = rebuild(*arguments[:start], *fields)
        except ValueError as error:
            assert f"saved {kind} is damaged" in str(error), (seed, fields)
            refused += 1
        else:
            read_all_of(loaded)
    assert refused > 150


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_bytes_are_refused_or_load_whole(name):
    file, refused = io.BytesIO(), 0
    torch.save(SAMPLES[name], file)
    for seed in range(500):
        try:
            loaded = torch.load(io.BytesIO(damaged(file.getvalue(), seed)), weights_only=True)
        except Exception:
            refused += 1
        else:
            # Damage to the pickle's opcodes can leave a bare tuple, which never reaches our loader.
            read_all_of(SAMPLES[name] if type(loaded) is tuple else loaded)
    assert refused > 250
