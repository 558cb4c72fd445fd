"""``accelerate`` and ``restore``."""

from __future__ import annotations

from typing import Any, TypeVar

from ragged_compile._torch import compiler, modules
from ragged_compile.options import Options

from . import libraries
from .methods import CompiledForward, Entry, entry_for
from .overrides import overrides_of, remove_overrides

Target = TypeVar("Target")


def accelerate(target: Target, /, *, fullgraph: bool = False, **options: Any) -> Target:
    """Speed up a sentence-transformers model, a pipeline or a bare model in place.

    The keyword arguments are the backend's options. Each graph is compiled by the first call that
    needs it, or by ``warm_up``. Returns ``target``.
    """
    install(target, Options.parse(options), fullgraph)
    return target


def restore(target: Target, /) -> Target:
    """Undo ``accelerate``. Returns ``target``."""
    module = libraries.module_of(target)
    for owner in (target, module, libraries.generator_of(module)):
        if owner is not None:
            remove_overrides(owner)
    return target


def forward_of(target: Any) -> CompiledForward | None:
    return next(iter(overrides_of(libraries.module_of(target), CompiledForward)), None)


def install(target: Any, options: Options, fullgraph: bool) -> None:
    """Whatever was installed with the same options stays, and so keeps its graphs."""
    module = libraries.module_of(target)
    if modules.is_compiled(module):
        raise ValueError(
            "This model is already compiled by torch.compile or model.compile(), whose backend "
            "would run in place of ours. Pass the model without that step."
        )
    compiler.inductor_settings(options.mode, options.inductor)

    current = forward_of(target)
    if current is None or (current.options, current.fullgraph) != (options, fullgraph):
        remove_overrides(module, CompiledForward)
        CompiledForward(module, options, fullgraph).install()

    remove_overrides(target, Entry)
    if entry := entry_for(target):
        entry.install()

    if (generator := libraries.generator_of(module)) is not None:
        from .generation import PagedGenerate  # imports transformers

        if not any(found.options == options for found in overrides_of(generator, PagedGenerate)):
            remove_overrides(generator, PagedGenerate)
            PagedGenerate(generator, options).install()
