"""``ragged-compile bench``: eager, Inductor and ragged, on the user's own examples."""

from __future__ import annotations

import functools
import json
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .._torch import compiler
from .._torch.trees import map_tensors
from .._torch.versions import ISOLATION
from ..report.render.graph import inert
from ..report.render.text import count
from ..testing import record_graphs
from ..testing.compare import TOLERANCES, Tolerance, first_difference, values_in
from ..testing.timing import machine, median_seconds
from .accuracy import Accuracy, fault_in, measure_accuracy
from .console import CHECK_FAILED, CommandError, Console
from .running import DYNAMIC, call_compiled, compile_target
from .target import Target, call

VERSION = 1
# Enough for the tensors of a KV cache, and little enough to end on a cycle.
OBJECT_DEPTH = 4


@dataclass
class Result:
    name: str
    first_seconds: float = 0.0  # the first pass over the examples, with its compiling
    seconds: float = 0.0
    graphs: int = 0
    difference: str | None = None
    fell_back: bool = False
    accuracy: list[Accuracy] = field(default_factory=list)  # under a low precision


def _contenders(target: Target, arguments: Namespace) -> dict[str, Callable[..., Any]]:
    if arguments.call == "generate":
        from .generating import contenders

        return contenders(target.model, arguments)
    ragged = compile_target(target, arguments)
    options, model = arguments.options, compiler.uncompiled(target.model)
    # Inductor gets the same settings, and the same promise about the weights.
    settings = compiler.inductor_settings(options.mode, options.inductor)
    inductor = torch.compile(
        model,
        dynamic=DYNAMIC[arguments.dynamic],
        fullgraph=arguments.fullgraph,
        options=settings | ({"freezing": True} if options.freeze else {}),
        **ISOLATION,
    )
    return {"eager": model, "inductor": inductor, "ragged": ragged}


def _first_pass(
    name: str, model: Callable[..., Any], target: Target, console: Console
) -> tuple[Result, dict[str, Any]]:
    result = Result(name)
    outputs: dict[str, Any] = {}
    with record_graphs() as log:
        for number, example in enumerate(target.examples, 1):
            # A model may write into its arguments.
            example = map_tensors(torch.clone, example)
            verb = "running" if name == "eager" else "compiling"
            with console.progress(f"{verb} {name}, example {number} of {len(target.examples)}"):
                start = time.perf_counter()
                if name == "eager":
                    output = call(model, example)
                else:
                    output = call_compiled(model, target, example)
                result.first_seconds += time.perf_counter() - start
            values = values_in(output, f"example {number}, output", OBJECT_DEPTH)
            outputs |= map_tensors(torch.clone, values)
    result.graphs, result.fell_back = log.graphs, log.fell_back
    return result, outputs


def _tolerance(given: float | None, dtype: torch.dtype) -> Tolerance:
    if not (dtype.is_floating_point or dtype.is_complex):
        return Tolerance(0, 0)
    default = max(TOLERANCES.get(dtype, 0), TOLERANCES[torch.float32])
    return Tolerance(default, default) if given is None else Tolerance(given, given)


def _with_zeros_of(found: Any, expected: Any) -> Any:
    """What `padding="ignore"` may return. An output of nothing but zeros is not excused."""
    are_tensors = isinstance(found, torch.Tensor) and isinstance(expected, torch.Tensor)
    if are_tensors and found.shape == expected.shape and found.any():
        return expected.masked_fill(found == 0, 0)
    return expected


def _race(target: Target, arguments: Namespace, console: Console) -> list[Result]:
    models: dict[str, Any] = _contenders(target, arguments)
    generates = arguments.call == "generate"
    checked = {name: m.logits if generates else m for name, m in models.items()}
    eager, expected = _first_pass("eager", checked["eager"], target, console)
    _, again = _first_pass("eager", checked["eager"], target, console)
    if not any(value is not None for value in expected.values()):
        raise CommandError("the model returns no tensor or number, so nothing can be compared")
    tolerance = functools.partial(_tolerance, arguments.tolerance)
    if first_difference(again, expected, tolerance):
        raise CommandError(
            "two eager runs give different outputs, so nothing can be compared. "
            "If the model has dropout, return model.eval()."
        )
    results = [eager]
    for name in list(models)[1:]:
        result, found = _first_pass(name, checked[name], target, console)
        wanted = expected
        if name == "ragged" and arguments.options.padding == "ignore":
            wanted = {path: _with_zeros_of(found.get(path), expected[path]) for path in expected}
        if name == "ragged" and (generates or arguments.options.precision != "full"):
            result.accuracy = measure_accuracy(found, expected, target.gives_logits)
        if result.accuracy:
            result.difference = fault_in(result.accuracy)
        elif difference := first_difference(found, wanted, tolerance):
            lines = difference.replace(" differs from eager", "", 1).splitlines()
            result.difference = "; ".join(filter(None, lines[:4]))
        results.append(result)

    def one_pass(model: Callable[..., Any]) -> None:
        for example in target.examples:
            call(model, example)

    runs = {name: functools.partial(one_pass, model) for name, model in models.items()}
    with console.progress(f"timing {arguments.rounds} rounds", live=False):
        median_seconds(runs, 1)
        seconds = median_seconds(runs, arguments.rounds)
    for result in results:
        result.seconds = seconds[result.name]
    return results


def _table(results: list[Result], arguments: Namespace) -> list[str]:
    *others, ragged = results
    titles = "".join(f" vs {other.name}" for other in others)
    lines = [f"{'':<8} {'ms':>10} {titles} {'first pass':>11} graphs"]
    for r in results:
        ratios = "".join(f"{o.seconds / r.seconds:{len(o.name) + 3}.2f}x" for o in others)
        lines.append(
            f"{r.name:<8} {r.seconds * 1e3:10.2f} {ratios} {r.first_seconds:9.1f} s {r.graphs:6}"
        )
    lines.append("")
    lines += [
        f"{r.name} hit the recompile limit, and ran partly in eager."
        for r in results
        if r.fell_back
    ]
    if arguments.options.freeze and len(others) > 1:
        lines.append("Inductor ran with its freezing option.")
    faults = [f"{r.name} DIFFERS from eager: {r.difference}" for r in results if r.difference]
    if ragged.accuracy:
        precision = arguments.options.precision
        cost = (
            "Against eager:" if precision == "full" else f"What {precision} costs, against eager:"
        )
        return [*lines, cost, *(f"  {found}" for found in ragged.accuracy), *faults]
    unread = ", apart from the zeros at padding" if arguments.options.padding == "ignore" else ""
    return lines + (faults or [f"The outputs agree with eager's{unread}."])


def run(target: Target, arguments: Namespace, console: Console) -> int:
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    with torch.no_grad():
        results = _race(target, arguments, console)

    examples, rounds = len(target.examples), arguments.rounds
    if arguments.format == "json":
        head = {"format": "ragged-compile-bench", "version": VERSION, "title": target.title}
        setup = {"machine": machine(), "examples": examples, "rounds": rounds}
        text = json.dumps(head | setup | {"results": results}, default=vars, indent=1)
    else:
        method = f"One pass over {count(examples, 'example')}, median of {count(rounds, 'round')}"
        lines = [target.title, machine(), method, "", *_table(results, arguments)]
        text = "\n".join(map(inert, lines))
    console.result(text, arguments.output)
    return CHECK_FAILED if any(result.difference for result in results) else 0
