"""Private torch API that the custom ops and their build need."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch.autograd import forward_ad

BELOW_AUTOGRAD = torch._C._after_autograd_keyset
_BELOW_AUTOGRAD_BITS = BELOW_AUTOGRAD.raw_repr()
_CPU_BITS = torch.DispatchKeySet(torch.DispatchKey.CPU).raw_repr()
# What `scaled_dot_product_attention` runs on a CPU. These also give and take the log-sum-exp.
FUSED_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
FUSED_ATTENTION_BACKWARD = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
)
GROUPED_MM = torch._grouped_mm
# On CUDA, these take sequences of different lengths, end to end.
FLASH_ATTENTION = torch.ops.aten._flash_attention_forward.default
FLASH_ATTENTION_BACKWARD = torch.ops.aten._flash_attention_backward.default
EFFICIENT_ATTENTION = torch.ops.aten._efficient_attention_forward.default
EFFICIENT_ATTENTION_BACKWARD = torch.ops.aten._efficient_attention_backward.default


def stable_function(name: str) -> Any:
    """A function of torch's stable C API. The search covers the libraries that ``_C`` links to."""
    return getattr(ctypes.CDLL(torch._C.__file__), name)


def is_plain_cpu_call(keys: torch.DispatchKeySet) -> bool:
    """Whether nothing lies between autograd and the CPU's kernel, such as a mode or a transform."""
    return keys.raw_repr() & _BELOW_AUTOGRAD_BITS == _CPU_BITS


def schema_of(op: Any) -> Any:
    return op._schema


def is_in_dispatcher(op: Any) -> bool:
    return torch._C._dispatch_has_kernel(op.name())


def may_have_tangents() -> bool:
    """Whether forward-mode differentiation is under way."""
    return forward_ad._current_level >= 0


def is_under_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def dispatch_state() -> tuple[int, int, bool] | None:
    """What this thread's ops are dispatched by, or None if that includes a mode or a transform."""
    has_mode = torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
    if has_mode or is_under_func_transform() or torch._C._autograd._profiler_enabled():
        return None
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return keys[0].raw_repr(), keys[1].raw_repr(), torch.is_grad_enabled()


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def storage_address(storage: torch.UntypedStorage) -> int:
    """The address of the C++ object behind ``storage``."""
    return storage._cdata


def has_memory_to_itself(tensor: torch.Tensor) -> bool:
    """Whether no other tensor views its storage, which Python's object for that also holds."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2
