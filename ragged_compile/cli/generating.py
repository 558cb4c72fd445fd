"""A checkpoint's ``generate`` as a target of ``bench``."""

from __future__ import annotations

import copy
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from .. import hf
from .checkpoint import load_as_served, prompts_for
from .console import CommandError, Console
from .target import Target

NEW_TOKENS = 32


class Generating:
    """Greedy, and of a fixed length, so that every contender does the same work."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, ids: Tensor, mask: Tensor, answer: Tensor | None, **settings: Any) -> Any:
        settings |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "num_beams": 1}
        return self.model.generate(ids, attention_mask=mask, do_sample=False, **settings)

    def logits(self, ids: Tensor, mask: Tensor, answer: Tensor) -> Tensor:
        """Along the stock model's answer, since searches that part once cannot be compared."""
        tokens = iter(answer.T)

        def follow(_: Tensor, scores: Tensor) -> Tensor:
            return torch.full_like(scores, -torch.inf).scatter_(1, next(tokens)[:, None], 0)

        settings = {"return_dict_in_generate": True, "output_logits": True}
        processors = transformers.LogitsProcessorList([follow])
        return torch.stack(self(ids, mask, None, logits_processor=processors, **settings).logits)


def load_generator(arguments: Namespace, console: Console) -> Target:
    served = load_as_served(arguments, console)
    model: Any = served.model
    if not hasattr(model, "generate") or model.main_input_name != "input_ids":
        raise CommandError(f"{arguments.hf} does not generate text from text")
    stock = Generating(model)
    examples: list[Any] = []
    batches, origin = prompts_for(model, arguments, console, NEW_TOKENS)
    for ids, mask in batches:
        if not model.config.is_encoder_decoder:
            order = mask.argsort(dim=1, stable=True)  # which moves the padding to the left
            ids, mask = ids.gather(1, order), mask.gather(1, order)
        examples.append((ids, mask, stock(ids, mask, None)[:, -NEW_TOKENS:]))
    return Target(f"{served.title}, {NEW_TOKENS} new tokens after {origin}", stock, examples, True)


def contenders(stock: Any, arguments: Namespace) -> dict[str, Callable[..., Any]]:
    own = hf.accelerate(copy.deepcopy(stock.model), **vars(arguments.options))
    return {"eager": stock, "ragged": Generating(own)}
