"""What the compiler must allow for in transformers, however a model of it is compiled."""

from __future__ import annotations

import logging
import os
import sys
from types import ModuleType

from torch import nn

from ragged_compile import _quirks
from ragged_compile._torch import tracing

_PROBLEM_TYPE = "problem_type"
REGISTRY = "_CAN_RECORD_REGISTRY"  # which outputs each class of model can return


def allow_for_transformers(_: ModuleType) -> None:
    _quirks.notices += filter(None, [getattr(logging.Logger, "warning_once", None)])
    # It adds this to nn.Module when it first initialises a model's weights.
    _quirks.idle_members.add("smart_apply")
    # A model's constructor memoises these on its class.
    for part in ("attn", "experts"):
        _quirks.idle_members.add(f"_can_set_{part}_implementation_cached_value")
    _quirks.registries.add(REGISTRY)
    _quirks.after_compile.append(_settle_problem_type)


def register_classes(model: nn.Module) -> None:
    """A constructor does this, but unpickling does not, and a graph reads the table."""
    library = sys.modules.get("transformers.modeling_utils")
    if (table := getattr(library, REGISTRY, None)) is not None:
        for module in model.modules():
            if isinstance(module, library.PreTrainedModel):  # type: ignore[union-attr]
                table.setdefault(str(type(module)), module._can_record_outputs)


def _settle_problem_type() -> None:
    """Keep a classifier's second training step from compiling again.

    The first step with labels sets ``config.problem_type``, on whose old value, None, its graph
    would be guarded. transformers goes on as if it had been set before, so the same graph holds for
    the new value. Guards expect what they find when they are built, so the config gets it now.
    """
    library = sys.modules.get("transformers.configuration_utils")
    if library is None:
        return
    home = os.path.join(os.path.dirname(library.__file__ or ""), "")
    # Other code may act on the old value.
    for code in tracing.traced_code():
        is_named = _PROBLEM_TYPE in (*code.co_names, *code.co_consts)
        if is_named and not code.co_filename.startswith(home):
            return
    for config, value in tracing.constants_assigned(_PROBLEM_TYPE):
        if (
            isinstance(config, library.PreTrainedConfig)
            and vars(config).get(_PROBLEM_TYPE, 0) is None
        ):
            vars(config)[_PROBLEM_TYPE] = value
