"""Have Dynamo find ``__torch_function__`` in a tuple of operands, as eager does.

Dynamo looks for objects that are not tensors in lists but not in tuples, so it traces
``torch.cat([cache, new])`` and fails on ``torch.cat((cache, new))``. No upstream issue was found.
"""

from __future__ import annotations

from typing import Any


def find_in_tuples(kind: type) -> None:
    """Apply the patch for objects of this type. Nothing changes for any other."""
    from torch._dynamo.variables import TupleVariable, torch_function

    flatten = torch_function._flatten_vts

    def is_of_kind(variable: Any) -> bool:
        if not variable.is_realized():
            return variable.peek_type() is kind
        return type(getattr(variable, "value", None)) is kind

    def flatten_tuples_too(variables: Any) -> Any:
        found = flatten(variables)
        tuples = [each for each in found if each.is_realized() and isinstance(each, TupleVariable)]
        return found + [item for each in tuples for item in each.items if is_of_kind(item)]

    torch_function._flatten_vts = flatten_tuples_too  # type: ignore[assignment]
