import copy
import io
import pickle
import threading
import warnings

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, DynamicCache

from ragged_compile.hf import generation
from ragged_compile.options import Options
from ragged_compile.report import recording
from ragged_compile.testing import assert_max_graphs

pytestmark = pytest.mark.filterwarnings("error:ragged_compile")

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


def small_model(kind, settings=None, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TOKENS, **(settings or SMALL[kind]))
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return auto.from_config(config, **more).eval()


def pair_of(stock, **options):
    fast = copy.deepcopy(stock)
    generation.install(fast, Options.parse({"codegen": "aten", **options}))
    return stock, fast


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
    for name in expected.keys() - {"cache"}:
        torch.testing.assert_close(found[name], expected[name], rtol=1e-3, atol=1e-3)
    return expected, found


SEARCHES = [
    {},
    {"do_sample": True, "top_k": 10, "num_return_sequences": 3},
    {"num_beams": 3},
    {"num_beams": 4, "num_return_sequences": 2, "early_stopping": True, "eos_token_id": [5, 9, 17]},
    {"num_beams": 2, "do_sample": True, "repetition_penalty": 1.3, "output_logits": True},
    {"num_beams": 3, "max_new_tokens": 40, "min_new_tokens": 40},
]


@pytest.mark.parametrize("kind", SMALL)
def test_every_search_gives_the_stock_result(kind):
    stock, fast = pair_of(small_model(kind))
    with recording() as report:
        for settings in SEARCHES:
            assert_same_generation(stock, fast, batch(stock, (9, 3, 6)), **settings)
    remarks = [r for graph in report.graphs for r in graph.remarks if r.pass_name == "paging"]
    assert remarks and all(remark.fired for remark in remarks)


def test_one_graph_serves_every_layer_and_step_and_any_new_size():
    stock, fast = pair_of(small_model("llama"))
    with assert_max_graphs(2):
        assert_same_generation(stock, fast, batch(stock, (9, 3)), num_beams=3)
        assert_same_generation(stock, fast, batch(stock, (4, 30, 17)), max_new_tokens=50)


def test_with_inductor_and_frozen_weights():
    stock, fast = pair_of(small_model("llama"), codegen="inductor", freeze=True)
    with assert_max_graphs(2):
        assert_same_generation(stock, fast, batch(stock, (9, 3)), num_beams=3, max_new_tokens=30)
