import collections
import dataclasses
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch

from ragged_compile import StringTensor, VarLenTensor
from ragged_compile.testing.compare import Tolerance, first_difference, values_in

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(slots=True)
class Output:
    layers: list


def difference(actual, expected):
    found, wanted = (values_in(tree, "output", object_depth=2) for tree in (actual, expected))
    return first_difference(found, wanted, lambda dtype: Tolerance(0, 0))


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda x: Output([x]), "output.layers[0]"),
        (lambda x: Pair(None, x), "output[1]"),
        (lambda x: MappingProxyType({"a": x}), "output['a']"),
        (lambda x: collections.deque([x]), "output[0]"),
        (lambda x: SimpleNamespace(keys=x), "output.keys"),
        (lambda x: VarLenTensor.from_list([torch.ones(1), x]), "output[1]"),
        (lambda x: StringTensor.from_list([str(x)]), "output"),
        (lambda x: np.flip(x.numpy()), "output"),
        (lambda x: x.tolist(), "output[0]"),
    ],
)
def test_a_difference_is_found_in_any_container(wrap, path):
    ones, twos = torch.ones(2), torch.full((2,), 2.0)
    assert difference(wrap(ones), wrap(ones)) is None
    assert difference(wrap(ones), wrap(twos)).startswith(f"{path} differs from eager")


def test_a_plain_tuple_may_stand_for_a_named_one():
    assert difference(Pair(1, torch.ones(2)), (1, torch.ones(2))) is None
    assert difference((1,), (1, 2)) == "output[1] is missing"
