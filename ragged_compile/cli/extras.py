"""An optional package that is missing, as one line that says how to install it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .console import CommandError

# The extra that brings each package.
EXTRAS = {"transformers": "hf", "pygraphviz": "html", "pyarrow": "arrow", "numpy": "arrow"}


def _advice(package: str) -> str:
    if package not in EXTRAS:
        return f"pip install {package.replace('_', '-')}"
    return f"pip install 'ragged-compile[{EXTRAS[package]}]'"


def require(package: str, flag: str) -> None:
    """Fail before any slow work, also when it is the package's own import that fails."""
    try:
        importlib.import_module(package)
    except ImportError as error:
        reason = str(error).strip().partition("\n")[0]
        raise CommandError(f"{flag} needs {package} ({reason}): {_advice(package)}") from None


@contextmanager
def naming_missing_extras() -> Iterator[None]:
    """For a target that needs an extra, itself or through a function of ours."""
    try:
        yield
    except ImportError as error:
        cause: BaseException | None = error
        while isinstance(cause, ImportError):
            package = (cause.name or "").partition(".")[0]
            is_absent = isinstance(cause, ModuleNotFoundError) and not sys.modules.get(package)
            if is_absent and package in EXTRAS:
                raise CommandError(f"{package} is not installed: {_advice(package)}") from None
            cause = cause.__context__
        raise
