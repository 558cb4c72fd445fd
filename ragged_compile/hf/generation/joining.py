"""A search's stay in a running batch, between two rounds of transformers' loop.

The batch does for it what those rounds would: it applies the search's own processors and criteria.
Any code of the user's runs in the search's own thread, and may lag behind. The loop then finds its
tokens, mask and cache grown, and either ends or goes on.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin

from ragged_compile.cache import Bound

from ..merging import NotBatched, invariant, lanes, modes_of_this_thread
from ..versions import CACHE
from . import running_batch
from .attempt import Attempt
from .budget import Ticket
from .decoder import PagedDecoder
from .prompts import Prompts
from .running_batch import Member, RunningBatch

# What a round of the loop calls, apart from the model.
_ROUND = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_FLAGS = {"use_cache", "logits_to_keep"}
_LOCALS = {"input_ids", "model_kwargs", "logits_processor", "stopping_criteria", "streamer"}
_LOCALS |= {"do_sample", "return_dict_in_generate"}
# These processors call other code, or keep a state that could not be taken back.
_STATEFUL = ("PrefixConstrained", "Guidance", "Watermark", "Whisper")
_STOCK_CRITERIA = "transformers.generation.stopping_criteria"
_COPIED_SHARE = 4  # up to one part in so many of the budget
_PADS = 3  # in the trial


def stay(prompts: Prompts, ticket: Ticket, settings: Mapping[str, Any], loop: Any) -> bool | None:
    """Whether the search is over, or None if there was no room. Raises `NotBatched`.

    ``loop`` is the frame of the search's loop, at the start of a round.
    """
    decoder, local = prompts.decoder, loop.f_locals
    if (modes := modes_of_this_thread()) is None or loop.f_code.co_name != "_sample":
        raise NotBatched("it is a search with beams or drafts, or its thread has modes of its own")
    _check(decoder, settings, local)
    tokens, given = local["input_ids"], local["model_kwargs"]
    flags = {name: given[name] for name in sorted(_FLAGS & given.keys())} | {"return_dict": True}
    criteria = [*local["stopping_criteria"]]
    stock = [each for each in criteria if type(each).__module__ == _STOCK_CRITERIA]
    users = [each for each in criteria if type(each).__module__ != _STOCK_CRITERIA]
    has_callbacks = bool(users) or local["streamer"] is not None
    member = Member(
        decoder,
        tokens.detach(),
        functools.partial(_choose, local["logits_processor"], local["do_sample"]),
        lambda found: any([bool(each(found, None)) for each in stock]),  # noqa: C419
        keeps_pages=has_callbacks or prompts.reuse.store is not None,
    )
    if (batch := _admit(member, modes, flags)) is None:
        return None
    start = length = tokens.shape[1]
    is_over = False
    try:
        if has_callbacks:
            length, is_over = _follow(batch, member, ticket, users, local["streamer"], start)
            member.is_leaving = True
        ticket.idle_since = math.inf
        batch.wait(member, math.inf)
    finally:
        member.is_leaving, ticket.idle_since = True, time.monotonic()
    if member.failure is not None:
        raise member.failure
    length = length if has_callbacks else member.tokens.shape[1]
    is_over |= member.has_ended and length == member.tokens.shape[1]
    found = member.tokens[:, :length].contiguous()
    if length > start and (member.keeps_pages or not is_over):
        running_batch.set_rows(decoder, [decoder.state.tables[0].table[0, : length - 1]])  # type: ignore[index]
        decoder.state.show()
        places = torch.arange(start - 1, length - 1)[None]
        prompts.reuse.label_step({"input_ids": found[:, start - 1 : -1], "position_ids": places})
        update = decoder.attempt.model._update_model_kwargs_for_generation
        given.update(update({}, given, num_new_tokens=length - start))
    tokens.set_(found)
    return is_over


def _follow(
    batch: RunningBatch,
    member: Member,
    ticket: Ticket,
    criteria: list[Any],
    streamer: Any,
    length: int,
) -> tuple[int, bool]:
    """Show each token to the user's code. Returns how many stand, and whether it is over."""
    state = member.decoder.attempt.state
    identity = state.identity
    while True:
        ticket.idle_since = math.inf
        batch.wait(member, length + 1)
        ticket.idle_since = time.monotonic()
        if member.tokens.shape[1] == length:
            return length, False
        length += 1
        tokens = member.tokens[:, :length].clone()
        verdicts = [bool(each(tokens, None)) for each in criteria]
        if streamer is not None:
            streamer.put(tokens[:, -1].clone())
        # If it has edited the model, the tokens that lie ahead came from the old one.
        if any(verdicts) or not state.holds() or state.identity != identity:
            return length, any(verdicts)


def _choose(processors: Any, samples: bool, tokens: Tensor, logits: Tensor) -> Tensor:
    scores = processors(tokens, logits.float())
    if samples:
        return torch.multinomial(scores.softmax(-1), 1)
    # NumPy's is ten times as fast, and also takes the first of equal scores.
    return torch.from_numpy(scores.numpy().argmax(-1, keepdims=True))


def _check(decoder: PagedDecoder, settings: Mapping[str, Any], local: Mapping[str, Any]) -> None:
    model, state = decoder.attempt.model, decoder.state
    is_stock = all(
        getattr(type(model), name) is getattr(GenerationMixin, name) and name not in vars(model)
        for name in _ROUND
    )
    if not (is_stock and local.keys() >= _LOCALS):
        raise NotBatched("the model has a loop of its own")
    if local["return_dict_in_generate"] or settings.keys() & {"cache", "past_key_values"}:
        raise NotBatched("the caller sees its scores or its cache")
    kinds = [type(processor) for processor in local["logits_processor"]]
    is_known = all(
        kind.__module__.startswith(("transformers.", "ragged_compile.")) for kind in kinds
    )
    is_stateful = any(word in kind.__name__ for kind in kinds for word in _STATEFUL)
    if settings.get("logits_processor") or is_stateful or not is_known:
        raise NotBatched("a logits processor is the user's, or has state")
    if state.recurrent or len(state.sides) > 1 or state.layout.windows != (None,):
        raise NotBatched("the cache has a window, recurrent state or cross-attention")
    tokens, given = local["input_ids"], local["model_kwargs"]
    places, mask = given.get("position_ids"), given.get("attention_mask")
    names = {name for name in given if given[name] is not None} - {"tokenizer"}
    if not (
        names <= {CACHE, "position_ids", "attention_mask", *_FLAGS}
        and tokens.shape == (1, state.tables[0].seen + 1)
        and tokens.dtype == torch.int64
        and places is not None
        and torch.equal(places, torch.arange(tokens.shape[1])[None])
        and (mask is None or (mask.shape == tokens.shape and bool((mask == 1).all())))
    ):
        raise NotBatched("it is not one sequence of tokens in their usual places")
    obstacles = decoder.attempt.obstacles({})
    if reason := obstacles.sequences or obstacles.padding:
        raise NotBatched(reason)


def _admit(member: Member, modes: Any, flags: Mapping[str, Any]) -> RunningBatch | None:
    """To the smallest of the batches of its kind, of which each lane has one."""
    decoder, attempt = member.decoder, member.decoder.attempt
    engine, step = attempt.engine, attempt.state.step(decoder.state.layout)
    if (alone := decoder.bound) is None:
        raise NotBatched("a step is not one program")
    if alone not in step.in_batches:
        try:
            step.in_batches[alone] = _graph_for_batches(decoder, member.tokens, flags)
        except NotBatched as reason:
            step.in_batches[alone] = str(reason)
    if isinstance(batched := step.in_batches[alone], str):
        raise NotBatched(batched)
    own = Attempt(attempt.model, engine)
    if own.state is not attempt.state:
        return None
    keys = [(id(step), id(alone), modes, repr(flags), lane) for lane in range(lanes())]
    with engine.admitting:
        key = min(keys, key=lambda key: len(engine.batches.get(key, ())))
        if (batch := engine.batches.get(key)) is None:
            config = attempt.model.config.get_text_config(decoder=True)
            empty = PagedDecoder(own, DynamicCache(config=config), is_drafted=False)
            batch = engine.batches[key] = RunningBatch(empty, flags, (alone, batched))
        return batch if batch.admit(member, engine.budget.tokens // _COPIED_SHARE) else None


def _graph_for_batches(decoder: PagedDecoder, tokens: Tensor, flags: Mapping[str, Any]) -> Bound:
    """One sequence has its own graph, so a step is tried alone, and padded beside another."""
    shared = decoder.state.tables[0]
    table: Any = shared.table
    try:
        expected = running_batch.step(decoder, [tokens], flags)
        other = torch.cat([table[0].flip(0), table[0, :1].expand(_PADS)])
        running_batch.set_rows(decoder, [table[0], other])
        found = running_batch.step(decoder, [tokens, tokens], flags)
    except Exception as error:
        raise NotBatched(f"a trial step raised {error!r}") from None
    finally:
        shared.new = shared.visible = None
        shared.set(table, table.shape[1])
    batched = invariant(decoder.bound)
    if not torch.equal(found[:1], expected):
        raise NotBatched("a padded step gives other bits")
    return batched
