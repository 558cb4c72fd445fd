"""Private torch API that the custom ops and their build need."""

from __future__ import annotations

from pathlib import Path

import torch


def cache_root() -> Path:
    """Inductor's cache folder. Raises ``OSError`` if it cannot be made."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def uses_cxx11_abi() -> bool:
    return torch.compiled_with_cxx11_abi()


def storage_address(storage: torch.UntypedStorage) -> int:
    """The address of the C++ object behind ``storage``."""
    return storage._cdata
