"""What the subclasses share: flattening, the op table, copies and the stored format.

Ops are handled in ``__torch_function__``, above autograd, as ordinary torch code on the inner
tensors, so no op needs a backward of its own. Dynamo records the torch call on the subclass, and
AOTAutograd then traces the handler.
"""

from __future__ import annotations

import copy
import hashlib
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ragged_compile._digest import source_digest
from ragged_compile._torch.patches import install
from ragged_compile._torch.patches.outer_sizes import hidden_from_calling_convention
from ragged_compile._torch.subclasses import (
    break_graph,
    has_data,
    never_traced,
    schemas,
    without_base,
    without_torch_function,
)
from ragged_compile._torch.versions import run_body
from ragged_compile.tensors.checks import reading_saved

FORMAT_VERSION = 1

# Called with the torch function, and then its arguments.
Handler = Callable[..., Any]

NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}

# ATen ops that touch no data. Those named is_* and sym_* need no entry.
METADATA_OPS = """
    size stride dim numel storage_offset element_size dense_dim sparse_dim get_device device dtype
    layout result_type requires_grad_ retain_grad retains_grad output_nr grad _version detach_
    _has_compatible_shallow_copy_type
""".split()

_STORED_CLASSES: dict[str, type[WrapperTensor]] = {}


class UnsupportedOp(NotImplementedError):
    """Raised with the reason alone; ``__torch_function__`` adds the op's name and the remedy."""


def function_name(func: Any) -> str:
    """Give ``torch.sum``, ``Tensor.sum`` and ``aten.sum.default`` one name; so too a property."""
    name = func.__name__
    if name in ("__get__", "__set__"):
        return func.__self__.__name__ + ("" if name == "__get__" else "=")
    return name.partition(".")[0]


class WrapperTensor(Tensor):
    """A tensor that holds no data itself, and whose sizes follow from its inner tensors."""

    _inner: ClassVar[tuple[str, ...]]  # attributes that hold a tensor, or None
    _constants: ClassVar[tuple[str, ...]] = ()  # attributes that a graph is specialised to
    _remedy: ClassVar[str]  # what to do about an unsupported op
    _handlers: ClassVar[dict[Any, Handler]]
    _resolved: ClassVar[dict[Any, Handler]]

    size = hidden_from_calling_convention(Tensor.size)
    stride = hidden_from_calling_convention(Tensor.stride)

    def __init_subclass__(cls) -> None:
        cls._handlers = dict(getattr(cls, "_handlers", {}))
        cls._resolved = {}
        _STORED_CLASSES.setdefault(cls.__name__, cls)
        install("each tensor class", cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """``__new__`` does the work, since its result may come from an autograd function."""

    @classmethod
    def _assemble(cls, *fields: Any) -> Self:
        """Build from the inner tensors and then the constants, with no checks."""
        raise NotImplementedError

    def _trimmed(self) -> Self:
        """Return the same contents, without those of other tensors that share the inner ones."""
        return self

    def _to_stored(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _from_stored(cls, **fields: Any) -> Self:
        raise NotImplementedError

    def _require_data(self, call: str) -> None:
        """Have Dynamo, which tries every method on a fake tensor, leave this call to eager."""
        if not (has_data(self._fields()[0]) or self.is_meta):
            break_graph(f"{type(self).__name__}.{call} returns the tensor's contents to Python")

    def _fields(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self._inner)

    def _map_inner(self, change: Callable[[Tensor], Tensor]) -> Self:
        constants = (getattr(self, name) for name in self._constants)
        return self._assemble(
            *(None if t is None else change(t) for t in self._fields()), *constants
        )

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        present = [name for name in self._inner if getattr(self, name) is not None]
        return present, (tuple(present), *(getattr(self, name) for name in self._constants))

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], constants: tuple[Any, ...], size: Any, stride: Any
    ) -> Self:
        # The size and stride are derived from the inner tensors. Torch equates the result's with
        # the outer symbols, and no size can be left over from the trace.
        tensors = (without_base(inner[name]) if name in inner else None for name in cls._inner)
        return cls._assemble(*tensors, *constants[1:])

    def _stable_hash_for_caching(self) -> str:
        """Key AOTAutograd's cache, whose graphs hold our handlers' traces."""
        return hashlib.sha256(f"{source_digest()}{_signature(self)}".encode()).hexdigest()

    @classmethod
    def _implements(cls, *names: Any) -> Callable[[Handler], Handler]:
        """Register a handler for built-in ops by name, or for Python functions themselves."""

        def register(handler: Handler) -> Handler:
            for name in names:
                for key in name.split() if isinstance(name, str) else [name]:
                    cls._handlers[key] = handler
            return handler

        return register

    @classmethod
    def _handler_for_family(cls, name: str) -> Handler | None:
        family = cls._handlers.get(WrapperTensor._handler_for_family)
        return None if family is None else family(name)

    @classmethod
    def _resolve(cls, func: Any) -> Handler:
        handler: Handler | None
        if inspect.isfunction(func):
            # Its body calls built-in ops, which come back here with their canonical arguments.
            handler = cls._handlers.get(func, _run_body)
        else:
            name = function_name(func)
            handler = cls._handlers.get(name) or cls._handler_for_family(name)
            if handler is None:
                is_metadata = name in METADATA_OPS or name.startswith(("is_", "_is_", "sym_"))
                handler = _run_on_wrapper if is_metadata or not schemas(name) else _refuse
        cls._resolved[func] = handler
        return handler

    @classmethod
    @never_traced
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handler = cls._resolved.get(func) or cls._resolve(func)
        if handler is _run_body:
            return run_body(func, types, args, kwargs or {})
        try:
            if not kwargs:
                return handler(func, *args)
            kwargs = {NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
            if kwargs.pop("out", None) is not None:
                raise UnsupportedOp("with out=")
            for first in ("input", "tensors"):
                if first in kwargs and not args:
                    args = (kwargs.pop(first),)
            return handler(func, *args, **kwargs)
        except UnsupportedOp as reason:
            what = f"{function_name(func)} {reason}".strip()
            message = f"{cls.__name__} does not support {what}. {cls._remedy}"
            raise NotImplementedError(message) from None

    @classmethod
    @never_traced
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Serve the few ops that autograd and torch's other C++ code call on a wrapper."""
        handler = cls._handlers.get(func)
        if handler is None:
            raise UnsupportedOp(f"(no handler for {func})")
        return handler(func, *args, **(kwargs or {}))

    def _alone(self) -> Self:
        """Trim, and leave any larger storage behind: torch saves and copies a storage whole."""
        detached: Any = self.detach()
        return detached._trimmed()._map_inner(_in_own_storage).requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return rebuild_tensor, (type(self).__name__, FORMAT_VERSION, self._alone()._to_stored())

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if not self.is_leaf:
            raise RuntimeError(f"only a leaf {type(self).__name__} can be deep-copied: detach it")
        twin = self._alone()._map_inner(lambda inner: copy.deepcopy(inner, memo))
        if self.requires_grad:
            twin.requires_grad_()
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    def pin_memory(self, *args: Any, **kwargs: Any) -> Self:
        return self._map_inner(lambda inner: inner.pin_memory(*args, **kwargs))

    def is_pinned(self, *args: Any, **kwargs: Any) -> bool:
        return self._fields()[0].is_pinned(*args, **kwargs)

    def share_memory_(self) -> Self:
        self._map_inner(lambda inner: inner.share_memory_())
        return self

    def is_shared(self) -> bool:
        return self._fields()[0].is_shared()


def _run_body(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in the table for "run this Python function's own body"."""


def _run_on_wrapper(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Read or set metadata. Anything that needs the data fails in ``__torch_dispatch__``."""
    with without_torch_function():
        return func(*args, **kwargs)


def _refuse(func: Any, *args: Any, **kwargs: Any) -> Any:
    raise UnsupportedOp


def _empty_storage(func: Any, x: WrapperTensor) -> Any:
    """A dense tensor could adopt the wrapper's own storage and grow it, still at address 0."""
    if has_data(x._fields()[0]):
        return torch.UntypedStorage(0, device=x.device)
    return _run_on_wrapper(func, x)


# These read or replace the wrapper's own memory, of which there is none.
WrapperTensor._handlers = dict.fromkeys(("data=", "data_ptr", "const_data_ptr", "apply_"), _refuse)
WrapperTensor._handlers |= {Tensor.__dlpack__: _refuse, "untyped_storage": _empty_storage}
install("the tensor classes", WrapperTensor)
install("scatters")


def _in_own_storage(inner: Tensor) -> Tensor:
    if not has_data(inner):
        return inner
    fills_it = inner.untyped_storage().nbytes() == inner.nbytes and 0 not in inner.stride()
    return inner if fills_it else inner.clone()


def _signature(tensor: Tensor) -> str:
    parts = [tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad]
    if isinstance(tensor, WrapperTensor):
        names, constants = tensor.__tensor_flatten__()
        inner = [_signature(getattr(tensor, name)) for name in names]
        return f"{type(tensor).__name__}{parts}{constants}{inner}"
    return f"{parts}{tensor.storage_offset()}{tensor.is_inference()}"


def rebuild_tensor(kind: str, version: int, fields: dict[str, Any]) -> WrapperTensor:
    """Check and rebuild a tensor that was pickled or saved."""
    if version != FORMAT_VERSION:
        raise ValueError(
            f"this {kind} was saved in format version {version}, but this release reads version "
            f"{FORMAT_VERSION}. Upgrade ragged_compile."
        )
    if kind not in ("VarLenTensor", "StringTensor", "CategoricalTensor"):
        raise ValueError(f"the file holds an unknown kind of tensor: {kind!r}")
    with reading_saved(kind):
        return _STORED_CLASSES[kind]._from_stored(**fields)


# Files name the function by the package, so that modules can move.
rebuild_tensor.__module__ = "ragged_compile.tensors"
