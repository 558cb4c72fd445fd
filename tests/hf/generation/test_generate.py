import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from hf_generation import (
    LLAMA,
    PAD,
    REPORT,
    SMALL,
    VOCABULARY,
    assert_pages_are_read_in_place,
    assert_same_generation,
    batch,
    pair_of,
    slow,
    small_model,
)
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, DynamicCache

import ragged_compile
from ragged_compile import hf
from ragged_compile.hf.generation.decoder import PagedDecoder
from ragged_compile.hf.versions import CACHE
from ragged_compile.report import recording
from ragged_compile.testing import assert_max_graphs

pytestmark = pytest.mark.filterwarnings("error:ragged_compile")


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Each model has graphs of its own, so these tests can keep those of `llamas`."""


@pytest.fixture(scope="module")
def llamas():
    return pair_of(small_model("llama"))


# No top_k: a tie at its edge, within rounding, would make one score finite and the other not.
SEARCHES = [
    {},
    {"do_sample": True, "top_k": 0, "temperature": 0.7, "num_return_sequences": 3},
    {"num_beams": 3},
    {"num_beams": 4, "num_return_sequences": 2, "early_stopping": True, "eos_token_id": [5, 9, 17]},
    {
        "num_beams": 2,
        "do_sample": True,
        "top_k": 0,
        "repetition_penalty": 1.3,
        "output_logits": True,
    },
    {"num_beams": 3, "max_new_tokens": 40, "min_new_tokens": 40},
]


@pytest.mark.parametrize("kind", [slow("llama"), "gpt2", slow("mistral"), slow("t5")])
def test_every_search_gives_the_stock_result(kind):
    stock, fast = pair_of(small_model(kind))
    with recording() as report:
        for settings in SEARCHES:
            assert_same_generation(stock, fast, batch(stock, (9, 3, 6)), **settings)
    assert_pages_are_read_in_place(report)


def test_one_graph_serves_every_layer_and_step_and_any_new_size():
    stock, fast = pair_of(small_model("llama"))
    with assert_max_graphs(2):
        assert_same_generation(stock, fast, batch(stock, (9, 3)), num_beams=3)
        assert_same_generation(stock, fast, batch(stock, (4, 30, 17)), max_new_tokens=50)
    with assert_max_graphs(0):
        assert_same_generation(stock, fast, batch(stock, (12,)), num_beams=2)


@pytest.mark.slow
def test_with_inductor_and_frozen_weights():
    stock, fast = pair_of(small_model("llama"), codegen="inductor", freeze=True)
    with assert_max_graphs(2):
        assert_same_generation(stock, fast, batch(stock, (9, 3)), num_beams=3, max_new_tokens=30)


class Collector:
    def __init__(self):
        self.pieces = []

    def put(self, tokens):
        self.pieces.append(tokens.tolist())

    def end(self):
        self.pieces.append("end")


@pytest.mark.slow
def test_other_ways_to_call_it(llamas):
    stock, fast = llamas
    inputs = batch(stock, (8, 5))
    streamers = [Collector(), Collector()]
    for model, streamer in zip((stock, fast), streamers):
        model.generate(inputs["input_ids"][:1], max_new_tokens=5, streamer=streamer)
    assert streamers[0].pieces == streamers[1].pieces and len(streamers[1].pieces) == 7

    embedded = stock.get_input_embeddings()(inputs["input_ids"]).detach()
    mask = inputs["attention_mask"]
    assert_same_generation(stock, fast, {"inputs_embeds": embedded, "attention_mask": mask})
    for other in (mask.flip(1), mask * (torch.arange(8) != 5)):
        assert_same_generation(stock, fast, inputs | {"attention_mask": other}, num_beams=2)
    for settings in (*SEARCHES, {"max_new_tokens": 1}, {"prefill_chunk_size": 4, "num_beams": 2}):
        assert_same_generation(stock, fast, inputs, **settings)
    config = transformers.GenerationConfig(num_beams=2, max_new_tokens=4, pad_token_id=PAD)
    assert torch.equal(*(m.generate(**inputs, generation_config=config) for m in (stock, fast)))


def test_each_prompt_is_computed_once_and_without_padding(llamas, monkeypatch):
    stock, fast = llamas
    step, sizes = PagedDecoder.step, []

    def counting_step(self, inputs):
        sizes.append(tuple(inputs["input_ids"].shape))
        return step(self, inputs)

    monkeypatch.setattr(PagedDecoder, "step", counting_step)
    assert_same_generation(stock, fast, batch(stock, (9, 3, 9)), num_beams=4, max_new_tokens=3)
    assert sizes == [(2, 9), (1, 3), (12, 1), (12, 1)]


def test_the_second_pass_of_guidance_says_that_it_is_stock(llamas):
    stock, fast = llamas
    with pytest.warns(UserWarning, match="the second pass of guidance_scale runs the stock way"):
        assert_same_generation(stock, fast, batch(stock, (9, 3)), guidance_scale=2.0)


def test_long_prompts_take_a_fraction_of_the_dense_memory(llamas):
    stock, fast = llamas
    lengths = {"min_new_tokens": 32, "max_new_tokens": 32}
    results = assert_same_generation(stock, fast, batch(stock, (550,)), num_beams=4, **lengths)
    dense, paged = (result[CACHE].layers[0] for result in results)
    pages = paged.held.pool.buffers[0]
    assert pages.nbytes < 0.35 * dense.keys.nbytes
    torch.testing.assert_close(paged.keys, dense.keys, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", ["llama", slow("mistral")])
def test_a_cache_that_was_handed_back_works_in_a_later_call(kind, llamas):
    stock, fast = llamas if kind == "llama" else pair_of(small_model(kind))
    inputs = batch(stock, (9, 4))
    expected, found = assert_same_generation(stock, fast, inputs, min_new_tokens=7)
    assert type(found[CACHE]) is DynamicCache
    ids = torch.cat([found.sequences, torch.full((2, 3), 7)], 1)
    mask = F.pad(inputs["attention_mask"], (0, 10), value=1)
    later = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 5, **REPORT}
    scores = stock.generate(**later, **{CACHE: copy.deepcopy(expected[CACHE])}).scores
    caches = (pickle.loads(pickle.dumps(found[CACHE])), expected[CACHE], found[CACHE])
    for model, cache in zip((stock, fast, fast), caches):
        result = model.generate(**later, **{CACHE: cache})
        torch.testing.assert_close(result.scores, scores, rtol=1e-3, atol=1e-3)
        assert result[CACHE] is cache and cache.get_seq_length() == result.sequences.shape[1] - 1


@pytest.mark.slow
def test_the_encoder_is_packed_and_beams_share_its_keys():
    stock, fast = pair_of(small_model("t5", SMALL["t5"] | {"num_layers": 1}))
    with recording() as report:
        _, found = assert_same_generation(stock, fast, batch(stock, (9, 3)), num_beams=3)
    assert any(r.fired for r in report.graphs[0].remarks if r.pass_name == "padding")
    table = found[CACHE].cross_attention_cache.layers[0].held.table
    assert table.shape == (6, 9) and len(table.unique()) == 2 * 9


def test_bad_input_raises_the_stock_error_and_spoils_nothing(llamas):
    stock, fast = llamas
    with pytest.raises(IndexError, match="index out of range"):
        fast.generate(torch.tensor([[3, VOCABULARY]]), max_new_tokens=2)
    with pytest.raises(ValueError, match="not used by the model"):
        fast.generate(torch.tensor([[3, 4]]), max_new_tokens=2, no_such_setting=1)
    assert_same_generation(stock, fast, batch(stock, (5,)), max_new_tokens=1)


@pytest.mark.slow
@pytest.mark.parametrize("freeze", [False, True])
def test_new_weights_are_seen_and_threads_can_share_a_model(freeze):
    stock, fast = pair_of(small_model("llama"), freeze=freeze)
    inputs = batch(stock, (7, 7)) | {"num_beams": 2, "max_new_tokens": 9}
    fast.generate(**inputs)
    weights = {name: weight.flip(0) for name, weight in stock.state_dict().items()}
    for model in (stock, fast):
        model.load_state_dict(weights, assign=True)
    ragged_compile.refresh(fast)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: fast.generate(**inputs), range(6)))
    assert all(torch.equal(result, stock.generate(**inputs)) for result in results)


def test_copies_get_their_own_generate_and_restore_leaves_nothing():
    stock, fast = pair_of(small_model("llama"))
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert other.generate.owner is other and other.generate.options == fast.generate.options
    assert inspect.signature(fast.generate) == inspect.signature(stock.generate)
    hf.restore(fast)
    assert vars(fast).keys() == vars(stock).keys()


OTHER_KINDS = {
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"head_dim": 8},
    "gemma2": LLAMA | {"head_dim": 8, "sliding_window": 4},
    "gemma3_text": LLAMA | {"head_dim": 8, "sliding_window": 4, "sliding_window_pattern": 2},
    "phi3": LLAMA,
    "gpt_neox": LLAMA,
    # It numbers its layers with layer_id.
    "gpt_neo": {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "initializer_range": 0.3}
    | {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "falcon": {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4},
    "bloom": {"hidden_size": 32, "n_layer": 3, "n_head": 4, "initializer_range": 0.3},
    "opt": LLAMA | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "gpt2": SMALL["gpt2"] | {"scale_attn_by_inverse_layer_idx": True},
    "bart": {"d_model": 32, "encoder_layers": 2, "decoder_layers": 3, "init_std": 0.3}
    | dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 48),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_other_architectures(kind):
    stock, fast = pair_of(small_model(kind, OTHER_KINDS[kind]))
    assert_same_generation(stock, fast, batch(stock, (9, 3, 6)), num_beams=3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_attention_that_is_written_out(kind):
    stock, fast = pair_of(small_model(kind, attn_implementation="eager"))
    with recording() as report:
        assert_same_generation(stock, fast, batch(stock, (9, 3)), num_beams=3)
    assert_pages_are_read_in_place(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google-t5/t5-small"]
)
def test_real_checkpoints(name):
    is_t5 = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    auto = AutoModelForSeq2SeqLM if is_t5 else AutoModelForCausalLM
    stock = auto.from_pretrained(name, dtype=torch.float32)
    stock, fast = pair_of(stock, codegen="inductor", freeze=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["translate English to German: The old house by the river is small.", "Why is it"]
    side = "right" if is_t5 else "left"
    inputs = dict(tokenizer(texts, padding=True, padding_side=side, return_tensors="pt"))
    with recording() as report:
        for settings in SEARCHES[:-1]:
            assert_same_generation(stock, fast, inputs, **settings)
    assert_pages_are_read_in_place(report)
