"""Refuse to show a part of a gradient as if it were the whole.

A compiled graph is one step to autograd. If it returns a value and also computes another result
from it, the returned tensor never sees the gradient that comes through that other result.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.hooks import unserializable_hook

from .graphs import storages_in, tensors_in

_MESSAGE = (
    "ragged_compile: {} for a tensor that the compiled code returns and also uses to compute "
    "another of its results. The gradient through that other result stays inside the compiled "
    "graph, so the tensor would get only a part of its own. Make this call on the uncompiled "
    "model."
)


def outputs_behind(module: GraphModule) -> dict[int, list[int]]:
    """For each result of Dynamo's graph, by its place, the others that its gradient flows into."""
    returned: Any = module.graph.output_node().args[0]
    results = {at: _example(node) for at, node in enumerate(returned) if _needs_grad(node)}
    places = {id(result): at for at, result in results.items()}
    # By the fake value, which an op that works in place passes on.
    behind: dict[int, frozenset[int]] = {}
    for node in module.graph.nodes:
        if node.op.startswith("call") and any(map(_is_differentiable, _values(node))):
            given = [_example(read) for read in node.all_input_nodes]
            found = {at for x in given for at in (*behind.get(id(x), ()), places.get(id(x), -1))}
            behind[id(_example(node))] = behind.get(id(_example(node)), frozenset()) | found
    # Torch makes a view of another result again outside the graph, where autograd sees it.
    sources = {
        at: [n for n in behind.get(id(result), ()) if n >= 0 and not _shares(results[n], result)]
        for at, result in results.items()
    }
    return {at: found for at, found in sources.items() if found}


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _values(node: Node) -> Sequence[Any]:
    return example if isinstance(example := _example(node), tuple | list) else [example]


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _needs_grad(node: Any) -> bool:
    return _is_differentiable(_example(node)) and node.op != "placeholder"


def _shares(first: Tensor, second: Tensor) -> bool:
    is_dense = first.layout == second.layout == torch.strided
    return first is second or (is_dense and storages_in(first) == storages_in(second))


class _Watched(NamedTuple):
    tensor: weakref.ref[Tensor]
    # They outlive the tensor. With None, only `torch.autograd.grad` is watched for.
    hooks: Mapping[int, Callable[..., Any]] | None


class RefusingPartialGradients:
    """The error comes only if the other result does get a gradient."""

    def __init__(self, compiled: Callable[..., Any], behind: Mapping[int, Sequence[int]]) -> None:
        self.compiled, self.behind = compiled, behind

    def __call__(self, *inputs: Any) -> Any:
        results = list(self.compiled(*inputs))
        watch = functools.cache(lambda at: _watch(results[at]))
        for at, sources in self.behind.items():
            later, earlier = results[at], [n for n in sources if results[n].requires_grad]
            if later.requires_grad and earlier:
                check = functools.partial(_check, list(map(watch, earlier)))
                later.register_hook(unserializable_hook(check))
                # Op by op, no edge may lead autograd from the one result to the other.
                for apart in (
                    results[n] for n in earlier if results[n].grad_fn is not later.grad_fn
                ):
                    check = functools.partial(_check, [_Watched(weakref.ref(apart), None)])
                    apart.register_hook(unserializable_hook(check))
        return results


def _watch(tensor: Tensor) -> _Watched:
    tensor.register_hook(_check).remove()
    return _Watched(weakref.ref(tensor), tensor._backward_hooks)


def _check(watched: Sequence[_Watched], gradient: Tensor | None) -> None:
    wanted = set(map(id, _inputs_of_backward()))
    for reference, hooks in watched if gradient is not None else ():
        tensor = reference()
        if tensor is not None and id(tensor) in wanted:
            raise RuntimeError(_MESSAGE.format("a gradient was asked"))
        if hooks is not None and tensor is not None and tensor.retains_grad:
            raise RuntimeError(_MESSAGE.format("retain_grad() was called"))
        if hooks is not None and any(map(_reads_gradient, hooks.values())):
            raise RuntimeError(_MESSAGE.format("a hook was registered"))


def _reads_gradient(hook: Any) -> bool:
    """FSDP hooks every result, only to learn that the backward pass has begun."""
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return home != __name__ and not home.startswith("torch.distributed.")


def _inputs_of_backward() -> Iterator[Any]:
    """Those of ``torch.autograd.grad``, which on the CPU is among our callers."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code is torch.autograd.grad.__code__:
            yield from tensors_in(frame.f_locals["inputs"])
        frame = frame.f_back
