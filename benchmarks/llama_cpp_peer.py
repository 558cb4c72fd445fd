"""A Llama model on llama.cpp, in BF16, Q8_0 and Q4_0.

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
# Takes prompts and a number of tokens, and searches greedily.
Generate = Callable[[list[list[int]], int], list[list[int]]]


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


def generate(llama: Any, prompts: list[list[int]], count: int) -> list[list[int]]:
    answers = []
    for prompt in prompts:
        llama.reset()  # or it would reuse the prompt of the last round
        answers.append([*itertools.islice(llama.generate(prompt, temp=0), count)])
    return answers


def _decode_together(context: Any, prompts: list[list[int]], count: int) -> list[list[int]]:
    """In one batch, as its server runs the requests that it has."""
    import llama_cpp as low
    import numpy as np

    low.llama_memory_clear(low.llama_get_memory(context), True)
    words = low.llama_vocab_n_tokens(low.llama_model_get_vocab(low.llama_get_model(context)))
    batch = low.llama_batch_init(sum(map(len, prompts)), 0, 1)
    texts, known = [list(prompt) for prompt in prompts], [0] * len(prompts)
    for _ in range(count):
        new = [(s, at) for s, text in enumerate(texts) for at in range(known[s], len(text))]
        for row, (s, at) in enumerate(new):
            batch.token[row], batch.pos[row], batch.n_seq_id[row] = texts[s][at], at, 1
            batch.seq_id[row][0], batch.logits[row] = s, at == len(texts[s]) - 1
        batch.n_tokens, known = len(new), list(map(len, texts))
        assert low.llama_decode(context, batch) == 0
        for row, (s, _) in enumerate(new):
            if batch.logits[row]:
                logits = np.ctypeslib.as_array(low.llama_get_logits_ith(context, row), [words])
                texts[s].append(int(logits.argmax()))
    low.llama_batch_free(batch)
    return [text[-count:] for text in texts]


def load(model: Any, kind: str, **settings: Any) -> Any:
    import llama_cpp as low

    threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
    with tempfile.TemporaryDirectory() as folder:
        _write(model, path := Path(folder, "wide.gguf"), "BF16" if kind == "Q4_0" else kind)
        if kind == "Q4_0":  # by its own tool, which keeps the head wider
            how, wide = low.llama_model_quantize_default_params(), path
            how.ftype, path = low.LLAMA_FTYPE_MOSTLY_Q4_0, Path(folder, "narrow.gguf")
            assert low.llama_model_quantize(bytes(wide), bytes(path), how) == 0
        return low.Llama(str(path), n_ctx=1024, verbose=False, **threads, **settings)


def generators(model: Any) -> dict[str, Generate]:
    return {name: functools.partial(generate, load(model, kind)) for name, kind in FORMATS.items()}


def batched_generator(model: Any, kind: str, sequences: int) -> Generate:
    import llama_cpp as low

    llama = load(model, kind)
    settings = llama.context_params
    settings.n_seq_max, settings.n_ctx, settings.n_batch = sequences, sequences * 256, 2048
    context = low.llama_init_from_model(llama.model, settings)
    return lambda prompts, count, _alive=llama: _decode_together(context, prompts, count)
