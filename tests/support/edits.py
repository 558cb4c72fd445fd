"""Things that a user does to a model between two calls. Each changes its results, and is undone.

An edit takes a `Parts` and gives a context manager. It is applied to a stock model and to ours.
"""

import contextlib
import copy
import sys
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize

FACTOR = 1.0
SETTINGS = {"shift": 0.0}


def bend(x):
    return x


class Probe(nn.Module):
    """Follows a linear layer, and reads one thing of each kind. As it starts, it changes little."""

    gain = 1.0

    def __init__(self, linear, config):
        super().__init__()
        self.linear, self.config = linear, config
        self.scale, self.terms, self.named = 1.0, [0.0], {"offset": 0.0}
        self.register_buffer("slope", torch.ones(linear.out_features))

    @property
    def strength(self):
        return 1.0

    def finish(self, x, power=1.0):
        return x * power

    def forward(self, x):
        x = bend(F.relu(self.linear(x))) * self.slope * self.scale * self.gain * self.strength
        x = x * FACTOR * getattr(self.config, "probe", 1.0) * (3 if self.training else 1)
        ramp = torch.arange(x.shape[-1]) / x.shape[-1]
        return self.finish(x + ramp * (sum(self.terms) + self.named["offset"] + SETTINGS["shift"]))


class Loud(Probe):
    def forward(self, x):
        return super().forward(x) * 3


class Parts(NamedTuple):
    parent: nn.Module
    name: str

    @property
    def probe(self):
        return getattr(self.parent, self.name)


def with_probes(model, suffix):
    """Put a `Probe` around each linear layer whose path ends so. Returns the last one's parts."""
    for path in [path for path, _ in model.named_modules() if path.endswith(suffix)]:
        inner = next(m for m in model.modules() if hasattr(m, "config"))
        model.set_submodule(path, Probe(model.get_submodule(path), inner.config).eval())
    return parts_of(model)


def parts_of(model):
    path = [path for path, module in model.named_modules() if isinstance(module, Probe)][-1]
    parent, _, name = path.rpartition(".")
    return Parts(model.get_submodule(parent), name)


@contextlib.contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def _undone(undo):
    try:
        yield
    finally:
        undo()


def _appended(parts):
    parts.probe.terms.append(2.0)
    return _undone(parts.probe.terms.pop)


def _scaled_in_place(parts):
    weight = parts.probe.linear.weight
    with torch.no_grad():
        weight.mul_(4)
    return _undone(lambda: weight.detach().div_(4))


class _Tripled(nn.Module):
    def forward(self, weight):
        return weight * 3


def _parametrized(parts):
    linear = parts.probe.linear
    parametrize.register_parametrization(linear, "weight", _Tripled())
    return _undone(lambda: parametrize.remove_parametrizations(linear, "weight", False))


def _other_linear(parts):
    other = copy.deepcopy(parts.probe.linear)
    other.weight.data *= -2
    return setting(parts.probe, "linear", other)


def _on_probes(module, inputs, output):
    return output * 3 if isinstance(module, Probe) else None


def _tripling(function):
    return lambda *given: function(*given) * 3


def _relu_of(x, inplace=False):
    return x.clamp(min=0) * 3


_HERE = sys.modules[__name__]
EDITS = {
    "forward hook": lambda p: p.probe.linear.register_forward_hook(lambda _, x, y: y * 3),
    "pre-hook": lambda p: p.probe.register_forward_pre_hook(lambda _, x: x[0] * 3),
    "hook with keywords": lambda p: p.probe.register_forward_hook(
        lambda _, x, named, y: y * 3, with_kwargs=True
    ),
    "hook on every module": lambda p: every_module.register_module_forward_hook(_on_probes),
    "class's forward": lambda p: mock.patch.object(Probe, "forward", _tripling(Probe.forward)),
    "class's method": lambda p: mock.patch.object(Probe, "finish", _tripling(Probe.finish)),
    "class's property": lambda p: mock.patch.object(Probe, "strength", property(lambda _: 3.0)),
    "class's constant": lambda p: mock.patch.object(Probe, "gain", 3.0),
    "class's call": lambda p: mock.patch.object(
        Probe, "__call__", lambda self, x: self.forward(x) * 3
    ),
    "torch's class": lambda p: mock.patch.object(
        nn.Linear, "forward", lambda self, x: F.linear(x, self.weight, self.bias) * 1.5
    ),
    "method's code": lambda p: setting(Probe.finish, "__code__", (lambda _, x, y: x * 3).__code__),
    "method's default": lambda p: setting(Probe.finish, "__defaults__", (3.0,)),
    "instance's forward": lambda p: mock.patch.object(
        p.probe, "forward", _tripling(p.probe.forward)
    ),
    "instance's method": lambda p: mock.patch.object(p.probe, "finish", lambda x: x * 3),
    "instance's class": lambda p: setting(p.probe, "__class__", Loud),
    "global number": lambda p: mock.patch.object(_HERE, "FACTOR", 3.0),
    "global function": lambda p: mock.patch.object(_HERE, "bend", lambda x: x * 3),
    "global dict": lambda p: mock.patch.dict(SETTINGS, shift=2.0),
    "torch's function": lambda p: mock.patch.object(F, "relu", _relu_of),
    "module": _other_linear,
    "parameter": lambda p: setting(
        p.probe.linear, "weight", nn.Parameter(p.probe.linear.weight * 3)
    ),
    "parameter's data": lambda p: setting(
        p.probe.linear.weight, "data", p.probe.linear.weight.data * 3
    ),
    "parameter in place": _scaled_in_place,
    "parametrization": _parametrized,
    "buffer": lambda p: setting(p.probe, "slope", p.probe.slope * 3),
    "attribute": lambda p: setting(p.probe, "scale", 3.0),
    "list": _appended,
    "dict": lambda p: mock.patch.dict(p.probe.named, offset=2.0),
    "config": lambda p: mock.patch.object(p.probe.config, "probe", 3.0, create=True),
    "training mode": lambda p: setting(p.probe, "training", True),
}
# These change a weight's values where it lies, which `freeze=True` promises not to do.
OF_FROZEN_WEIGHTS = {"parameter's data", "parameter in place"}
