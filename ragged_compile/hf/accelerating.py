"""``accelerate`` and ``restore``."""

from __future__ import annotations

from typing import Any, TypeVar

from ragged_compile._torch import compiler, modules
from ragged_compile.ops.originals import move_to_file
from ragged_compile.options import Options

from . import libraries
from .methods import CompiledForward, Entry, entry_for
from .overrides import overrides_of, remove_overrides

Target = TypeVar("Target")


def accelerate(
    target: Target,
    /,
    *,
    fullgraph: bool = False,
    prefix_cache_tokens: int = 0,
    token_budget: int | None = None,
    **options: Any,
) -> Target:
    """Speed up a sentence-transformers model, a pipeline or a bare model in place.

    ``generate`` keeps the keys and values of up to ``prefix_cache_tokens`` tokens for later prompts
    that begin alike. Its concurrent calls may hold ``token_budget`` tokens between them, and wait
    above that. The other keyword arguments are the backend's options. Each graph is compiled by the
    first call that needs it, or by ``warm_up``. Returns ``target``.
    """
    parsed = Options.parse(options)
    _check_prefix_cache(prefix_cache_tokens, parsed)
    if token_budget is not None and (type(token_budget) is not int or token_budget < 1):
        raise ValueError(f"token_budget must be a whole number from 1, but got {token_budget!r}.")
    for name, given in ("prefix_cache_tokens", prefix_cache_tokens), ("token_budget", token_budget):
        if given and libraries.generator_of(libraries.module_of(target)) is None:
            raise ValueError(f"{name} is for generate, which {type(target).__name__} lacks.")
    install(target, parsed, fullgraph, prefix_cache_tokens, token_budget)
    return target


def _check_prefix_cache(tokens: Any, options: Options) -> None:
    if type(tokens) is not int or tokens < 0:
        raise ValueError(f"prefix_cache_tokens must be a whole number from 0, but got {tokens!r}.")
    if tokens and not options.freeze:
        raise ValueError(
            "prefix_cache_tokens keeps what the weights have computed, so it needs freeze=True."
        )


def restore(target: Target, /) -> Target:
    """Undo ``accelerate``. Returns ``target``."""
    module = libraries.module_of(target)
    generator = libraries.generator_of(module)
    for owner in (
        target,
        module,
        generator,
        None if generator is None else libraries.encoder_of(generator),
    ):
        if owner is not None:
            remove_overrides(owner)
    return target


def forward_of(target: Any) -> CompiledForward | None:
    return next(iter(overrides_of(libraries.module_of(target), CompiledForward)), None)


def install(
    target: Any,
    options: Options,
    fullgraph: bool,
    prefix_cache_tokens: int = 0,
    token_budget: int | None = None,
) -> None:
    """Whatever was installed with the same options stays, and so keeps its graphs."""
    module = libraries.module_of(target)
    if modules.is_compiled(module):
        raise ValueError(
            "This model is already compiled by torch.compile or model.compile(), whose backend "
            "would run in place of ours. Pass the model without that step."
        )
    compiler.inductor_settings(options.mode, options.inductor)
    if options.precision != "full":
        move_to_file(module.parameters())

    current = forward_of(target)
    if current is None or (current.options, current.fullgraph) != (options, fullgraph):
        remove_overrides(module, CompiledForward)
        CompiledForward(module, options, fullgraph).install()

    remove_overrides(target, Entry)
    if entry := entry_for(target):
        entry.install()

    if (generator := libraries.generator_of(module)) is not None:
        from .generation import PagedGenerate  # imports transformers

        installed = overrides_of(generator, PagedGenerate)
        wanted = options, prefix_cache_tokens, token_budget
        if wanted not in [(x.options, x.prefix_cache_tokens, x.token_budget) for x in installed]:
            remove_overrides(generator, PagedGenerate)
            PagedGenerate(generator, *wanted).install()
