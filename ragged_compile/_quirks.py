"""What the compiler must allow for in other libraries. hf/quirks.py adds those of transformers."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any

# Logging functions that a trace leaves out, since each call would split the graph.
notices: list[Callable[..., Any]] = []
# Members that are added to a class while a program runs, and that no forward pass calls.
idle_members: set[str] = set()
# Each is called once a graph is compiled, and before its guards are built.
after_compile: list[Callable[[], None]] = []
# The names of global dicts that gain entries as other models load, and are only looked up by key.
registries: set[str] = set()
# The code of our own wrappers of methods, which some processes install and others do not.
idle_wrappers: set[CodeType] = set()
