"""Hand each call of a kernel to the core in another process, which may be another CPU's.

The two sides write 64-bit words: an op's name and its arguments, as in kernels/cpu/interface.h, and
then the results. As a pytest plugin it runs every test so, with the command in RAGGED_TEST_CORE.
"""

import os
import shlex
import struct
import subprocess

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

VARIABLE = "RAGGED_TEST_CORE"
KERNELS = "linear attention attention_with_stats attention_backward equal_rows norm rotary".split()
KERNELS += ["grouped_linear", "delta_step", "short_convolution", "dropout"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool, torch.int8]
DOTS = ["none", "vnni", "sdot", "i8mm"]
CONVERT = -9


def words(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def encoded(value):
    if value is None:
        return words(0)
    if isinstance(value, int | float):
        return words(1, value) if isinstance(value, int) else words(2) + struct.pack("<d", value)
    if isinstance(value, str):
        return words(3, len(value)) + value.encode()
    if isinstance(value, list | tuple):
        return words(4, len(value)) + b"".join(map(encoded, value))
    span = value.numel() and 1 + sum((n - 1) * step for n, step in zip(value.shape, value.stride()))
    memory = value.detach().as_strided((span,), (1,)).clone().view(torch.uint8).numpy().tobytes()
    kind = DTYPES.index(value.dtype) if value.dtype in DTYPES else len(DTYPES)
    return words(5, kind, value.dim(), *value.shape, *value.stride(), len(memory)) + memory


class Core(TorchDispatchMode):
    def __init__(self, command):
        super().__init__()
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.dot, self.calls = DOTS[self.read()[0]], 0

    def close(self):
        self.process.communicate()

    def read(self, count=1):
        return struct.unpack(f"<{count}q", self.process.stdout.read(8 * count))

    def write(self, message):
        self.process.stdin.write(message)
        self.process.stdin.flush()

    def read_tensor(self):
        kind, rank = self.read(2)
        shape, strides, (size,) = self.read(rank), self.read(rank), self.read()
        memory = bytearray(self.process.stdout.read(size)) or bytearray(8)
        return torch.frombuffer(memory, dtype=DTYPES[kind]).clone().as_strided(shape, strides)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        namespace, _, name = op.name().partition("::_")
        if namespace != "ragged" or name not in KERNELS or types:
            return op(*args, **kwargs or {})
        if name == "grouped_linear":  # whose ends may have a dtype that the pipe cannot name
            args = (*args[:2], args[2].long(), *args[3:])
        defaults = [formal.default_value for formal in op._schema.arguments[len(args) :]]
        self.write(encoded(f"_{name}")[8:] + encoded([*args, *defaults]))
        while (count := self.read()[0]) == CONVERT:
            dtype = DTYPES[self.read()[0]]
            self.write(encoded(self.read_tensor().to(dtype).contiguous()))
        if count <= 0:
            return getattr(torch.ops.ragged, f"_{name}_reference")(*args)
        self.calls += 1
        results = tuple(self.read_tensor() for _ in range(count))
        return results[0] if count == 1 else results


@pytest.fixture(scope="session")
def other_core():
    core = Core(shlex.split(os.environ[VARIABLE]))
    yield core
    core.close()
    assert core.calls, "no test reached a kernel"


@pytest.fixture(autouse=True)
def on_the_other_core(other_core):
    with other_core:
        yield
