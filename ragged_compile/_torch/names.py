"""On a release of torch that the tests have not run on, look for each private name before its use.

The names are read from this package's own source, so that there is no list to keep up to date.
"""

from __future__ import annotations

import ast
import functools
import pkgutil
import warnings
from pathlib import Path

TESTED_VERSIONS = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")

ACCELERATION, TENSORS = "acceleration", "the tensor classes"
# The files that one feature alone needs. Both of those above need any other.
_FEATURES = {
    "patches/cat_tuples": TENSORS,
    "patches/collate": TENSORS,
    "patches/inner_sizes": TENSORS,
    "patches/null_storage": TENSORS,
    "patches/outer_sizes": TENSORS,
    "patches/chunk_loops": "chunk_loops",
    "patches/damaged_libraries": "damaged_libraries",
    "patches/graph_breaks": "graph_breaks",
    "patches/mask_branches": "mask_branches",
    "patches/minifier_import": "minifier_import",
}
_LOSSES = {
    ACCELERATION: "Models run as they are, in full precision and at their stock speed",
    TENSORS: "VarLenTensor, StringTensor, CategoricalTensor and PagedCache cannot be used",
    "chunk_loops": "A loop over chunks takes a graph for each length",
    "damaged_libraries": "A damaged library in Inductor's cache is not built again",
    "graph_breaks": "Reports leave out graph breaks",
    "mask_branches": "A branch on a mask breaks the graph",
    "minifier_import": "A start from stored graphs takes longer",
}


def private_names() -> dict[str, set[str]]:
    """By file. Each is a dotted name with a private part."""
    root, found = Path(__file__).parent, {}
    for path in root.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        bound = {"torch": "torch"}
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and not node.level and node.module:
                bound |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
            elif isinstance(node, ast.Import):
                bound |= {a.asname or a.name: a.name for a in node.names}
        chains = (ast.unparse(node).partition(".") for node in nodes if type(node) is ast.Attribute)
        names = {*bound.values(), *(f"{bound[a]}.{b}" for a, _, b in chains if a in bound)}
        found[path.relative_to(root).with_suffix("").as_posix()] = set(filter(_is_private, names))
    return found


def _is_private(name: str) -> bool:
    parts = name.split(".")
    is_torchs = parts[0] == "torch" and parts[1:3] != ["ops", "ragged"]
    is_private = "experimental" in parts or any(p[0] == "_" and p[:2] != "__" for p in parts)
    return is_torchs and is_private and all(map(str.isidentifier, parts))


def exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


@functools.cache
def _missing() -> dict[str, str]:
    """For each feature that lacks a name, one such name."""
    import torch

    if ".".join(torch.__version__.split(".")[:2]) in TESTED_VERSIONS:
        return {}
    return {
        _FEATURES.get(file, ACCELERATION): name
        for file, names in private_names().items()
        for name in sorted(names)
        if not exists(name)
    }


def why_off(feature: str) -> str | None:
    import torch

    name = _missing().get(feature) or (feature == TENSORS and _missing().get(ACCELERATION))
    if not name:
        return None
    return (
        f"torch {torch.__version__} lacks {name}, which ragged_compile uses. {_LOSSES[feature]}. "
        f"Upgrade ragged_compile, or install 'torch=={TESTED_VERSIONS[-1]}.*'."
    )


@functools.cache
def is_on(feature: str) -> bool:
    """Warns, once, if it is not."""
    if feature in _LOSSES and (reason := why_off(feature)):
        warnings.warn(reason, RuntimeWarning, stacklevel=2)
        return False
    return True
