"""A Llama model on llama.cpp, in BF16 and in Q8_0.

Build it for your CPU, since a prebuilt one is several times slower:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python
"""

from __future__ import annotations

import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

FORMATS = {"llama.cpp": "BF16", "llama.cpp, int8": "Q8_0"}


def _write(model: Any, path: Path, kind: str) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its rotary embedding turns neighbours, where transformers' turns halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
            weight = weight.flatten(0, 2)
        stored = gguf.GGMLQuantizationType[kind if weight.dim() == 2 else "F32"]
        data = gguf.quantize(weight.numpy(), stored)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _generate(llama: Any, prompts: list[list[int]], count: int) -> list[list[int]]:
    answers = []
    for prompt in prompts:
        llama.reset()  # or it would reuse the prompt of the last round
        answers.append([*itertools.islice(llama.generate(prompt, temp=0), count)])
    return answers


def generators(model: Any) -> dict[str, Callable[[list[list[int]], int], list[list[int]]]]:
    """Each takes prompts and a number of tokens, and searches greedily."""
    from llama_cpp import Llama

    found, threads = {}, torch.get_num_threads()
    settings = {"n_ctx": 1024, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
    with tempfile.TemporaryDirectory() as folder:
        for name, kind in FORMATS.items():
            _write(model, path := Path(folder, f"{kind}.gguf"), kind)
            found[name] = functools.partial(_generate, Llama(str(path), **settings))
    return found
