"""Drafts, chat turns, known prefixes, finished sequences, speech and images."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from hf_generation import END, LLAMA, TOKENS, VOCABULARY, batch, pair_of, slow, small_model
from hf_generation import assert_same_generation as assert_same

import ragged_compile
from ragged_compile import hf
from ragged_compile.hf.generation.decoder import PagedDecoder
from ragged_compile.hf.versions import CACHE
from ragged_compile.testing import assert_max_graphs

pytestmark = pytest.mark.filterwarnings("error:ragged_compile")


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Each model has graphs of its own, so these tests can keep those of `llamas`."""


@pytest.fixture(scope="module")
def warm_llamas():
    stock, fast = pair_of(small_model("llama"), freeze=True, prefix_cache_tokens=100)
    return stock, hf.warm_up(fast)


@pytest.fixture
def llamas(warm_llamas):
    ragged_compile.refresh()
    return warm_llamas


@pytest.fixture
def steps(monkeypatch):
    """The sequences and tokens of each forward pass over pages."""
    step, sizes = PagedDecoder.step, []

    def counting(self, inputs):
        tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        sizes.append(tokens if tokens is None else tuple(tokens.shape))
        return step(self, inputs)

    monkeypatch.setattr(PagedDecoder, "step", counting)
    return sizes


def tokens(count, seed):
    return torch.randint(3, VOCABULARY, (1, count), generator=torch.Generator().manual_seed(seed))


def prompts(*rows):
    ids = [torch.cat(parts, 1)[0] for parts in rows]
    ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_side="left")
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@pytest.mark.parametrize("kind", ["llama", slow("mistral"), slow("t5")])
def test_prompt_lookup_runs_over_the_pages(kind, llamas, steps):
    stock, fast = llamas if kind == "llama" else pair_of(small_model(kind))
    everything = torch.arange(3, VOCABULARY)[None]
    settings = {"prompt_lookup_num_tokens": 4, "min_new_tokens": 20, "max_new_tokens": 20}
    results = assert_same(stock, fast, prompts([everything, tokens(5, 0)]), **settings)
    assert kind == "t5" or (1, 5) in steps
    assert len({result[CACHE].get_seq_length() for result in results}) == 1


@pytest.mark.parametrize("is_accelerated", [False, True])
def test_an_assistants_drafts_are_checked_over_the_pages(is_accelerated, llamas, steps):
    stock, fast = llamas
    assistant = copy.deepcopy(stock)
    del assistant.model.layers[2]
    assistant.config.num_hidden_layers = 2
    assistant.generation_config.assistant_confidence_threshold = 0
    assistant.generation_config.num_assistant_tokens = 3
    inputs = batch(stock, (9,)) | {"max_new_tokens": 15}
    assistant = hf.accelerate(assistant) if is_accelerated else assistant
    found = fast.generate(**inputs, assistant_model=assistant)
    assert torch.equal(found, stock.generate(**inputs))
    assert (1, 4) in steps and (steps.count((1, 1)) > 4) == is_accelerated


def test_a_cache_that_goes_from_turn_to_turn_needs_no_graph_and_no_copy(llamas):
    stock, fast = llamas
    ids, cache, pools = tokens(6, 1), transformers.DynamicCache(), set()
    with assert_max_graphs(0):
        for turn, length in enumerate((5, 1, 12)):
            settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4}
            found = fast.generate(ids, **{CACHE: cache}, **settings)
            assert torch.equal(found, stock.generate(ids, **settings))
            pools.add(cache.layers[0].held.pool)
            ids = torch.cat([found, tokens(length, turn)], 1)
    assert len(pools) == 1


def test_a_prompt_that_begins_alike_computes_only_its_new_tokens(llamas, steps):
    stock, fast = llamas
    system = tokens(30, 2)
    _, first = assert_same(stock, fast, prompts([system, tokens(4, 3)]), min_new_tokens=7)
    steps.clear()
    with assert_max_graphs(0):
        assert_same(stock, fast, prompts([system, tokens(6, 4)]), max_new_tokens=1)
        assert_same(stock, fast, prompts([first.sequences, tokens(3, 5)]), max_new_tokens=1)
        assert_same(stock, fast, prompts([system]), max_new_tokens=1)
    assert steps == [(1, 6), (1, 4), (1, 1)]
    mixed = prompts([system, tokens(2, 6)], [tokens(9, 7)], [system[:, :20], tokens(5, 8)])
    for settings in ({}, {"num_beams": 2}):
        assert_same(stock, fast, mixed, **settings)


def test_the_prefix_cache_drops_what_was_used_longest_ago(llamas, steps):
    stock, fast = llamas
    first, second, third, long = (tokens(n, seed) for seed, n in enumerate((40, 40, 40, 150), 10))
    for ids in (first, second, first, third, first, second, long, long):
        assert_same(stock, fast, prompts([ids]), max_new_tokens=1)
        assert fast.generate.engine.prefix_cache.count_tokens() <= 100
    assert [length for _, length in steps] == [40, 40, 1, 40, 1, 40, 150, 50]


def double_a_weight(model):
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight.mul_(2)


def edit_a_weight_unseen(model):
    model.model.layers[0].self_attn.v_proj.weight.data[1, 0] += 3
    ragged_compile.refresh()


def scale_the_rope(model):
    model.model.rotary_emb.attention_scaling *= 1.5


@pytest.mark.parametrize("change", [double_a_weight, edit_a_weight_unseen, scale_the_rope])
def test_a_changed_model_reuses_nothing(change, llamas, steps):
    stock, fast = llamas
    assert_same(stock, fast, prompts([tokens(20, 20)]), max_new_tokens=1)
    for model in llamas:
        change(model)
    assert_same(stock, fast, prompts([tokens(20, 20)]), max_new_tokens=1)
    assert steps == [(1, 20), (1, 20)]


def test_a_prompt_that_is_more_than_its_tokens_reuses_nothing_and_says_why(llamas, steps):
    stock, fast = llamas
    inputs = prompts([tokens(20, 21)])
    assert_same(stock, fast, inputs, max_new_tokens=1)
    embedded = stock.get_input_embeddings()(inputs["input_ids"]).detach() * 2
    holed = inputs["attention_mask"] * (torch.arange(20) != 3)
    others = [{"position_ids": torch.arange(20)[None] * 2}, {"attention_mask": holed}]
    with pytest.warns(UserWarning, match="the prefix cache is not used, because"):
        for other in (*others, {"inputs_embeds": embedded}):
            assert_same(stock, fast, inputs | other, max_new_tokens=1)
    assert steps[1:] == [(1, 20), (1, 20), None]


def test_threads_share_the_prefix_cache(llamas):
    stock, fast = llamas
    calls = [prompts([tokens(25, n % 3), tokens(5, n)]) | {"max_new_tokens": 5} for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: fast.generate(**call), calls))
    assert all(torch.equal(found, stock.generate(**call)) for found, call in zip(results, calls))


def test_the_prefix_cache_is_checked_and_a_copy_starts_empty(llamas):
    for options, message in (({}, "needs freeze=True"), ({"prefix_cache_tokens": -1}, "from 0")):
        with pytest.raises(ValueError, match=message):
            hf.accelerate(llamas[0], **{"prefix_cache_tokens": 5} | options)
    with pytest.raises(ValueError, match="is for generate"):
        hf.accelerate(torch.nn.Linear(2, 2), freeze=True, prefix_cache_tokens=5)
    store = pickle.loads(pickle.dumps(llamas[1])).generate.engine.prefix_cache
    assert (store.limit, store.count_tokens()) == (100, 0)


def test_prompts_of_one_call_share_their_beginnings_and_their_pages(llamas, steps):
    stock, fast = llamas
    system, branch = tokens(20, 30), tokens(18, 31)
    rows = [[system, branch, tokens(3, 32)], [tokens(7, 33)], [system, tokens(4, 34)]]
    inputs = prompts(*rows, [system, branch, tokens(5, 35)], [system, tokens(4, 36)])
    _, found = assert_same(stock, fast, inputs, max_new_tokens=1)
    distinct = 20 + 18 + 3 + 7 + 4 + 5 + 4
    assert sum(count * length for count, length in steps) == distinct
    assert len(found[CACHE].layers[0].held.table.unique()) == distinct + 1  # one is for padding


@pytest.mark.parametrize("kind", ["llama", slow("t5")])
@pytest.mark.parametrize("settings", [{}, {"do_sample": True}])
def test_sequences_that_have_ended_cost_nothing(kind, settings, llamas, steps):
    stock, fast = llamas if kind == "llama" else pair_of(small_model(kind))
    call = batch(stock, (9, 3, 6, 5, 9, 2, 7, 4)) | settings
    call |= {"max_new_tokens": 25, "eos_token_id": list(range(5, 12))}
    results = [(torch.manual_seed(0), model.generate(**call))[1] for model in (stock, fast)]
    assert torch.equal(*results)
    assert steps[-1][0] < 8 or kind == "t5"
    steps.clear()
    assert_same(stock, fast, call, max_new_tokens=25)  # their scores are returned
    assert steps[-1] == (8, 1)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_in_a_callback_leaves_the_model_and_the_caches_usable(error, llamas):
    stock, fast = llamas
    ids, cache, endless = tokens(8, 40), transformers.DynamicCache(), {"suppress_tokens": [END]}

    def fail_late(input_ids, scores):
        if input_ids.shape[1] == 11:
            raise error
        return scores

    for given in ({CACHE: cache}, {}):
        with pytest.raises(error):
            fast.generate(ids, logits_processor=[fail_late], max_new_tokens=9, **endless | given)
    expected = stock.generate(ids, max_new_tokens=9, **endless)
    assert cache.get_seq_length() == 11
    start = {"input_ids": expected[:, :12], "attention_mask": torch.ones(1, 12, dtype=torch.long)}
    assert torch.equal(
        fast.generate(**start, **{CACHE: cache}, max_new_tokens=5, **endless), expected
    )
    assert torch.equal(fast.generate(ids, max_new_tokens=9, **endless), expected)


def test_whisper_is_paged_and_its_beams_share_the_audio():
    sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 2, "max_source_positions": 10}
    sizes |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "init_std": 0.3}
    config = transformers.WhisperConfig(**TOKENS, **sizes, decoder_start_token_id=3)
    stock = transformers.WhisperForConditionalGeneration(config).eval()
    stock.generation_config.update(begin_suppress_tokens=[4, 99], suppress_tokens=[5, 6])
    stock, fast = pair_of(stock)
    call = {"input_features": torch.randn(2, 80, 20), "num_beams": 3, "max_new_tokens": 6}
    assert torch.equal(fast.generate(**call), stock.generate(**call))
    assert hf.status(fast).graphs == 3


@pytest.mark.slow
def test_the_speech_pipeline_with_timestamps_and_long_audio():
    pipe = transformers.pipeline(
        "automatic-speech-recognition", "openai/whisper-tiny", device="cpu"
    )
    seconds = torch.arange(16000 * 40) / 16000
    audio = (torch.sin(1400 * seconds + 90 * torch.sin(9 * seconds)) * seconds.sin()).numpy()
    settings = {"num_beams": 2, "max_new_tokens": 12}
    calls = [(audio[:80000], False), (audio, True)]

    def transcribe():
        return [pipe(a.copy(), return_timestamps=t, generate_kwargs=settings) for a, t in calls]

    expected = transcribe()
    hf.accelerate(pipe, freeze=True)
    assert transcribe() == expected and hf.status(pipe)


@pytest.mark.slow
def test_a_vision_language_model_pages_its_text_decoder(steps):
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    vision |= {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=vision | {"num_hidden_layers": 2},
        text_config={"model_type": "llama", **TOKENS, **LLAMA},
        image_token_index=2,
    )
    stock, fast = pair_of(transformers.LlavaForConditionalGeneration(config).eval())
    inputs = batch(stock, (9, 7))
    inputs["input_ids"][:, 3:7] = 2
    assert_same(stock, fast, inputs | {"pixel_values": torch.randn(2, 3, 8, 8)}, num_beams=2)
    assert steps[:2] == [(4, 9), (4, 1)]
