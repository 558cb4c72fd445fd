"""A small random model of every type in transformers that can generate, against stock.

python tests/hf/generation/every_generator.py [TYPE ...] prints how each one fares.
"""

import copy
import sys
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

if __name__ == "__main__":
    sys.path += [str(Path(__file__).parents[2] / "support")]

from architectures import SMALL
from forcing import runner_forced

from ragged_compile import hf
from ragged_compile.hf.versions import CACHE

_TABLES = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
CLASSES = {
    kind: name
    for table in reversed(_TABLES)
    for kind, name in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").items()
    if isinstance(name, str)
}
MOST_PARAMETERS = 30_000_000
END, LENGTHS = 2, (9, 4, 6, 7)

_SMALL = SMALL | {
    "use_cache": True,
    "is_decoder": True,
    "sliding_window": 6,
    "initializer_range": 0.1,
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers", "depth"], 2),
    **dict.fromkeys(["encoder_num_hidden_layers", "decoder_num_hidden_layers"], 2),
    **dict.fromkeys(["encoder_num_attention_heads", "decoder_num_attention_heads"], 4),
    **dict.fromkeys(["encoder_num_key_value_heads", "decoder_num_key_value_heads"], 4),
    **dict.fromkeys(["n_routed_experts", "moe_num_experts", "zero_expert_num"], 4),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["moe_topk", "moe_k", "top_k_experts"], 2),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "hidden_size_per_layer_input"], 8),
    **dict.fromkeys(["ffn_hidden_size", "expert_ffn_hidden_size", "intermediate_size_mlp"], 48),
    **dict.fromkeys(["embed_dim", "projection_dim", "out_hidden_size"], 32),
    # At their usual sizes, these make Mamba's scan take tens of gigabytes.
    **dict.fromkeys(["mamba_d_state", "state_size", "ssm_state_size"], 8),
    **dict.fromkeys(["mamba_chunk_size", "chunk_size"], 8),
    "vocab_size_per_layer_input": SMALL["vocab_size"],
    "num_kv_shared_layers": 0,
    "max_source_positions": 10,
    "num_mel_bins": 8,
}
# What a config works out from the sizes, if it is not given.
_DERIVED = ("layer_types", "mlp_layer_types", "no_rope_layers", "moe_layers", "qk_head_dim")
_CLEARED = ("suppress_tokens", "begin_suppress_tokens", "forced_eos_token_id")


class CannotRun(Exception):
    """In stock, at these sizes."""


def _shrunk(settings, **more):
    found = {}
    for name, given in settings.items():
        if isinstance(given, dict) and name.endswith(("_config", "encoder", "decoder")):
            found[name] = _shrunk(given, **more)
        elif name in more or (name in _SMALL and not isinstance(given, list | tuple)):
            found[name] = (_SMALL | more)[name]
        elif name not in _DERIVED:
            found[name] = None if name in _CLEARED else given
    if found.get("is_encoder_decoder"):
        found.pop("is_decoder", None)
    return found


def _tries(kind):
    model_class = getattr(transformers, CLASSES[kind])
    default = model_class.config_class().to_dict()
    for more in (
        {},
        {"num_key_value_heads": 4},
        {"num_hidden_layers": 4, "num_key_value_heads": 4},
    ):
        yield model_class, _shrunk(default, **more)


def _inputs(model):
    generator = torch.Generator().manual_seed(1)
    if model.main_input_name == "input_values":
        return {"input_values": torch.randn(len(LENGTHS), 4000, generator=generator)}
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(len(LENGTHS), 8, 20, generator=generator)}
    mask = (torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]).long()
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    ids = torch.randint(3, SMALL["vocab_size"], mask.shape, generator=generator)
    return {"input_ids": ids * mask, "attention_mask": mask}


def _call(model, **settings):
    torch.manual_seed(0)
    usual = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": END, "pad_token_id": 0}
    usual |= {"decoder_start_token_id": 1} if model.config.is_encoder_decoder else {}
    return model.generate(**usual | settings)


def padded(model):
    found = _call(model, **_inputs(model), return_dict_in_generate=True, output_logits=True)
    return found.sequences, found.logits


def beams(model):
    found = _call(
        model, **_inputs(model), num_beams=2, return_dict_in_generate=True, output_scores=True
    )
    return found.sequences, found.sequences_scores


def ended_row(model):
    """The longest prompt ends first."""

    def allowed(row, ids):
        return [END] if row == 0 else list(range(3, SMALL["vocab_size"]))

    return _call(model, **_inputs(model), prefix_allowed_tokens_fn=allowed)


def second_turn(model):
    inputs = _inputs(model)
    first = _call(model, **inputs, min_new_tokens=4, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, first.sequences[:, -2:]], 1)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    else:
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 6), value=1)
        inputs = {"input_ids": ids, "attention_mask": mask}
    inputs[CACHE] = first[CACHE]
    return _call(model, **inputs, return_dict_in_generate=True, output_logits=True).logits


def build(kind):
    failure = None
    try:
        for model_class, settings in _tries(kind):
            try:
                config = model_class.config_class.from_dict(settings)
                with torch.device("meta"):
                    if model_class(config).num_parameters() > MOST_PARAMETERS:
                        raise CannotRun("it stays too large")
                torch.manual_seed(0)
                model = model_class(config).eval()
                ended_row(copy.deepcopy(model))
                return model
            except Exception as error:
                failure = error
    except Exception as error:
        failure = error
    raise CannotRun(f"{type(failure).__name__}: {failure}"[:120])


def check(kind):
    """Compare every call that works in stock, and return what ran the stock way and why."""
    with warnings.catch_warnings(), runner_forced():
        warnings.simplefilter("ignore")
        stock = build(kind)
        ours = hf.accelerate(copy.deepcopy(stock))
        for call in (padded, beams, ended_row, second_turn):
            try:
                expected = call(stock)
            except Exception:
                continue
            message = lambda text, call=call: f"{call.__name__}: {text}"  # noqa: E731
            torch.testing.assert_close(
                call(ours), expected, rtol=2e-3, atol=2e-3, equal_nan=True, msg=message
            )
    engine = ours.generate.engine
    proofs = [reason for known in engine.known for reason in known.obstacles or () if reason]
    return [*ours.generate.notices, *proofs[:1], *list(engine.unlinked.values())[:1]]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for kind in sys.argv[1:] or CLASSES:
        torch.compiler.reset()
        try:
            verdict = "; ".join(["right", *check(kind)])
        except CannotRun as reason:
            verdict = f"not run: {reason}"
        except Exception as error:
            verdict = f"FAILED: {error!r}"
        print(f"{kind}: {' '.join(verdict.split())[:400]}", flush=True)
