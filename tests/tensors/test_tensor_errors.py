"""Bad input gets an error that names the row, eager and compiled."""

import pyarrow as pa
import pytest
import torch
from torch import tensor
from varlen_cases import DEVICES

from ragged_compile.tensors import CategoricalTensor, StringTensor, VarLenTensor

VALUES = torch.arange(6.0)
X = VarLenTensor(VALUES, [0, 2, 2, 6])
TEXT = tensor(list("aéb".encode()), dtype=torch.uint8)


def build(offsets, lengths=None):
    return VarLenTensor(VALUES.to(offsets.device), offsets, lengths, max_length=4).sum(1)


def build_and_ignore(offsets):
    return VarLenTensor(VALUES.to(offsets.device), offsets, max_length=6).values() + 1


def window(starts, lengths):
    return VarLenTensor.from_narrow(VALUES.view(2, 3).to(starts.device), starts, lengths).sum()


def unpad(lengths):
    return VarLenTensor.from_padded(VALUES.view(2, 3).to(lengths.device), lengths=lengths).sum()


def text(data, offsets):
    return StringTensor(data, offsets)


def add(x, y):
    return x + y


CASES = {
    "row 1: offsets decrease from 4 to 2": (build, tensor([0, 4, 2])),
    "row 0: offsets start at -1": (build, tensor([-1, 2, 4])),
    "row 1: offsets run to 9, past the end": (build_and_ignore, tensor([0, 4, 9])),
    "row 1: the length is -1": (build, tensor([0, 2, 6]), tensor([1, -1])),
    "row 0: a length of 3 from 0 runs past offset 2": (build, tensor([0, 2, 6]), tensor([3, 1])),
    "row 1: the length is 5, which exceeds max_length=4": (build, tensor([0, 1, 6])),
    "row 1: a length of 2 from 2 runs past the width": (window, tensor([0, 2]), tensor([3, 2])),
    "row 0: a length of 4 from 0 runs past the width": (unpad, tensor([4, 2])),
    "row 1: the operands disagree in length, 0 against 1": (
        add,
        X,
        VarLenTensor(VALUES, [0, 2, 3, 6]),
    ),
    "row 2: the operands disagree in length, 4 against 2": (
        add,
        X,
        VarLenTensor(VALUES[:4], [0, 2, 2, 4]),
    ),
    "row 1: position 0 is out of range": (lambda x: x[:, 0], X),
    "row 3 is out of range for 3 rows": (lambda x, rows: x[rows], X, tensor([0, 3])),
    "row 1: invalid UTF-8": (text, TEXT, tensor([0, 1, 2, 4])),
    "row 0: offsets run to 5": (text, TEXT, tensor([0, 5])),
    r"row \(1, 0\): code 2 is outside": (
        lambda codes, words: CategoricalTensor(codes, words).to_strings(),
        tensor([[0, 1], [2, 0]]),
        StringTensor.from_list(["a", "b"]),
    ),
}


@pytest.mark.parametrize(
    "backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("message", CASES)
@pytest.mark.parametrize("device", DEVICES)
def test_bad_contents(message, backend, device):
    fn, *args = CASES[message]
    if backend is not None:
        fn = torch.compile(fn, backend=backend, fullgraph=True)
    with pytest.raises((ValueError, IndexError), match=message):
        fn(*(arg.to(device) for arg in args))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: VarLenTensor(VALUES, [0, 2], [1, 1]), "one more entry than lengths"),
        (lambda: VarLenTensor(VALUES, [0.0, 2.0]), "offsets must hold integers"),
        (lambda: VarLenTensor.from_list([torch.ones(1, 2), torch.ones(1, 3)]), "row 1: .* shape"),
        (lambda: VarLenTensor.from_list([[1], 2]), "row 1: expected a tensor or list"),
        (lambda: VarLenTensor.from_list([[1], ["a"]]), "row 1: "),
        (lambda: VarLenTensor.from_padded(VALUES.view(2, 3)), "exactly one of"),
        (lambda: VarLenTensor.from_arrow(pa.array([[1], None])), "row 1: it is null"),
        (lambda: VarLenTensor.from_arrow(pa.array([[1], [], [None]])), "row 2: it holds a null"),
        (lambda: X.to_padded(width=3), "row 2: a length of 4"),
        (lambda: X.to_padded(width=-1), "width must not be negative"),
        (lambda: VarLenTensor(VALUES, [0, 6], max_length=6.5), "max_length must be an int"),
        (lambda: VarLenTensor(X, [0, 3]), "values must be a dense tensor"),
        (lambda: VarLenTensor.from_list([X, X]), "row 0: expected a dense tensor"),
        (lambda: VarLenTensor.from_narrow(X, 0, 1), "expected a dense padded tensor"),
        (lambda: StringTensor.from_list(3), "expected a string or None, but got 3"),
        (lambda: CategoricalTensor(5, ["a"]), "^code 5 is outside"),
        (lambda: X + VALUES, "does not broadcast against 3 rows"),
        (lambda: X + X[1:], "have 3 and 2 rows"),
        (lambda: StringTensor.from_list([["a"], ["b", "c"]]), "row 1: expected a list of 1"),
        (lambda: StringTensor.from_list([["a", b"\xff"]]), r"row \(0, 1\): invalid UTF-8"),
        (lambda: StringTensor.from_list(["a"]).to(torch.float32), "cannot be cast"),
        (lambda: CategoricalTensor.from_list(["a", "z"], ["a"]), "row 1: 'z' is not in the"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("fft_fft", torch.fft.fft),
        ("sort along the ragged dimension", lambda x: x.sort(1)),
        ("sum along the batch dimension", lambda x: x.sum(0)),
        ("view from", lambda x: x.view(-1)),
        ("matmul where the result has two", lambda x: x[..., None] @ x[:, None]),
    ],
)
def test_an_unsupported_op_names_itself(name, call):
    for fn in (call, torch.compile(lambda x: call(x), backend="aot_eager")):
        with pytest.raises(RuntimeError, match=f"does not support {name}.*to_padded"):
            fn(X)


def test_strings_have_no_arithmetic():
    with pytest.raises(NotImplementedError, match=r"StringTensor does not support add.*tolist"):
        StringTensor.from_list(["a"]) + 1
