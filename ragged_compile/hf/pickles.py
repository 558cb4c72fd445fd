"""The formats of a pickled model, and the one place where an older one is brought up to date.

A pickle names the classes of its overrides, in hf/methods.py and hf/generation/call.py. Version 1
has no number. It may also hold a KV cache, whose layers are `generation.cache.LazyLayer`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

FORMAT = 2


def override_state(state: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    version = state.get("format", 1)
    if version > FORMAT:
        raise ValueError(
            f"This model was pickled by a newer ragged_compile, in format {version}, and this one "
            f"reads up to format {FORMAT}. Upgrade it, or call hf.restore before pickling."
        )
    if version == 1:
        state = {"owner": state.get("model"), "programs": {}, **state}
    return {name: state[name] for name in names if name in state}


def cache_layer_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """From version 1, which held the pages and a table, to the state of a stock layer."""
    keys, values = (
        held[0][held[1]].transpose(1, 2).contiguous() if isinstance(held, tuple) else held
        for held in state["states"]
    )
    rest = {name: held for name, held in state.items() if name != "states"}
    return {**rest, "keys": keys, "values": values}
