"""Keep a classifier's second training step from compiling again.

The first step with labels sets ``config.problem_type``, on whose old value, None, its graph would
be guarded. transformers sets it only if it is None, and goes on as if it had been set before, so
the same graph holds for the new value. Guards are built after the backend has run, from the values
that they find then, so the config gets its value now. No upstream issue was found.
"""

from __future__ import annotations

import os
import sys

from torch._dynamo.symbolic_convert import InstructionTranslator

_NAME = "problem_type"


def settle_problem_type() -> None:
    """For a backend to call once it has compiled a graph."""
    library = sys.modules.get("transformers.configuration_utils")
    if library is None:
        return
    output = InstructionTranslator.current_tx().output
    home = os.path.join(os.path.dirname(library.__file__ or ""), "")
    # Other code may act on the old value.
    for code in output.tracing_context.traced_code:
        if _NAME in (*code.co_names, *code.co_consts) and not code.co_filename.startswith(home):
            return
    for variable, stored in output.side_effects.store_attr_mutations.items():
        config, value = getattr(variable, "value", None), stored.get(_NAME)
        if isinstance(config, library.PreTrainedConfig) and value is not None:
            is_unset = vars(config).get(_NAME, "") is None
            if is_unset and value.is_python_constant():
                vars(config)[_NAME] = value.as_python_constant()
