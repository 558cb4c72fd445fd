"""Every patch of torch or another library, and every workaround for one of their faults.

`PATCHES` lists those that outlast a call, by what first needs them. Each module gives its reason.
"""

from __future__ import annotations

import functools
import pkgutil
import threading
from typing import Any

from .. import names
from .after_import import after_import

# A name after "@" is a library's module. The patch waits until that is loaded, and is given it.
PATCHES = {
    "import": (
        "_torch.patches.safe_globals:allow_stored_tensors @ torch",
        "_torch.patches.accelerate_enum:allow_backend_name @ accelerate.utils.dataclasses",
    ),
    "the backend's name": (
        "_torch.patches.encoder_compile:exchange_compile @ sentence_transformers",
    ),
    # Any backend of ours. The two wrappers pass every other backend through.
    "backend": (
        "_torch.patches.frame_hook:wrap_compile",
        "_torch.patches.minifier_import:spare_minifier_import",
        "_torch.versions:mend_old_faults",
        "hf.quirks:allow_for_transformers @ transformers.utils.logging",
    ),
    # `ragged_compile.compile`. These too leave every other backend as it is.
    "compile": (
        "_torch.patches.captured_sizes:capture_sizes",
        "_torch.patches.chunk_loops:count_chunks",
        "_torch.patches.mask_branches:decide_mask_branches",
    ),
    "trace": ("_torch.patches.graph_order:keep_graphs_in_order",),
    "report": ("_torch.patches.graph_breaks:listen_for_breaks",),
    "Inductor": (
        "_torch.patches.damaged_libraries:rebuild_damaged_libraries",
        "_torch.patches.unknown_layouts:allow_unknown_layouts",
    ),
    "scatters": ("_torch.patches.read_after_write:keep_renames @ torch._inductor.scheduler",),
    # These are given a class, and change nothing for any other.
    "the tensor classes": (
        "_torch.patches.inner_sizes:hide_inner_sizes",
        "_torch.patches.null_storage:refuse_as_data",
    ),
    "each tensor class": ("_torch.patches.collate:collate_by_stacking",),
    "PagedCache": ("_torch.patches.cat_tuples:find_in_tuples",),
}

_installed: set[tuple[Any, ...]] = set()
_lock = threading.RLock()


def install(need: str, *arguments: Any) -> None:
    """Once for each need and its arguments."""
    if (need, *arguments) in _installed:
        return
    # Imports come first, since another thread may be waiting here from inside one.
    entries = [entry.partition(" @ ")[::2] for entry in PATCHES[need]]
    ready = [_find(name) for name, library in entries if not library and _is_possible(name)]
    with _lock:
        if (need, *arguments) in _installed:
            return
        for patch in ready:
            patch(*arguments)
        _installed.add((need, *arguments))
    for name, library in entries:
        if library:
            after_import(library, functools.partial(_apply, name))


def _is_possible(name: str) -> bool:
    return names.is_on(name.partition(":")[0].rpartition(".")[2])


def _find(name: str) -> Any:
    return pkgutil.resolve_name(f"ragged_compile.{name}")


def _apply(name: str, library: Any) -> None:
    _find(name)(library)
