"""``accelerate`` and ``restore``."""

from __future__ import annotations

from typing import Any, TypeVar

from ragged_compile._torch import compiler, modules

from ..options import Options
from . import generation, libraries
from .methods import CompiledForward, methods_of, remove_methods

Target = TypeVar("Target")


def accelerate(target: Target, /, *, fullgraph: bool = False, **options: Any) -> Target:
    """Speed up a SentenceTransformer, a CrossEncoder, a pipeline or a model in place.

    The keyword arguments are the backend's options. Each graph is compiled by the first call that
    needs it, or by ``warm_up``. Returns ``target``.
    """
    install(target, Options.parse(options), fullgraph)
    return target


def restore(target: Target, /) -> Target:
    """Undo ``accelerate``. Returns ``target``."""
    module = libraries.module_of(target)
    remove_methods(target)
    remove_methods(module)
    generation.uninstall(module)
    return target


def forward_of(target: Any) -> CompiledForward | None:
    methods = methods_of(libraries.module_of(target))
    return next((method for method in methods if isinstance(method, CompiledForward)), None)


def install(target: Any, options: Options, fullgraph: bool) -> None:
    module = libraries.module_of(target)
    if modules.is_compiled(module):
        raise ValueError(
            "This model is already compiled by torch.compile or model.compile(), whose backend "
            "would run in place of ours. Pass the model without that step."
        )
    compiler.inductor_settings(options.mode, options.inductor)

    current = forward_of(target)
    if current is None or (current.options, current.fullgraph) != (options, fullgraph):
        remove_methods(module)
        CompiledForward(module, options, fullgraph).install()
    if target is not module:
        remove_methods(target)
    if entry := libraries.entry_for(target):
        entry.install()
    if libraries.can_generate(module):
        generation.install(module, options)
