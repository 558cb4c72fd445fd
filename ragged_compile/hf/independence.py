"""Prove which parts of a batch affect each other, before anything is done to the batch.

| What we do | What it needs |
|---|---|
| Leave out a sequence that has ended, and reorder the others | ``sequences`` |
| Run equal sequences, such as a prompt's beams, once | ``sequences`` |
| Put a dummy sequence beside a single text | ``sequences`` |
| Run prompts without their padding, or leave an encoder's padding out | ``padding`` |
| Compute a common beginning once, or keep it for later calls | ``prefixes`` |

The model runs on two short sequences, and `Dependence` follows every token through its ops. That
covers code that no graph holds, such as a rotary embedding that looks at the longest sequence.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ragged_compile._torch.modules import scratch_copy
from ragged_compile.aten.dependence import Dependence, Unproven, union

from .libraries import with_first
from .overrides import Override

# It looks at the whole mask only to learn whether attention can do without one.
_MASKS = ("transformers.masking_utils", "transformers.modeling_attn_mask_utils")
# Its experts sort the tokens of the whole batch, and put each one's result back in its place.
_EXPERTS = "transformers.integrations.moe"

_LENGTH, _FEWEST_WORDS = 5, 11
# One bit for each token, and for each of an encoder's, and then one for each sequence's mask.
_TOKENS, _ENCODED = (2 ** torch.arange(4 * _LENGTH, dtype=torch.int32)).view(2, 2, _LENGTH)
_MASK = 2 ** torch.arange(4 * _LENGTH, 4 * _LENGTH + 2, dtype=torch.int32)[:, None]
_IS_REAL = torch.arange(_LENGTH) >= torch.tensor([[0], [1]])


class Obstacles(NamedTuple):
    """Each is None where the proof holds, and otherwise a reason that can follow "because"."""

    sequences: str | None = None
    padding: str | None = None
    prefixes: str | None = None


def of_generator(model: Any, outputs: Any = None) -> Obstacles:
    """``outputs`` are any of its encoder's, if it has one and that does not take tokens."""
    try:
        return _of_generator(*_prepared(model), outputs)
    except Exception as error:
        reason = str(error) if isinstance(error, Unproven) else f"a trial call raised {error!r}"
        return Obstacles(*[f"its sequences are not proven independent ({reason})"] * 3)


def are_texts_apart(model: Any, call: Callable[..., Any], features: Any, settings: Any) -> bool:
    """``sequences``, for ``call(model, features, settings)`` on a sentence-transformers model."""

    def run(rows: slice) -> Tensor:
        inputs = {name: x[rows] if isinstance(x, Tensor) else x for name, x in given.items()}
        found = call(twin, inputs, settings).values()
        return torch.cat([x.reshape(len(x), -1).float() for x in found], 1)

    try:
        if any(module.training for module in model.modules()):
            return False
        (twin, dependence), given = _prepared(model), dict(features)
        for name, tensor in features.items():
            if isinstance(tensor, Tensor):
                tensor = tensor[:1, torch.arange(_LENGTH) % tensor.shape[1]].repeat(2, 1)
                given[name] = dependence.mark(tensor, _MASK)
        with dependence.following():
            found = run(slice(None))
        with torch.no_grad():
            is_alike = _is_alike(twin, run(slice(1))[0], found[0])
        return is_alike and not (dependence.marks(found) & ~_MASK).any()
    except Exception:
        return False


def _prepared(model: nn.Module) -> tuple[Any, Dependence]:
    twin, dependence = scratch_copy(model), Dependence(_MASKS)
    for module in twin.modules():
        if isinstance(forward := vars(module).pop("forward", None), Override):
            forward = forward.replaced
        if forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
            raise Unproven("a module's forward has been replaced")
        home = getattr(type(module).forward, "__globals__", {}).get("__name__")
        is_stock = type(module).__module__.startswith("transformers.")
        if (
            home == _EXPERTS
            and is_stock
            and all(type(w) is nn.Parameter for w in module.parameters())
        ):
            module.forward = dependence.by_row(module.forward)
    return twin, dependence


def _of_generator(model: Any, dependence: Dependence, outputs: Any) -> Obstacles:
    from . import recurrent
    from .versions import CACHE

    dependence.mask_marks = int(_MASK.sum())
    ids = torch.arange(2 * _LENGTH).view(2, -1) * 7 % _FEWEST_WORDS
    mask = dependence.mark(_IS_REAL.long(), _MASK)
    encoded = None
    if model.config.is_encoder_decoder:
        with torch.no_grad():
            outputs = model.get_encoder()(input_ids=ids) if outputs is None else outputs
        encoded = torch.arange(ids.numel() * outputs[0].shape[-1]).sin().view(2, _LENGTH, -1)
        encoded = dependence.mark(encoded.to(outputs[0].dtype), _ENCODED[..., None])
    positions = dependence.mark((mask.cumsum(1) - 1).clamp(min=0), _TOKENS)
    takes = inspect.signature(model.forward).parameters
    dependence.mark(ids, _TOKENS)
    cache: Any = None

    def run(rows: slice, start: int) -> Tensor:
        """A prefill and one step. The padding is the encoder's, if there is one."""
        nonlocal cache
        cache, logits = None, []
        for span in (slice(0 if encoded is not None else start, -1), slice(-1, None)):
            if encoded is None:
                inputs = {"input_ids": ids[rows, span], "position_ids": positions[rows, span]}
                inputs["attention_mask"] = mask[rows, start : span.stop]
            else:
                inputs = {
                    "decoder_input_ids": ids[rows, span],
                    "attention_mask": mask[rows, start:],
                }
                fields = encoded[rows, start:], mask[rows, start:]
                inputs["encoder_outputs"] = with_first(outputs, *fields)
            inputs = {name: given for name, given in inputs.items() if name in takes}
            output = model(**inputs, **{CACHE: cache}, use_cache=True, return_dict=True)
            cache = output[CACHE]
            logits.append(output.logits)
        return torch.cat(logits, 1)

    with dependence.following():
        logits = run(slice(None), 0)
    reads = union(dependence.marks(logits), [-1])[..., 0]
    if (reads & ~(union(_TOKENS | _ENCODED, [1]) | _MASK)).any():
        raise Unproven("an op combines them")
    with torch.no_grad():
        if not _is_alike(model, run(slice(1), 0)[0, -1], logits[0, -1]):
            raise Unproven("one gives another result when it is alone")
        is_real = _IS_REAL if encoded is None else torch.ones_like(_IS_REAL)
        pads = _TOKENS[1, 0] if encoded is None else _ENCODED[1, 0]
        if (reads[is_real] & pads).any() or not _is_alike(
            model, run(slice(1, 2), 1)[0, -1], logits[1, -1]
        ):
            return Obstacles(None, *["its results depend on the padding"] * 2)
        if any(map(recurrent.grows, getattr(cache, "layers", ()))):
            return Obstacles(None, *["its compressed keys follow the length of the batch"] * 2)
        if any(map(recurrent.is_recurrent, getattr(cache, "layers", ()))):
            reason = None if _pads_leave_no_state(model, ids) else "its padding leaves some state"
            return Obstacles(None, reason, "it has recurrent state")
    later = union(_TOKENS, [1]) - _TOKENS.cumsum(1)
    return Obstacles(
        prefixes="its attention is not causal" if (reads & later)[is_real].any() else None
    )


def _pads_leave_no_state(twin: Any, ids: Tensor) -> bool:
    """Whether recurrent state is still zero after padding, whatever values the biases have."""
    from . import recurrent
    from .versions import CACHE

    for module in twin.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dim() < 2:
                moved = weight + (1.5 + torch.arange(weight.numel()).sin().view_as(weight)) / 16
                setattr(module, name, nn.Parameter(moved.to(weight.dtype)))
    mask = torch.tensor([[1], [0]]).expand_as(ids)
    cache = twin(input_ids=ids, attention_mask=mask, use_cache=True, return_dict=True)[CACHE]
    layers = filter(recurrent.is_recurrent, cache.layers)
    return not any(x.dim() and x[1].any() for layer in layers for x in recurrent.tensors_of(layer))


def _is_alike(model: nn.Module, found: Tensor, expected: Tensor) -> bool:
    """Marks do not show a use of the batch's size or length. This test may catch one."""
    # A model that is quantised, or in 16 bits, makes more of a difference in rounding.
    is_fine = all(type(w) is nn.Parameter and w.itemsize > 2 for w in model.parameters())
    tolerance = 0.01 if is_fine else 0.125
    found, expected = (x.float().nan_to_num(0, 0, 0).clamp(-1e4, 1e4) for x in (found, expected))
    return bool((found - expected).norm() <= tolerance * expected.norm())
