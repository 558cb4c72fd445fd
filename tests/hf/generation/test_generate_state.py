"""What a caller can see of the cache and of the model, during a call and after it."""

import copy
import io
import pickle
import string
import sys

import pytest
import torch
import transformers
from hf_generation import assert_same_generation, batch, pair_of, small_model
from torch.testing import assert_close
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ragged_compile import hf
from ragged_compile.hf.generation import decoder
from ragged_compile.hf.generation.prefix_cache import PrefixCache
from ragged_compile.hf.versions import CACHE
from ragged_compile.testing import record_graphs

pytestmark = pytest.mark.filterwarnings("error:ragged_compile")


def measuring(cache, first_layer, step):
    return cache.get_seq_length(), first_layer.get_seq_length()


def reading(cache, first_layer, step):
    return cache.layers[-1].keys[:, :, -1].clone()


def editing(cache, first_layer, step):
    if step == 2:
        first_layer.values.mul_(0.5)
    if step == 4:
        cache.layers[1].keys = -cache.layers[1].keys


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_callback_sees_the_cache_that_was_passed(kind):
    stock, fast = pair_of(small_model(kind))

    def run(model, callback, beams):
        cache, seen = DynamicCache(config=model.config), []
        first_layer = cache.layers[0]

        def process(ids, scores):
            seen.append(callback(cache, first_layer, len(seen)))
            return scores

        settings = {CACHE: cache, "logits_processor": [process], "num_beams": beams}
        tokens = model.generate(
            **batch(stock, (7, 4)), min_new_tokens=7, max_new_tokens=7, **settings
        )
        return tokens, seen, first_layer.keys[:, :, -4:]

    for callback in (measuring, reading, editing):
        for beams in (1, 3):
            found, expected = (run(model, callback, beams) for model in (fast, stock))
            assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_saved_cache_is_an_ordinary_one(kind):
    stock, fast = pair_of(small_model(kind))
    expected, found = (
        result[CACHE] for result in assert_same_generation(stock, fast, batch(stock, (9, 9)))
    )
    assert b"ragged_compile" not in pickle.dumps(found)
    assert len(pickle.dumps(found)) < 1.05 * len(pickle.dumps(expected))
    torch.save(found, file := io.BytesIO())
    with torch.serialization.safe_globals([DynamicCache, DynamicLayer, DynamicSlidingWindowLayer]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    for other in (loaded, copy.deepcopy(found)):
        for layer, wanted in zip(other.layers, expected.layers, strict=True):
            assert type(layer) is type(wanted) and layer.get_seq_length() == wanted.get_seq_length()
            assert_close(
                (layer.keys, layer.values), (wanted.keys, wanted.values), rtol=1e-3, atol=1e-3
            )


def test_stop_strings_stay_accelerated():
    stock, fast = pair_of(small_model("llama"))
    letters = {letter: n for n, letter in enumerate(string.ascii_letters[:48])}
    words = transformers.GPT2Tokenizer(
        vocab=letters, merges=[], unk_token="a", bos_token="a", eos_token="a"
    )
    inputs = batch(stock, (6, 3))
    stop = string.ascii_letters[stock.generate(**inputs, max_new_tokens=3)[0, -1]]
    unstopped = stock.generate(**inputs, max_new_tokens=7)
    with record_graphs() as log:
        found, _ = assert_same_generation(stock, fast, inputs, stop_strings=[stop], tokenizer=words)
    assert log.graphs and found.sequences.count_nonzero() < unstopped.count_nonzero()


class Counting(torch.nn.Embedding):
    calls = 0

    def forward(self, ids):
        self.calls += 1
        return super().forward(ids) * self.steps.add_(1) / self.calls**2


@pytest.mark.parametrize("failing_pass", [0, 1, 4])
def test_a_fallback_starts_from_untouched_state(failing_pass, monkeypatch):
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    model = small_model("llama")
    model.model.embed_tokens.__class__ = Counting
    model.model.embed_tokens.register_buffer("steps", torch.zeros(()))
    (stock, fast), step, outputs = pair_of(model), decoder.PagedDecoder.step, []

    def fail_late(self, inputs):
        if len(outputs) == failing_pass:
            self.attempt.state.stack.twin.model.model._modules["norm"] = None
        outputs.append(step(self, inputs))
        return outputs[-1]

    monkeypatch.setattr(decoder.PagedDecoder, "step", fail_late)
    with pytest.warns(UserWarning, match="runs the stock way"):
        assert_same_generation(stock, fast, batch(stock, (6,)))
    assert fast.model.embed_tokens.calls == stock.model.embed_tokens.calls


def test_an_encoder_keeps_every_field_of_its_output():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 48}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_num_hidden_layers": 1, f"{part}_num_attention_heads": 2}
    model = transformers.MoonshineForConditionalGeneration(transformers.MoonshineConfig(**sizes))
    stock, fast = pair_of(model.eval())
    inputs = {"input_values": torch.randn(2, 4000)}
    assert_same_generation(stock, fast, inputs, num_beams=2)
    inputs["attention_mask"] = (torch.arange(4000) < torch.tensor([[4000], [2000]])).long()
    assert_same_generation(stock, fast, inputs, num_beams=2)
    inputs = {name: torch.cat([given, given.flip(0)]) for name, given in inputs.items()}
    ends = {"prefix_allowed_tokens_fn": lambda row, _: list(range(3, 48)) if row else [2]}
    ends |= {"eos_token_id": 2, "pad_token_id": 0, "max_new_tokens": 5}
    assert torch.equal(fast.generate(**inputs, **ends), stock.generate(**inputs, **ends))
    assert not hf.status(fast).fallbacks


def test_a_new_lora_strength_compiles_once_more_and_never_again():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    stock, fast = pair_of(peft.get_peft_model(small_model("llama"), config).eval())
    counts = []
    for strength in (1.0, 0.5, 3.0, 0.25, 2.0):
        for module in (*stock.modules(), *fast.modules()):
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.scaling["default"] = strength
        with record_graphs() as log:
            assert_same_generation(stock, fast, batch(stock, (6, 6)))
        counts.append(log.graphs)
    assert counts == [2, 2, 0, 0, 0]


def test_generate_works_after_an_interrupt_whose_traceback_is_held():
    stock, fast = pair_of(small_model("llama"), freeze=True, prefix_cache_tokens=32)
    prompts, held = (torch.randint(3, 48, (1, 24)) for _ in iter(int, 1)), []

    def interrupt(frame, event, called):
        if event == "c_call" and frame.f_code.co_name == "keep" and called.__name__ == name:
            raise KeyboardInterrupt

    fast.generate(next(prompts), max_new_tokens=2)
    for name in ("index_copy_", "cat", "append", "__exit__"):  # noqa: B007
        sys.setprofile(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt) as caught:
                fast.generate(next(prompts), max_new_tokens=2)
        finally:
            sys.setprofile(None)
        held.append(caught)
        assert_same_generation(stock, fast, {"input_ids": next(prompts)})
        assert fast.generate.engine.prefix_cache.count_tokens() <= 32


@pytest.mark.parametrize("held", range(1, 8))
def test_the_prefix_cache_works_after_its_pool_has_outgrown_the_limit(held):
    store, buffer = PrefixCache(32), torch.randn(32, 1, 4)
    store.keep(None, [0] * held, [buffer], torch.arange(held))
    pages = store._entries[0].pages  # as a traceback or another thread's frame may hold them
    store.keep(None, [1] * 32, [buffer], torch.arange(32))
    del pages
    store.keep(None, [2] * 32, [buffer], torch.arange(32))
    assert store.count_tokens() == 32 and torch.equal(store.find(None, [2] * 32)[0], buffer)


@pytest.mark.parametrize("setting", [{"use_cache": False}, {"cache_implementation": "static"}])
def test_a_model_that_falls_back_is_ready_and_says_why(setting):
    model = hf.accelerate(small_model("llama"))
    model.generation_config.update(**setting)
    assert not hf.status(model) and str(hf.status(model)) == "not ready"
    with pytest.warns(UserWarning, match="runs the stock way"):
        status, report = hf.status(hf.warm_up(model)), str(hf.report(model))
    assert status and status.graphs == 0
    assert str(status).startswith("ready, and generate runs the stock way, because the ")
    assert "Nothing needs to change" not in report and "cache" in report
