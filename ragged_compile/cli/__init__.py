"""The ``ragged-compile`` command. Torch is imported only once the input has been checked."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from .arguments import parse
from .console import CommandError, Console
from .extras import naming_missing_extras, require
from .target import Target, load_function

__all__ = ["main"]

BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 2, 130, 141


def load_target(arguments: Namespace, console: Console) -> Target | Path:
    """The model and its examples, or the path of a saved report."""
    if arguments.hf is not None:
        require("transformers", "--hf")
        from .checkpoint import load_as_served, load_checkpoint
        from .generating import load_generator

        if arguments.command == "warm":
            return load_as_served(arguments, console)
        load = load_generator if arguments.call == "generate" else load_checkpoint
        return load(arguments, console)
    if arguments.command == "dump" and arguments.target.lower().endswith(".json"):
        return Path(arguments.target)
    return load_function(arguments.target)


def main(argv: Sequence[str] | None = None) -> int:
    console = Console()
    try:
        arguments = parse(argv)
        # What the user's code prints must not end up inside a JSON or HTML result.
        with contextlib.redirect_stdout(sys.stderr), naming_missing_extras():
            if arguments.format == "html":
                require("pygraphviz", "HTML")
            target = load_target(arguments, console)
            command = importlib.import_module(f".{arguments.command}", __name__)
            return command.run(target, arguments, console)
    except CommandError as error:
        console.note(f"ragged-compile: error: {' '.join(str(error).split())}")
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
