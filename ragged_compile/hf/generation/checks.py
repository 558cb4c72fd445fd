"""The models and settings that paged generation is known to get right. The rest runs stock."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ragged_compile._torch.modules import forward_hooks_of
from ragged_compile.frontend.quantised import untraceable_layer
from ragged_compile.hf.overrides import Override
from ragged_compile.ops import support


class Unsupported(Exception):
    """Why a call has to run the stock way, worded to follow "because", and then any advice."""

    # Dynamo cannot trace a constructor that calls the base's.
    def __str__(self) -> str:
        return str(self.args[0])

    @property
    def advice(self) -> str:
        return "".join(self.args[1:])


# The model's inputs that have one entry for each sequence and token.
PER_TOKEN_INPUTS = """input_ids inputs_embeds attention_mask position_ids token_type_ids
    decoder_input_ids decoder_attention_mask decoder_position_ids""".split()

# What a model turns into embeddings before its first layer, or into positions.
OTHER_MODALITIES = """mm_encoder_outputs pixel_values pixel_values_videos pixel_attention_mask
    image_sizes image_sizes_videos image_grid_thw video_grid_thw mm_token_type_ids""".split()

# Under any value of these, the search only steps the model and reorders its beams.
_SAFE_SETTINGS = {
    *PER_TOKEN_INPUTS,
    *OTHER_MODALITIES,
    *"""inputs generation_config logits_processor stopping_criteria prefix_allowed_tokens_fn
    streamer tokenizer trust_remote_code encoder_outputs cache past_key_values use_cache
    logits_to_keep prefill_chunk_size max_length max_new_tokens min_length min_new_tokens max_time
    stop_strings do_sample num_beams early_stopping length_penalty num_return_sequences
    temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff
    repetition_penalty encoder_repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    bad_words_ids sequence_bias suppress_tokens begin_suppress_tokens forced_bos_token_id
    forced_eos_token_id exponential_decay_length_penalty remove_invalid_values renormalize_logits
    watermarking_config guidance_scale negative_prompt_ids negative_prompt_attention_mask
    pad_token_id bos_token_id eos_token_id decoder_start_token_id
    return_dict_in_generate output_scores output_logits""".split(),
    # With these it also checks drafts, and crops those that it rejects.
    *"""prompt_lookup_num_tokens max_matching_ngram_size assistant_model assistant_tokenizer
    is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    assistant_lookbehind target_lookbehind""".split(),
    # Whisper's generate has turned these into a prompt and logits processors.
    *"""alignment_heads forced_decoder_ids is_multilingual lang_to_id task_to_id language task
    max_initial_timestamp_index no_timestamps_token_id prev_sot_token_id return_timestamps
    return_token_timestamps condition_on_prev_tokens prompt_condition_type num_frames
    compression_ratio_threshold logprob_threshold no_speech_threshold
    force_unique_generate_call""".split(),
    # These have no effect without a cache that is refused.
    *"""cache_config max_cache_len compile_config disable_compile continuous_batching_config
    transformers_version""".split(),
}
# These are safe at some values only.
_SAFE_VALUES: dict[str, Sequence[Any]] = {
    **dict.fromkeys(("output_attentions", "output_hidden_states", "synced_gpus"), (False,)),
    **dict.fromkeys(("low_memory", "token_healing", "use_mtp"), (False,)),
    **dict.fromkeys(("diversity_penalty", "penalty_alpha"), (0,)),
    "num_beam_groups": (1,),
    # Each only chooses a class of cache, which is checked when the cache arrives.
    "cache_implementation": ("dynamic", "hybrid", "offloaded", "quantized", "static"),
}
# transformers leaves these in place after it has recorded outputs, or trained with checkpoints.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")


def settings_of(model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Whatever is set for one search, among these or by the model's config."""
    outputs = ("output_attentions", "output_hidden_states")
    found = {**given, **{name: True for name in outputs if getattr(model.config, name, False)}}
    return {name: x for name, x in found.items() if x is not None and not name.startswith("_")}


def check_settings(model: Any, settings: Mapping[str, Any]) -> None:
    # What is not text goes through the encoder, and the decoder never sees it.
    encoder_input = model.main_input_name if model.config.is_encoder_decoder else None
    for name, setting in settings.items():
        if name in _SAFE_SETTINGS or name == encoder_input:
            continue
        if isinstance(setting, int | float | str) and setting in _SAFE_VALUES.get(name, ()):
            continue
        reason = f"{name} is set, which the accelerated search does not support"
        raise Unsupported(reason, f"Leave {name} unset if you do not need it.")


def check_step(inputs: Mapping[str, Any]) -> None:
    """A kind of assistant may ask the model for more than the search's settings do."""
    for name in ("output_attentions", "output_hidden_states", "return_shared_kv_states"):
        if inputs.get(name):
            raise Unsupported(f"the search asks the model for {name}")


def refusal_of(model: Any, modules: Mapping[str, nn.Module]) -> Unsupported | None:
    """For a model that does more than its classes say, or that expects to see every call."""
    if not support.ATTENTION_KERNEL.runs_on(model.device):
        return Unsupported(f"there are no kernels for {model.device.type}")
    if layer := untraceable_layer([model]):
        return Unsupported(f"the model has a quantised {layer}, which torch cannot trace")
    if hasattr(model, "_reorder_cache"):
        return Unsupported("the model reorders its cache in its own way")
    for path, module in modules.items():
        name = path or "the model"
        if module.training and isinstance(module, nn.Dropout) and module.p > 0:
            return Unsupported(f"{name} is in training mode, with dropout", "Call model.eval().")
        forward = vars(module).get("forward")
        if forward is not None and not _is_own_forward(forward, module):
            return Unsupported(f"the forward of {name} has been replaced")
        for hook in forward_hooks_of(module):
            hook = getattr(hook, "func", hook)
            hook_name = getattr(hook, "__name__", type(hook).__name__)
            if hook_name not in _IDLE_HOOKS or not hook.__module__.startswith("transformers."):
                return Unsupported(
                    f"{name} has a forward hook ({hook_name})", "Remove it to serve."
                )
    return None


def _is_own_forward(forward: Callable[..., Any], module: nn.Module) -> bool:
    if isinstance(forward, Override):
        return forward.replaced is None or _is_own_forward(forward.replaced, module)
    # A library that has undone its wrapper leaves the bound method behind.
    return forward == type(module).forward.__get__(module)


@contextmanager
def refusing_randomness(is_training: bool) -> Iterator[None]:
    """Refuse a forward pass that draws random numbers, as dropout under any name does.

    Beams that share a prompt would share its draws. The generator is put back for the stock pass.
    """
    before = torch.get_rng_state() if is_training else None
    try:
        yield
        if before is not None and not torch.equal(before, torch.get_rng_state()):
            raise Unsupported("the model is in training mode, with dropout", "Call model.eval().")
    except Exception:
        if before is not None:
            torch.set_rng_state(before)
        raise
