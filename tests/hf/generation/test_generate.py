import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, DynamicCache

import ragged_compile
from ragged_compile.hf import generation
from ragged_compile.hf.generation.decoder import PagedDecoder
from ragged_compile.hf.generation.replay import LayerRunner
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


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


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


def assert_pages_are_read_in_place(report):
    remarks = [r for graph in report.graphs for r in graph.remarks if r.pass_name == "paging"]
    assert remarks and all(remark.fired for remark in remarks)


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


@pytest.mark.parametrize("kind", ["llama", "gpt2", slow("mistral"), slow("t5")])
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
    with assert_max_graphs(1):  # for steps with no mask
        assert_same_generation(stock, fast, batch(stock, (12,)), num_beams=2)


def test_with_inductor_and_frozen_weights():
    stock, fast = pair_of(small_model("llama"), codegen="inductor", freeze=True)
    with assert_max_graphs(2):
        assert_same_generation(stock, fast, batch(stock, (9, 3)), num_beams=3, max_new_tokens=30)


@pytest.mark.parametrize(("kind", "leaders"), [("llama", 1), slow("t5", 2)])
def test_after_the_first_step_most_layers_skip_their_guards(kind, leaders, monkeypatch):
    stock, fast = pair_of(small_model(kind))
    run_guarded, calls = LayerRunner._run_guarded, []

    def counting(*arguments):
        calls.append(None)
        return run_guarded(*arguments)

    monkeypatch.setattr(LayerRunner, "_run_guarded", counting)
    assert_same_generation(stock, fast, batch(stock, (9, 3)), num_beams=3, min_new_tokens=7)
    assert len(calls) == 3 + 5 * leaders


class Collector:
    def __init__(self):
        self.pieces = []

    def put(self, tokens):
        self.pieces.append(tokens.tolist())

    def end(self):
        self.pieces.append("end")


def test_other_ways_to_call_it():
    stock, fast = pair_of(small_model("llama"))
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
    assert_same_generation(stock, fast, inputs, max_new_tokens=1)
    config = transformers.GenerationConfig(num_beams=2, max_new_tokens=4, pad_token_id=PAD)
    assert torch.equal(*(m.generate(**inputs, generation_config=config) for m in (stock, fast)))


def test_each_prompt_is_computed_once_and_without_padding(monkeypatch):
    stock, fast = pair_of(small_model("llama"))
    step, sizes = PagedDecoder.step, []

    def counting_step(self, inputs):
        sizes.append(tuple(inputs["input_ids"].shape))
        return step(self, inputs)

    monkeypatch.setattr(PagedDecoder, "step", counting_step)
    assert_same_generation(stock, fast, batch(stock, (9, 3, 9)), num_beams=4, max_new_tokens=3)
    assert sizes == [(2, 9), (1, 3), (12, 1), (12, 1)]


def test_long_prompts_take_a_fraction_of_the_dense_memory():
    stock, fast = pair_of(small_model("llama"))
    lengths = {"min_new_tokens": 32, "max_new_tokens": 32}
    results = assert_same_generation(stock, fast, batch(stock, (550,)), num_beams=4, **lengths)
    dense, paged = (result.cache.layers[0] for result in results)
    pages, _ = paged.states[0]
    assert pages.nbytes < 0.35 * dense.keys.nbytes
    torch.testing.assert_close(paged.keys, dense.keys, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", ["llama", slow("mistral")])
def test_a_cache_that_was_handed_back_works_in_a_later_call(kind):
    stock, fast = pair_of(small_model(kind))
    inputs = batch(stock, (9, 4))
    expected, found = assert_same_generation(stock, fast, inputs, min_new_tokens=7)
    assert type(found.cache) is DynamicCache
    ids = torch.cat([found.sequences, torch.full((2, 3), 7)], 1)
    mask = F.pad(inputs["attention_mask"], (0, 10), value=1)
    later = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 5, **REPORT}
    scores = stock.generate(**later, cache=copy.deepcopy(expected.cache)).scores
    caches = (pickle.loads(pickle.dumps(found.cache)), expected.cache, found.cache)
    for model, cache in zip((stock, fast, fast), caches):
        result = model.generate(**later, cache=cache)
        torch.testing.assert_close(result.scores, scores, rtol=1e-3, atol=1e-3)
        assert result.cache is cache and cache.get_seq_length() == result.sequences.shape[1] - 1


def test_the_encoder_is_packed_and_beams_share_its_keys():
    stock, fast = pair_of(small_model("t5"))
    with recording() as report:
        _, found = assert_same_generation(stock, fast, batch(stock, (9, 3)), num_beams=3)
    assert any(r.fired for r in report.graphs[0].remarks if r.pass_name == "padding")
    _, table = found.cache.cross_attention_cache.layers[0].states[0]
    assert table.shape == (6, 9) and len(table.unique()) == 2 * 9


def with_hook(model):
    model.model.norm.register_forward_hook(lambda module, inputs, output: output * 2)


@pytest.mark.parametrize(
    ("change", "settings", "reason"),
    [
        (None, {"output_hidden_states": True}, "output_hidden_states is set"),
        (None, {"use_cache": False}, "called without a cache"),
        (None, {"cache_implementation": "static"}, "the cache is a StaticCache"),
        (with_hook, {}, "model.norm has a forward hook"),
        (torch.nn.Module.train, {}, "training mode, with dropout"),
    ],
)
def test_what_is_not_supported_runs_the_stock_way_with_one_warning(change, settings, reason):
    stock, fast = pair_of(small_model("llama", LLAMA | {"attention_dropout": 0.1}))
    for model in (stock, fast) if change else ():
        change(model)
    with pytest.warns(UserWarning, match=reason) as caught:
        for _ in range(2):
            assert_same_generation(stock, fast, batch(stock, (6, 3)), num_beams=2, **settings)
    assert sum("ragged_compile" in str(warning.message) for warning in caught) == 1


def test_a_layer_that_fails_to_compile_in_mid_call_is_finished_the_stock_way(monkeypatch):
    stock, fast = pair_of(small_model("llama"))

    def fail(*arguments):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(LayerRunner, "__call__", fail)
    with pytest.warns(UserWarning, match="could not be compiled .*no such kernel"):
        assert_same_generation(stock, fast, batch(stock, (6, 3)), num_beams=3)


def test_bad_input_raises_the_stock_error_and_spoils_nothing():
    stock, fast = pair_of(small_model("llama"))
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


def test_copies_get_their_own_generate_and_uninstall_leaves_nothing():
    stock, fast = pair_of(small_model("llama"))
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert other.generate.model is other and other.generate.options == fast.generate.options
    assert inspect.signature(fast.generate) == inspect.signature(stock.generate)
    generation.uninstall(fast)
    assert vars(fast).keys() == vars(stock).keys()
    with pytest.raises(TypeError, match="a model that can generate"):
        generation.install(stock.model, Options())


OTHER_KINDS = {
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"head_dim": 8},
    "gemma2": LLAMA | {"head_dim": 8, "sliding_window": 4},
    "gemma3_text": LLAMA | {"head_dim": 8, "sliding_window": 4, "sliding_window_pattern": 2},
    "phi3": LLAMA,
    "gpt_neox": LLAMA,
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
