"""Every method and property of ``Tensor``, and every way to its memory, works or raises.

The sweep runs as a script, so that a crash fails a test.
"""

import contextlib
import copy
import pickle
import subprocess
import sys
import warnings

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.dlpack import to_dlpack

from ragged_compile.tensors import CategoricalTensor, StringTensor, VarLenTensor

MAKERS = [
    lambda: VarLenTensor.from_list([[1.0, 2.0], [3.0]]),
    lambda: VarLenTensor(torch.tensor([1, 9, 0]), [0, 2, 3], [1, 1]),
    lambda: StringTensor.from_list([["a", None], ["bc", "d"]]),
    lambda: CategoricalTensor.from_list(["a", "b"]),
]

# These take raw addresses or remake the Python object, and so crash on dense tensors too.
UNSAFE = {"__class__", "__new__", "__init_subclass__", "_cdata"}


def dense_like(x):
    return torch.ones(x.shape, dtype=x.dtype)


def set_data(x):
    dense = dense_like(x)
    dense.data = x
    return dense


def on_its_storage(x):
    return torch.ones(0, dtype=x.dtype).set_(x.untyped_storage(), 0, x.shape, x.stride())


def in_inference_mode(x):
    with torch.inference_mode():
        return set_data(x)


# A dense result of any of these could only be memory that is not the tensor's.
EXPORTS = {
    "data": set_data,
    "data in inference mode": in_inference_mode,
    "set_": lambda x: dense_like(x).set_(x),
    "from_dlpack": torch.from_dlpack,
    "to_dlpack": lambda x: torch.from_dlpack(to_dlpack(x)),
    "versioned DLPack": lambda x: torch.from_dlpack(x.__dlpack__(max_version=(1, 0))),
    "copied DLPack": lambda x: torch.from_dlpack(x, copy=True),
    "np.from_dlpack": np.from_dlpack,
    "np.asarray": np.asarray,
    "np.array": np.array,
    "memoryview": memoryview,
    "frombuffer": lambda x: torch.frombuffer(x, dtype=x.dtype),
    "as_tensor": torch.as_tensor,
    "as_tensor with a dtype": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "asarray": torch.asarray,
    "copied asarray": lambda x: torch.asarray(x, copy=True),
    "tensor": torch.tensor,
    "listed": lambda x: torch.tensor([x, x]),
    "Tensor": Tensor,
    "Parameter": torch.nn.Parameter,
    "as_subclass": lambda x: x.as_subclass(Tensor),
    "_make_subclass": lambda x: Tensor._make_subclass(Tensor, x),
}


def argument_lists(x):
    dense = dense_like(x)
    return [(), (0,), (0, 1), (abs,), (x,), (dense,), (dense, max), (x.shape,), (x.dtype,)]


def calls(make):
    """Yield each name with a function and its arguments, on tensors that are new for that name."""
    for name in sorted({*dir(Tensor), *dir(make())} - UNSAFE):
        yield name, getattr, (make(), name)
        if hasattr(type(getattr(Tensor, name, None)), "__set__"):
            for value in (make(), dense_like(make()), None, True):
                yield name, setattr, (make(), name, value)
            yield name, setattr, (dense_like(make()), name, make())
        elif callable(method := getattr(Tensor, name, None)):
            x = make()
            for args in argument_lists(x):
                yield name, getattr(type(x), name), (x, *args)
            yield name, method, (x,)
            for args in [(x,), (0, x), (x, x), (x, max)]:
                yield name, method, (dense_like(x), *args)
    yield "set_", on_its_storage, (make(),)
    for use in (torch.UntypedStorage.tolist, copy.deepcopy, pickle.dumps, lambda s: s.fill_(1)):
        yield "storage", use, (make().untyped_storage(),)


def attempt(call, *args):
    with contextlib.suppress(Exception):
        return call(*args)


def read(value):
    for leaf in tree_leaves(value):
        assert not isinstance(leaf, np.ndarray) or leaf.dtype == object or leaf.size == 0
        if type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_meta:
            assert leaf.numel() == 0 or leaf.data_ptr() != 0
        if isinstance(leaf, Tensor):
            attempt(Tensor.clone, leaf)


def sweep():
    warnings.simplefilter("ignore")
    for make in MAKERS:
        kind = type(make())
        for name, export in EXPORTS.items():
            print(kind.__name__, name, flush=True)
            result = attempt(export, make())
            assert result is None or (type(result), result.tolist()) == (kind, make().tolist())
        for name, call, args in calls(make):
            print(kind.__name__, name, flush=True)
            if (result := attempt(lambda call, args: [call(*args), args], call, args)) is not None:
                read(result)
    print("finished")


def test_everything_works_or_raises():
    result = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert result.stdout.splitlines()[-1:] == ["finished"], result.stderr


if __name__ == "__main__":
    sweep()
