"""The large constants, such as -1e9, with which programs mask their scores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch
from torch.fx import Node

from ragged_compile.aten import MATMULS, overloads

from . import calls, fake_value, first_fill, is_tensor, is_weight, same_sizes, shape

aten = torch.ops.aten

# A fill of this or less is surely meant as a mask.
WEAKEST_FILL = -1e3
# A score that is lowered this far gets no weight, beside any that is smaller than 1e7 in magnitude.
HIDING_FILL = -1e8

# What these give is a model's features, whatever went into them.
_MAKE_FEATURES = MATMULS | frozenset(
    overloads("""
        linear addmm einsum embedding conv1d layer_norm rms_norm softmax.int tanh sigmoid
        scaled_dot_product_attention
    """)
)
_MAKE_FILLS = frozenset(overloads("log log1p log2 log10 baddbmm"))
_SUMS = frozenset(overloads("add.Tensor sub.Tensor"))


def _behind(nodes: Iterable[Node], is_followed: Callable[[Node], bool]) -> Iterator[Node]:
    pending = list(filter(is_followed, nodes))
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        fresh = [n for n in node.all_input_nodes if n not in seen and is_followed(n)]
        seen.update(fresh)
        pending += fresh


def _lowest_in(node: Node) -> float:
    if node.op != "call_function" or node.target is aten.slice.Tensor:
        return 0
    return min(-abs(first_fill(given) or 0) for given in (node, *node.args))


def lowest_fill(terms: Iterable[Node]) -> float:
    """The largest constant that went into these biases, negated. For costs, never for legality."""
    return min(map(_lowest_in, _behind(terms, lambda node: True)), default=0)


def may_hold_a_fill(scores: Node) -> bool:
    """Whether a mask may have lowered these scores, so that they cannot be taken to be small."""

    def is_followed(node: Node) -> bool:
        is_float = is_tensor(node) and fake_value(node).is_floating_point()
        return is_float and not calls(node, _MAKE_FEATURES)

    def is_given_bias(node: Node) -> bool:
        """An input, other than features, which are added only to values of their own shape."""
        sums = [user for user in node.users if calls(user, _SUMS)]
        is_features = node is not scores and all(same_sizes(shape(n), shape(node)) for n in sums)
        return node.op == "placeholder" and not is_weight(node) and not is_features

    return any(
        _lowest_in(node) <= WEAKEST_FILL or calls(node, _MAKE_FILLS) or is_given_bias(node)
        for node in _behind([scores], is_followed)
    )
