"""Shallow copies of a model in which some modules run other code.

The copies share the model's weights and submodules and last for one call. So the model itself never
changes, which keeps it safe to save, copy, edit or call from another thread.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ragged_compile._torch.layers import children_of, forward_hooks_of, shallow_copy


class Unsupported(Exception):
    """Why a call has to run the stock way."""


def shadow(root: nn.Module, forwards: Mapping[str, Callable[..., Any]]) -> Any:
    """Copy the modules at these paths and above them, and give the former these forwards."""
    copies = {"": _without_wrappers(root)}

    def copy_of(path: str) -> nn.Module:
        if path not in copies:
            parent, _, name = path.rpartition(".")
            children = children_of(copy_of(parent))
            copies[path] = children[name] = _without_wrappers(children[name])
        return copies[path]

    for path, forward in forwards.items():
        module = copy_of(path)
        # generate reads the signature to decide what to pass.
        forward = functools.partial(forward)
        forward.__wrapped__ = module.forward  # type: ignore[attr-defined]
        vars(module)["forward"] = forward
    return copies[""]


def _without_wrappers(module: nn.Module) -> nn.Module:
    copy = shallow_copy(module)
    for name in ("forward", "generate"):
        if _is_ours(vars(copy).get(name)):
            del vars(copy)[name]
    return copy


def _is_ours(function: Any) -> bool:
    """Whether it only speeds up the class's own method."""
    is_wrapper = type(function).__module__.startswith("ragged_compile.")
    return is_wrapper and getattr(function, "replaced", None) is None


def check_modules(modules: Mapping[str, nn.Module]) -> None:
    """Refuse a model that does more than its classes say, or that expects to see every call."""
    for path, module in modules.items():
        name = path or "the model"
        if module.training and _drops_out(module):
            raise Unsupported(f"{name} is in training mode, with dropout")
        if "forward" in vars(module) and not _is_ours(vars(module)["forward"]):
            raise Unsupported(f"the forward of {name} has been replaced")
        for hook in forward_hooks_of(module):
            # transformers leaves its own hooks in place, idle, after it has recorded outputs once.
            if not (getattr(hook, "__module__", None) or "").startswith("transformers."):
                raise Unsupported(f"{name} has a forward hook")


def _drops_out(module: nn.Module) -> bool:
    rates = [given for name, given in vars(module).items() if "drop" in name or name == "p"]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def path_of(modules: Mapping[str, nn.Module], wanted: nn.Module | None) -> str | None:
    return next((path for path, module in modules.items() if module is wanted), None)


def find_blocks(modules: Mapping[str, nn.Module], decoder: nn.Module) -> list[str]:
    """The paths of the decoder's layers: a list in which entry i uses layer i of the cache."""
    for stack in decoder.modules():
        if not isinstance(stack, nn.ModuleList) or len(stack) == 0:
            continue
        used = [
            {vars(module).get("layer_idx") for module in block.modules()} - {None}
            for block in stack
        ]
        if all(indices == {index} for index, indices in enumerate(used)):
            return [f"{path_of(modules, stack)}.{name}" for name in children_of(stack)]
    raise Unsupported("the decoder has no list of layers that each own one layer of the cache")
