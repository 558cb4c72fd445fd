"""For tracing one layer in place of many: which are alike, what they are given, and stand-ins."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ragged_compile._torch import tracing
from ragged_compile._torch.modules import BOOKKEEPING, children_of, shallow_copy
from ragged_compile.cache.fingerprints import is_plain
from ragged_compile.rewrite import Refusal

# Where a layer has this, it is the number that the cache is given.
NUMBER = "layer_idx"
_IN_A_PATH = re.compile(r"\.\d+\.")  # An adapter keeps the name of the module that it adapts.


def numbering_of(layers: nn.ModuleList) -> list[str]:
    """The names under which each layer holds its own index, and no other number."""
    entries = [[vars(module) for module in entry.modules()] for entry in layers]
    last = len(entries) - 1
    names = {n for held in entries[last] for n, x in held.items() if type(x) is int and x == last}
    found = [
        name
        for name in sorted(names)
        if all({held.get(name) for held in own} - {None} == {at} for at, own in enumerate(entries))
    ]
    is_other = NUMBER not in found and any(held.get(NUMBER) is not None for held in entries[last])
    return [] if is_other else found


def form_of(held: Any, numbering: Sequence[str], tensors: list[Tensor]) -> Hashable:
    """All of a value but its tensors' contents, and a layer's number. Collects those tensors."""
    if is_plain(held):
        return repr(_IN_A_PATH.sub("..", held) if type(held) is str else held)
    if isinstance(held, Tensor):
        place = next((at for at, known in enumerate(tensors) if known is held), len(tensors))
        tensors[place:place] = [held] * (place == len(tensors))
        layout = held.device, held.is_sparse or held.stride()
        return place, type(held), held.dtype, held.shape, layout, held.requires_grad
    if isinstance(held, nn.Module):
        state = {n: x for n, x in vars(held).items() if n not in BOOKKEEPING}
        state |= {name: type(state[name]) for name in numbering if name in state}
        state |= {n: x.__func__ for n, x in state.items() if getattr(x, "__self__", 0) is held}
        return id(type(held)), form_of(state, numbering, tensors)
    if isinstance(held, functools.partial):
        return form_of((held.func, held.args, held.keywords), numbering, tensors)
    if isinstance(held, dict | list | tuple | set):
        items = held.items() if isinstance(held, dict) else enumerate(held)
        return type(held), *((key, form_of(item, numbering, tensors)) for key, item in items)
    return id(held)


def check_numbers_are_unread(layers: Iterable[nn.Module], numbering: Sequence[str]) -> None:
    """For a backend to call, since `form_of` takes layers with other numbers for alike."""
    inner = {id(module) for layer in layers for module in layer.modules()}
    is_read = any(id(owner) in inner for owner in tracing.owners_asked_for(numbering))
    if is_read or any(map(_IN_A_PATH.search, tracing.strings_read())):
        raise Refusal("a layer computes with its number")


class Twin:
    """Shallow copies of the modules on the way to the layers, so that the model never changes."""

    def __init__(self, modules: Mapping[str, nn.Module], stubs: Mapping[str, Any]) -> None:
        """The copy at each of these paths gets the ``forward`` of its stub, unless that is None."""
        copies: dict[str, nn.Module] = {}
        for path, module in modules.items():
            if any(f"{wanted}.".startswith(f"{path}.") for wanted in stubs) or not path:
                copy = copies[path] = shallow_copy(module)
                vars(copy).pop("forward", None)
                vars(copy).update({"forward": stubs[path].forward} if stubs.get(path) else {})
                parent, _, name = path.rpartition(".")
                if path:
                    children_of(copies[parent])[name] = copy
        self.copies, self.model = copies, copies[""]
        self._states = [(vars(modules[at]), vars(c), vars(c).copy()) for at, c in copies.items()]

    def pass_on_changes(self) -> None:
        """Set on the model what a pass has set on its copy."""
        for original, state, before in self._states:
            for name, held in state.items():
                if before.get(name, before) is not held:
                    original[name] = before[name] = held


# Dynamo traces the functions below.


def are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    ours, theirs = flattened(first)[0], flattened(second)[0]
    return len(ours) == len(theirs) and all([x is y for x, y in zip(ours, theirs)])  # noqa: C419


def flattened(values: Sequence[Any]) -> tuple[list[Tensor], list[Any], str]:
    """The tensors, the numbers, which may be symbols, and a description of the rest."""
    tensors, numbers, form = [], [], ""
    for value in values:
        for leaf in value if type(value) is tuple else (value,):
            if isinstance(leaf, Tensor):
                tensors.append(leaf)
                form += f"{leaf.dtype} "
            elif leaf is None or isinstance(leaf, (bool, str)):
                form += f"{leaf!r} "
            elif isinstance(leaf, (int, float)):
                numbers.append(leaf)
                form += "number "
            else:
                raise TypeError("a layer takes or gives more than tensors, tuples and constants")
        form += "), " if type(value) is tuple else ", "
    return tensors, numbers, form


def swapped(tree: Any, old: list[Tensor], new: list[Tensor]) -> Any:
    if type(tree) is tuple:
        return tuple([swapped(item, old, new) for item in tree])
    for before, after in zip(old, new) if isinstance(tree, Tensor) else ():
        if before is tree:
            return after
    return tree
