"""The command line's grammar, and the checks that need no torch."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ragged_compile._text import ENCODING_HELP, read_lines

from ..options import CHOICES, PASS_NAMES, Options
from .console import CommandError

_HF_DEFAULTS = {"text": None, "read": "auto", "batch_size": 32, "batches": 8}

_EXAMPLES = """\
examples:
  ragged-compile dump model.py:build
  ragged-compile dump --hf sentence-transformers/all-MiniLM-L6-v2 --text queries.txt
  ragged-compile dump model.py:build --format html -o report.html
  ragged-compile recompiles model.py:build --max-graphs 2
  ragged-compile bench model.py:build --freeze
  ragged-compile bench --hf HuggingFaceTB/SmolLM2-135M-Instruct --call generate --freeze
  ragged-compile warm --hf sentence-transformers/all-MiniLM-L6-v2 --freeze

build() takes no arguments, and returns a model and a list of argument tuples:
  return model, [(ids, mask), (other_ids, other_mask)]"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see {self.prog} --help)")


def _at_least(smallest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < smallest:
            raise argparse.ArgumentTypeError(f"expected a whole number from {smallest}: {text!r}")
        return int(text)

    return whole_number


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE: {text!r}")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def _add_target(parser: argparse.ArgumentParser, *, takes_text: bool) -> None:
    group = parser.add_argument_group("what to run")
    add = group.add_argument
    add("target", nargs="?", help="file.py:function or module:function")
    add("--hf", metavar="NAME_OR_FOLDER", help="a Hugging Face text model, in place of a target")
    if not takes_text:
        parser.set_defaults(encoding=None, **dict.fromkeys(_HF_DEFAULTS))
        return
    add("--text", metavar="FILE", help="with --hf: one text a line (default: random tokens)")
    add("--encoding", metavar="NAME", help=f"with --text: {ENCODING_HELP}")
    add(
        "--read",
        choices=("auto", "mean", "first", "hidden"),
        help="with --hf: the output that you use: the mean-pooled embedding, the first token's, or "
        "every hidden state (default: auto, the checkpoint's task head or else the mean)",
    )
    add(
        "--batch-size",
        type=_at_least(1),
        metavar="N",
        help="with --hf (default: 32, or 1 to generate)",
    )
    add(
        "--batches",
        type=_at_least(1),
        metavar="N",
        help="with --hf: at most N (default: 8, or 2 to generate)",
    )


def _add_options(parser: argparse.ArgumentParser, codegen: str) -> None:
    add = parser.add_argument_group("the backend's options").add_argument
    add(
        "--padding",
        choices=CHOICES["padding"],
        default=Options.padding,
        help="ignore: outputs at masked positions are not read (default: %(default)s)",
    )
    add("--freeze", action="store_true", help="promise not to change the weights")
    add("--no-merge", action="store_false", dest="merge", help="run concurrent calls apart")
    add(
        "--precision",
        choices=CHOICES["precision"],
        default=Options.precision,
        help="the type in which linear layers compute; needs --freeze (default: %(default)s)",
    )
    add(
        "--codegen",
        choices=CHOICES["codegen"],
        default=codegen,
        help="aten: run the rewritten graph without Inductor (default: %(default)s)",
    )
    add(
        "--skip-passes",
        action="extend",
        type=lambda names: [name.strip() for name in names.split(",")],
        default=[],
        metavar="A,B",
        help=f"among {', '.join(PASS_NAMES)}",
    )
    modes = [mode for mode in CHOICES["mode"] if mode]
    add("--mode", choices=modes, metavar="MODE", help=f"Inductor's mode: {', '.join(modes)}")
    add(
        "--inductor",
        action="append",
        type=_setting,
        default=[],
        metavar="NAME=VALUE",
        help="one of Inductor's own options; may be repeated",
    )
    add("--fullgraph", action="store_true", help="make a graph break an error")
    add(
        "--dynamic",
        choices=("true", "false", "auto"),
        nargs="?",
        const="true",
        default="true",
        help="true: as ragged_compile.compile (default); auto: as plain torch.compile; false: "
        "a graph for each size",
    )


def _add_dump(add: Callable[..., Any]) -> None:
    add("--all", action="store_true", help="list what one screen has no room for")
    add("--before", action="store_true", help="print each graph before the passes")
    add("--after", action="store_true", help="print each graph after the passes")
    add("--diff", choices=PASS_NAMES, metavar="PASS", help="print what one pass changed")
    add("--folder", type=Path, help="also write the report and numbered graphs there")
    add("--example", type=_at_least(1), default=1, metavar="N", help="which to run (default: 1)")


def _add_recompiles(add: Callable[..., Any]) -> None:
    add("--max-graphs", type=_at_least(1), metavar="N", help="exit with 1 if there are more")


def _add_bench(add: Callable[..., Any]) -> None:
    add("--call", choices=("forward", "generate"), help="with --hf (default: forward)")
    add("--rounds", type=_at_least(1), default=5, metavar="N", help="timed rounds (default: 5)")
    add("--threads", type=_at_least(1), metavar="N", help="(default: torch's)")
    add("--tolerance", type=float, metavar="X", help="(default: 1e-4, more for 16-bit floats)")


def _add_warm(add: Callable[..., Any]) -> None:
    add(
        "--call",
        choices=("encode", "predict", "generate", "forward"),
        help="with --hf: what you call: a SentenceTransformer's encode, a CrossEncoder's predict, "
        "or the bare model's generate or forward (default: the checkpoint's usual call)",
    )


_COMMANDS = {
    "dump": ("show what was rewritten, what was not, and why", _add_dump),
    "recompiles": ("run the examples in order, and explain each new graph", _add_recompiles),
    "bench": ("race eager, Inductor and ragged, and compare their outputs", _add_bench),
    "warm": ("store the graphs, so that later processes start without tracing", _add_warm),
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(parser.prog, importlib.metadata.version("ragged-compile"))
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ragged-compile",
        description="Why is my model not faster, and why did it recompile?",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (summary, add_own) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary}.")
        add = command.add_argument
        formats = ("text", "json", "html") if name == "dump" else ("text", "json")
        add("--format", choices=formats, help="(default: by the name after -o, or else text)")
        add("-o", "--output", type=Path, metavar="FILE", help="write there in place of stdout")
        add_own(add)
        if name not in ("bench", "warm"):
            add("--grad", action="store_true", help="run with gradients on, as in training")
        command.set_defaults(formats=formats, grad=False, lines=None, call=None)
        _add_target(command, takes_text=name != "warm")
        # The passes decide the same under either, and aten spares a dump the wait for Inductor.
        _add_options(command, "aten" if name == "dump" else Options.codegen)
    return parser


def _check_target(arguments: argparse.Namespace) -> None:
    if (arguments.target is None) == (arguments.hf is None):
        raise CommandError("give one of file.py:function, module:function or --hf NAME_OR_FOLDER")
    if arguments.encoding is not None and arguments.text is None:
        raise CommandError("--encoding goes with --text")
    if arguments.call is not None and arguments.hf is None:
        raise CommandError("--call goes with --hf, not with a target")
    chat = {"batch_size": 1, "batches": 2} if arguments.call == "generate" else {}
    for name, default in (_HF_DEFAULTS | chat).items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, default)
        elif arguments.hf is None:
            raise CommandError(f"--{name.replace('_', '-')} goes with --hf, not with a target")
    name = arguments.hf
    if name and (Path(name).is_absolute() or name.startswith(".") or Path(name).exists()):
        if not Path(name).is_dir():
            raise CommandError(f"there is no folder {name}")
        if not Path(name, "config.json").is_file():
            raise CommandError(f"{name} has no config.json, so it is not a saved model")


def _check_warm(arguments: argparse.Namespace) -> None:
    if arguments.codegen != "auto" or arguments.mode or arguments.inductor:
        raise CommandError("only the runner's graphs are stored, and these options rule it out")
    if arguments.dynamic == "auto" or (arguments.dynamic == "false" and arguments.hf is not None):
        raise CommandError(f"no such graph is stored with --dynamic {arguments.dynamic}")


def _check_output(arguments: argparse.Namespace) -> None:
    output = arguments.output
    if output is not None and (output.is_dir() or not output.parent.is_dir()):
        fault = "it is a folder" if output.is_dir() else f"there is no folder {output.parent}"
        raise CommandError(f"cannot write {output}: {fault}")
    if arguments.format is None:
        suffix = output.suffix.lower().lstrip(".") if output else ""
        arguments.format = suffix if suffix in arguments.formats else "text"
    for flag in ("before", "after", "diff"):
        if getattr(arguments, flag, None) and arguments.format != "text":
            raise CommandError(
                f"--{flag} goes with text; {arguments.format} holds the graphs anyway"
            )


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Adds ``options``, the backend's record, and ``lines``, the texts of ``--text``."""
    arguments = build_parser().parse_args(argv)
    _check_target(arguments)
    _check_output(arguments)
    if arguments.command == "warm":
        _check_warm(arguments)
    if getattr(arguments, "tolerance", None) is not None and not arguments.tolerance >= 0:
        raise CommandError(f"--tolerance must be 0 or more, but got {arguments.tolerance}")
    given = {name: getattr(arguments, name) for name in (*CHOICES, "skip_passes")}
    try:
        arguments.options = Options.parse({**given, "inductor": dict(arguments.inductor)})
        if arguments.text is not None:
            arguments.lines = read_lines(arguments.text, arguments.encoding)
    except ValueError as error:
        raise CommandError(str(error)) from None
    return arguments
