"""``ragged-compile warm``: fill the cache, so that a later process need not trace."""

from __future__ import annotations

import json
from argparse import Namespace

import torch

from .. import cache, hf, ops
from .._cache_folder import cache_root
from ..hf import libraries
from ..hf.accelerating import install
from ..report.render.graph import inert
from ..report.render.text import count
from .console import CHECK_FAILED, CommandError, Console
from .running import call_compiled, compile_target
from .target import Target, call

VERSION = 1


def _run_checkpoint(target: Target, arguments: Namespace) -> None:
    install(target.model, arguments.options, arguments.fullgraph)
    method = {"forward": "__call__", "generate": "generate"}.get(arguments.call)
    try:
        hf.warm_up(target.model, method=method)
    except ValueError as error:
        raise CommandError(str(error)) from None


def _run_examples(target: Target, arguments: Namespace) -> None:
    model = target.model
    is_library = isinstance(model, torch.nn.Module) or libraries.is_pipeline(model)
    if is_library and hf.status(model).accelerated:
        for example in target.examples:
            call(getattr(model, libraries.usual_method(model)), example)
        return
    compiled = compile_target(target, arguments)
    for example in target.examples:
        call_compiled(compiled, target, example)


def run(target: Target, arguments: Namespace, console: Console) -> int:
    with cache.outcomes() as outcomes, torch.set_grad_enabled(False):
        (_run_examples if arguments.hf is None else _run_checkpoint)(target, arguments)
    ops.kernels_available()  # builds them, if they did not come with the package

    stored, loaded = (
        sum(found.what == what for found in outcomes) for what in ("stored", "loaded")
    )
    missed = [str(found) for found in outcomes if found.what == "not stored"]
    if not outcomes:
        missed = ["nothing was stored, because the cache is off or no graph was compiled"]
    if arguments.format == "json":
        head = {"format": "ragged-compile-warm", "version": VERSION, "title": target.title}
        found = {"folder": str(cache_root()), "stored": stored, "loaded": loaded, "missed": missed}
        text = json.dumps(head | found, indent=1)
    else:
        ending = f"{count(stored, 'graph')} stored in {cache_root()}, and {loaded} already there."
        text = "\n".join(map(inert, [target.title, *missed, ending]))
    console.result(text, arguments.output)
    return CHECK_FAILED if missed else 0
