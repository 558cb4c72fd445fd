"""Load the model and the examples that the user named."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from .console import CommandError

Example = tuple[Any, ...] | dict[str, Any]

_EXPECTED = "must return a model and a list of argument tuples, as in `return model, [(x, mask)]`"


@dataclass(frozen=True)
class Target:
    title: str
    model: Callable[..., Any]
    examples: list[Example]
    gives_logits: bool = False


def call(model: Callable[..., Any], example: Example) -> Any:
    return model(**example) if isinstance(example, dict) else model(*example)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise CommandError(f"there is no file {path}")
    # As for a script, its neighbours can be imported. Dynamo finds its globals in sys.modules.
    sys.path.insert(0, str(path.resolve().parent))
    name = path.stem.replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    if spec is None or spec.loader is None:
        raise CommandError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    if not all(name.split(".")):
        raise CommandError(f"{name!r} is not the name of a module")
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        # A missing import inside the user's module keeps its traceback.
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise CommandError(f"there is no module {name} (a file's name ends in .py)") from None


def _find_function(text: str) -> Callable[[], Any]:
    where, _, name = text.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise CommandError(f"expected file.py:function or module:function, but got {text!r}")
    is_file = where.endswith(".py") or os.sep in where or "/" in where
    module = _import_file(Path(where).expanduser()) if is_file else _import_module(where)
    function: Any = module
    for part in name.split("."):
        if not hasattr(function, part):
            found = inspect.getmembers(module, inspect.isfunction)
            own = [known for known, member in found if member.__module__ == module.__name__]
            listed = f"; it has {', '.join(own)}" if own else ""
            raise CommandError(f"{where} has no function {name}{listed}")
        function = getattr(function, part)
    if not callable(function) or hasattr(function, "forward"):
        kind = "a model" if callable(function) else f"of type {type(function).__name__}"
        raise CommandError(f"{text} is {kind}, but a target is a function, which {_EXPECTED}")
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError) as error:
        raise CommandError(f"{text} must take no arguments, but: {error}") from None
    return function


def _fault_in(result: Any) -> str | None:
    if not isinstance(result, tuple | list):
        return f"it returned {type(result).__name__}"
    if len(result) != 2:
        return f"it returned {len(result)} values"
    model, examples = result
    if not callable(model):
        return f"the model is {type(model).__name__}, which cannot be called"
    if not isinstance(examples, tuple | list):
        return f"the examples are {type(examples).__name__}, not a list"
    for number, example in enumerate(examples, 1):
        if not isinstance(example, tuple | list) and not hasattr(example, "keys"):
            return f"example {number} is {type(example).__name__}, not a tuple"
    return None if examples else "the list is empty"


def load_function(text: str) -> Target:
    result = _find_function(text)()
    if fault := _fault_in(result):
        raise CommandError(f"{text} {_EXPECTED}, but {fault}")
    model, examples = result
    return Target(text, model, [dict(e) if hasattr(e, "keys") else tuple(e) for e in examples])
