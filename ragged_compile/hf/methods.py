"""The methods that an accelerated object gets in place of its own.

They are objects and not closures, so that a pickle or a deep copy gets methods bound to itself.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import Any

from torch import nn

from ragged_compile._torch import modules
from ragged_compile._torch.layers import forward_hooks_of

from ..api import compile_with
from ..options import Options
from . import outputs_used
from .generation import is_generating
from .outputs_used import Reader

# Where an object lists its methods. Other libraries wrap ``forward`` too, and may bury ours.
_LIST = "_ragged_methods"

# The module that a library call is about to run, and what that call reads of its output.
_reading: ContextVar[tuple[Any, Reader]] = ContextVar(
    "reading", default=(None, outputs_used.everything)
)


class Method:
    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.replaced = vars(owner).get(name)
        self.is_active = True

    def install(self) -> None:
        state = vars(self.owner)
        state[self.name] = self
        state[_LIST] = (*methods_of(self.owner), self)

    def stock(self) -> Callable[..., Any]:
        if self.replaced is not None:
            return self.replaced
        return getattr(type(self.owner), self.name).__get__(self.owner)

    @property
    def __signature__(self) -> inspect.Signature:
        """The libraries read it to decide which inputs to pass."""
        return inspect.signature(self.stock())

    @property
    def __code__(self) -> CodeType:
        """``torch.export`` reads it from every ``forward``."""
        return getattr(type(self.owner), self.name).__code__


def methods_of(owner: Any) -> tuple[Method, ...]:
    return vars(owner).get(_LIST, ())


def remove_methods(owner: Any) -> None:
    """One that is buried stays where it is, and passes its calls on."""
    state = vars(owner)
    for method in state.pop(_LIST, ()):
        if method.owner is owner:
            method.is_active = False
        if state.get(method.name) is method:
            del state[method.name]
            if method.replaced is not None:
                state[method.name] = method.replaced


class CompiledForward(Method):
    def __init__(self, module: nn.Module, options: Options, fullgraph: bool) -> None:
        super().__init__(module, "forward")
        self.options, self.fullgraph = options, fullgraph
        self.compiled: dict[Reader, Callable[..., Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "compiled": {}}

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if not self.is_active or modules.is_being_traced() or is_generating(self.owner):
            return self.stock()(*args, **inputs)
        module, reader = _reading.get()
        # A hook is a second reader of the output, and may keep the input.
        if module is not self.owner or forward_hooks_of(module):
            reader = outputs_used.everything
        if reader in outputs_used.TAKE_FEATURES:
            args = (dict(args[0]), *args[1:])
        if reader not in self.compiled:
            function = modules.with_own_graphs(reader)
            compiled = compile_with(function, self.options, fullgraph=self.fullgraph, isolated=True)
            self.compiled.setdefault(reader, compiled)
        with modules.room_for_graphs():
            return self.compiled[reader](self.stock(), *args, **inputs)


class Entry(Method):
    """A library's own call, which tells the compiled forward what it is going to read."""

    def reading(self, args: Any, keywords: Any) -> tuple[Any, Reader]:
        raise NotImplementedError

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        token = _reading.set(self.reading(args, keywords))
        try:
            return self.stock()(*args, **keywords)
        finally:
            _reading.reset(token)


class Encode(Entry):
    def reading(self, args: Any, keywords: Any) -> tuple[Any, Reader]:
        given = {**dict(zip(self.__signature__.parameters, args)), **keywords}
        wanted = given.get("output_value", "sentence_embedding")
        if wanted == "sentence_embedding":
            return self.owner, outputs_used.sentence_embedding
        if wanted == "token_embeddings":
            return self.owner, outputs_used.token_embeddings
        return self.owner, outputs_used.everything


class Predict(Entry):
    def reading(self, args: Any, keywords: Any) -> tuple[Any, Reader]:
        return self.owner, outputs_used.scores


class TokenStep(Entry):
    """The model step of a pipeline that reads logits at real tokens only."""

    def reading(self, args: Any, keywords: Any) -> tuple[Any, Reader]:
        return self.owner.model, outputs_used.token_logits
