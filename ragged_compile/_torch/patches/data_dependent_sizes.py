"""Allow ``nonzero`` in a graph that a backend makes.

Without ``fullgraph=True`` the shape environment refuses it, and Dynamo then runs the whole frame in
eager. The setting is fixed when Dynamo starts on a frame, so no config reaches it from a backend.
That is torch's design, and no upstream issue was found.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def data_dependent_sizes(fake_mode: Any) -> Iterator[None]:
    shape_env = fake_mode.shape_env
    settings = shape_env.settings
    shape_env.settings = dataclasses.replace(settings, allow_dynamic_output_shape_ops=True)
    try:
        yield
    finally:
        shape_env.settings = settings
