"""Make wrapper subclasses whose null data pointer nothing can reach.

Torch gives a wrapper a storage of full size at address 0, which ``apply_``, DLPack and a dense
tensor that takes the storage over all read. Here the storage is empty and refuses to give its
address, as in https://github.com/pytorch/pytorch/pull/174772, and ``dense.data = wrapper`` raises.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

Subclass = TypeVar("Subclass", bound=Tensor)

# Setting .data asks one op for leave, and asks no subclass. This key brings that op here, and
# leaves dense tensors on their usual path.
_KEY = DispatchKeySet(DispatchKey.AutogradNestedTensor)
_LIBRARY = torch.library.Library("aten", "IMPL")


def new_wrapper(
    cls: type[Subclass], size: Sequence[int], *, zeros_keep_class: bool = False, **options: Any
) -> Subclass:
    """Make a tensor without data.

    Autograd fills in the gradient of an unused output with dense zeros, which a compiled backward
    rejects. For a tensor with the nested key it calls ``zeros_like``, which keeps the subclass.
    """
    keys = _KEY.add(DispatchKey.NestedTensor) if zeros_keep_class else _KEY
    wrapper = Tensor._make_wrapper_subclass(
        cls, size, storage_size=0, _extra_dispatch_keys=keys, **options
    )
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def refuse_as_data(cls: type) -> None:
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(tensor: Tensor, data: Tensor) -> bool:
        return (
            not isinstance(tensor, cls) and not isinstance(data, cls) and op.decompose(tensor, data)
        )

    _LIBRARY.impl(op, is_compatible, "AutogradNestedTensor")
