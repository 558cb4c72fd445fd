"""The constants of an attention call. Every schema, default and matcher is derived from them.

To add one, append a field here, and honour it in `attention_reference` and in the C++ `Scoring`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

_SCHEMA_TYPES = {"float": "float", "float | None": "float?", "int | None": "int?", "bool": "bool"}


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How products of queries and keys become weights.

    ``softmax(where(mask, cap(scale * query @ key.mT) + bias, fill))``

    `causal` and `window` hold the structure of a mask, and remove keys whatever the fill. A mask
    that depends on the keys only says so by its shape, which has one query.
    """

    fill: float = -math.inf
    # The default is ``width ** -0.5``.
    scale: float | None = None
    # Removes the keys at later positions than the query.
    causal: bool = False
    dropout_p: float = 0.0
    # Whether a query with no score above ``-inf`` gives NaN, as softmax does, or zeros.
    nan_if_empty: bool = False
    # ``cap(x) = softcap * tanh(x / softcap)``
    softcap: float | None = None
    # Removes the keys that are more than this many positions from the query, on either side.
    window: int | None = None
    # Adds a score of 0 to each softmax, with no value. A bias moves the others relative to it.
    sink: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        """The fields in their order, as keyword arguments for the attention ops."""
        return {name: getattr(self, name) for name in SETTINGS}


SETTINGS = tuple(field.name for field in fields(Scoring))
_DEFAULTS = Scoring().settings

# The settings as positional arguments of an opaque op, which is called with `settings.values()`.
SCORING_SCHEMA = ", ".join(f"{_SCHEMA_TYPES[str(f.type)]} {f.name}" for f in fields(Scoring))

# As keyword arguments of a public op. A schema cannot spell -inf, so None stands for it.
SCORING_KEYWORDS = ", ".join(
    f"float? {field.name}=None"
    if field.default == -math.inf
    else f"{_SCHEMA_TYPES[str(field.type)]} {field.name}={field.default}"
    for field in fields(Scoring)
)


def with_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """``Scoring(**settings).settings``, at less cost for each call of an op."""
    complete = _DEFAULTS | settings
    if len(complete) > len(_DEFAULTS):
        raise TypeError(f"attention has the settings {SETTINGS}, but got {tuple(settings)}")
    return complete


def named_settings(values: Sequence[Any]) -> dict[str, Any]:
    """The arguments that an op received for `SCORING_SCHEMA`, by name."""
    return dict(zip(SETTINGS, values, strict=True))


def without_none(arguments: dict[str, Any]) -> dict[str, Any]:
    """Leave out what a public op received as None, so that the record's default applies."""
    return {name: given for name, given in arguments.items() if given is not None}
