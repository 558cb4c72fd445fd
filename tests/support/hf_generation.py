"""Small random models that generate, and a comparison of an accelerated one with its original."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from ragged_compile import hf
from ragged_compile.hf.versions import CACHE

VOCABULARY, PAD, END = 48, 0, 1
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": END, "bos_token_id": 2}
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}
SMALL = {
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 5},
    "gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 4, "initializer_range": 0.3},
    "t5": {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 3,
        "num_heads": 4,
        "decoder_start_token_id": PAD,
        "initializer_factor": 2.0,
    },
}
REPORT = {"return_dict_in_generate": True, "output_scores": True}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def small_model(kind, settings=None, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TOKENS | (settings or SMALL[kind]))
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return auto.from_config(config, **more).eval()


def pair_of(stock, **options):
    return stock, hf.accelerate(copy.deepcopy(stock), **options)


def batch(model, lengths):
    width = max(lengths)
    generator = torch.Generator().manual_seed(sum(lengths))
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=generator) * mask
    return {"input_ids": ids, "attention_mask": mask}


def assert_same_generation(stock, fast, inputs, **settings):
    results = []
    for model in (stock, fast):
        torch.manual_seed(7)
        given = copy.deepcopy(inputs) | REPORT | {"max_new_tokens": 7} | settings
        results.append(model.generate(**given))
    expected, found = results
    assert found.keys() == expected.keys()
    for name in expected.keys() - {CACHE}:
        torch.testing.assert_close(found[name], expected[name], rtol=1e-3, atol=1e-3)
    return expected, found


def assert_pages_are_read_in_place(report):
    remarks = [r for graph in report.graphs for r in graph.remarks if r.pass_name == "paging"]
    assert remarks and all(remark.fired for remark in remarks)
