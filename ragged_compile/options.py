"""The one record behind ``options={...}``, keyword arguments and command-line flags."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

# In the order in which they run. Kept here so that listing them needs no torch.
PASS_NAMES = ("attention", "paging", "heads", "beams", "chains", "padding", "sharing", "linear")

CHOICES: dict[str, tuple[Any, ...]] = {
    "padding": ("exact", "ignore"),
    "freeze": (False, True),
    "merge": (True, False),
    "precision": ("full", "int8", "bfloat16", "int4"),
    "codegen": ("auto", "inductor", "aten"),
    "mode": (
        None,
        "default",
        "lite",
        "reduce-overhead",
        "max-autotune",
        "max-autotune-no-cudagraphs",
    ),
}


def is_strict() -> bool:
    """Whether a fault of ours raises, as in the project's own tests, or falls back."""
    return os.environ.get("RAGGED_COMPILE_STRICT") == "1"


def _listed(values: Iterable[Any]) -> str:
    return ", ".join(map(repr, values))


@dataclass(frozen=True)
class Options:
    padding: str = "exact"
    freeze: bool = False
    codegen: str = "auto"
    skip_passes: tuple[str, ...] = ()
    inductor: Mapping[str, Any] = field(default_factory=dict)
    mode: str | None = None
    precision: str = "full"
    merge: bool = True

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> Options:
        values = dict(given or {})
        for name in values:
            if name not in OPTION_NAMES:
                raise ValueError(
                    f"Unknown option {name!r}. The valid options are {_listed(OPTION_NAMES)}. "
                    "Inductor's own options go inside inductor={...}."
                )
        skipped = values.get("skip_passes", ())
        if isinstance(skipped, Iterable):
            values["skip_passes"] = (skipped,) if isinstance(skipped, str) else tuple(skipped)
        return cls(**values)

    @property
    def may_use_runner(self) -> bool:
        """Inductor's own settings select it."""
        return self.codegen == "auto" and self.mode is None and not self.inductor

    @property
    def uses_cuda_graphs(self) -> bool:
        by_mode = self.mode in ("reduce-overhead", "max-autotune")
        return bool(self.inductor.get("triton.cudagraphs", by_mode))

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if not any(type(value) is type(choice) and value == choice for choice in choices):
                raise ValueError(f"{name} must be one of {_listed(choices)}, but got {value!r}.")
        names = self.skip_passes if isinstance(self.skip_passes, tuple) else (self.skip_passes,)
        for name in names:
            if name not in PASS_NAMES:
                raise ValueError(
                    f"skip_passes takes names among {_listed(PASS_NAMES)}, but got {name!r}."
                )
        if self.precision != "full" and not self.freeze:
            raise ValueError(
                f'precision="{self.precision}" keeps a copy of each weight in that type, so it '
                "needs freeze=True."
            )
        if self.precision != "full" and "linear" in names:
            raise ValueError(
                f'precision="{self.precision}" needs the pass "linear", which is skipped.'
            )
        if not isinstance(self.inductor, Mapping):
            raise TypeError(
                f"inductor must be a dict of Inductor's options, but got {self.inductor!r}."
            )
        if self.inductor.get("freezing"):
            raise ValueError("Inductor's option 'freezing' is not supported: use freeze=True.")


OPTION_NAMES = tuple(option.name for option in fields(Options))
