"""Small random transformers of many architectures, on padded text, images and audio.

python tests/support/architectures.py [NAME ...] checks each against eager, and prints a table.
"""

import os
import sys

import torch
import transformers as hf
import zoo
from blocks import check
from torch import nn

# A config takes those of these that it has.
SMALL = {
    "vocab_size": zoo.VOCABULARY,
    "pad_token_id": 0,
    "use_cache": False,
    **dict.fromkeys(["bos_token_id", "decoder_start_token_id", "cls_token_id"], 1),
    **dict.fromkeys(["eos_token_id", "sep_token_id"], 2),
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size"], 32),
    **dict.fromkeys(["word_embed_proj_dim", "pooler_hidden_size"], 32),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "d_inner"], 48),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 48),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "d_head", "rotary_dim"], 8),
    "num_key_value_heads": 2,
    "sliding_window": 4,
    "image_size": 16,
    "patch_size": 4,
}


class Image(zoo.Logits):
    def forward(self, pixels):
        return self.model(pixel_values=pixels).pooler_output


class Waveform(zoo.Logits):
    def forward(self, samples, mask):
        hidden = self.model(samples, attention_mask=mask).last_hidden_state
        frames = self.model._get_feature_vector_attention_mask(hidden.shape[1], mask)
        return zoo.mean_pool(hidden, frames)


class Spectrogram(zoo.Logits):
    def forward(self, features):
        return self.model(features).last_hidden_state.mean(1)


def images():
    """Letterboxed, which is all the padding that these models know."""
    return [(nn.functional.pad(torch.randn(n, 3, 16, 11), (0, 5)),) for n in (3, 2)]


def waveforms():
    masks = [torch.arange(n) < torch.tensor([[n], [n // 2], [n // 3]]) for n in (200, 160)]
    return [(torch.randn(mask.shape) * mask, mask.long()) for mask in masks]


def spectrograms(*shape):
    return lambda: [(nn.functional.pad(torch.randn(n, *shape), (0, 4)),) for n in (3, 2)]


def texts():
    return [zoo.make_batch(*sizes) for sizes in [("right", 3, 11), ("left", 4, 7), ("holes", 5, 9)]]


_WAVE = {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (5, 3)}
_WAVE |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
_TEXT = """albert bert bloom camembert convbert deberta deberta-v2 distilbert electra ernie
    falcon gemma gemma2 gemma3_text gpt2 gpt_neox gptj llama megatron-bert mistral modernbert mpnet
    olmo2 opt phi phi3 qwen2 qwen3 roberta roformer squeezebert starcoder2 xlm-roberta"""

# The model type, and for each its wrapper, its inputs, and what its config needs beyond SMALL.
ARCHITECTURES = {
    **{name: (zoo.Pooled, texts, {}) for name in _TEXT.split()},
    **{name: (zoo.Translated, texts, {}) for name in ("bart", "marian", "t5")},
    **{name: (Image, images, {}) for name in ("vit", "deit", "dinov2", "clip_vision_model")},
    "resnet": (Image, images, {"hidden_sizes": [8, 16], "depths": [1, 1]}),
    "convnext": (Image, images, {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}),
    "wav2vec2": (Waveform, waveforms, _WAVE),
    "hubert": (Waveform, waveforms, _WAVE),
    "whisper": (Spectrogram, spectrograms(8, 16), {"num_mel_bins": 8, "max_source_positions": 10}),
    "audio-spectrogram-transformer": (
        Spectrogram,
        spectrograms(24, 12),
        {"num_mel_bins": 16, "max_length": 24},
    ),
}


def build(name):
    wrapper, _, settings = ARCHITECTURES[name]
    known = hf.AutoConfig.for_model(name).to_dict()
    config = hf.AutoConfig.for_model(
        name, **{k: v for k, v in SMALL.items() if k in known} | settings
    )
    model = hf.AutoModel.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return wrapper(model.encoder if name == "whisper" else model).eval()


def describe(name):
    """Check the model against eager, and say how much of it is packed, and why no more."""
    torch.manual_seed(0)
    calls = ARCHITECTURES[name][1]()
    with torch.no_grad():
        report = check(build(name), calls, graphs=None, tolerance=3e-4)
    if len(calls[0]) == 1:
        return "no", "it takes no padding mask"
    reasons = dict.fromkeys([*report.refused("graph"), *report.refused("padding")])
    if report.breaks:
        reasons = {"its graph breaks": None}
    packed = "no" if not report.fired("padding") else "in part" if reasons else "yes"
    return packed, "; ".join(reasons)


def table_row(name):
    return "| {} | {} | {} |".format(name, *describe(name))


if __name__ == "__main__":
    os.environ["RAGGED_COMPILE_STRICT"] = "1"
    for name in sys.argv[1:] or ARCHITECTURES:
        print(table_row(name), flush=True)
