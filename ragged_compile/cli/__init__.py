"""The ``ragged-compile`` command. Torch is imported only once the arguments have been checked."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Sequence

from .arguments import parse
from .console import CommandError, Console

__all__ = ["main"]

BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    console = Console()
    try:
        arguments = parse(argv)
        command = importlib.import_module(f".{arguments.command}", __name__)
        # What the user's code prints must not end up inside a JSON or HTML result.
        with contextlib.redirect_stdout(sys.stderr):
            return command.run(arguments, console)
    except CommandError as error:
        console.note(f"ragged-compile: error: {' '.join(str(error).split())}")
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
