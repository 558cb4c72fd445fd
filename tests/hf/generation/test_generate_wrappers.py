"""Models that do more around the search: adapters, a dropped cache, a `generate` of their own."""

import peft
import pytest
import torch
import transformers
from hf_generation import LLAMA, TOKENS, assert_same_generation, batch, pair_of, slow, small_model

from ragged_compile import hf
from ragged_compile.hf.generation.decoder import PagedDecoder
from ragged_compile.hf.versions import CACHE

pytestmark = pytest.mark.filterwarnings("error:ragged_compile")


@pytest.fixture
def steps(monkeypatch):
    """An entry for each forward pass that runs over the pages."""
    step, calls = PagedDecoder.step, []

    def counting(*arguments):
        calls.append(None)
        return step(*arguments)

    monkeypatch.setattr(PagedDecoder, "step", counting)
    return calls


def lora(kind="llama", **settings):
    task = "SEQ_2_SEQ_LM" if kind == "t5" else "CAUSAL_LM"
    config = peft.LoraConfig(task_type=task, r=2, init_lora_weights=False, **settings)
    return peft.get_peft_model(small_model(kind), config).eval()


@pytest.mark.slow
def test_lora_is_accelerated_unmerged_and_follows_its_switches(steps):
    model = lora()
    model.add_adapter("other", peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False))
    stock, fast = pair_of(model.eval())
    inputs, lengths = batch(stock, (6, 6)), {"min_new_tokens": 4, "max_new_tokens": 4}

    def first_scores():
        return assert_same_generation(stock, fast, inputs, num_beams=2, **lengths)[1].scores[0]

    first = first_scores()
    with stock.disable_adapter(), fast.disable_adapter():
        disabled = first_scores()
    assert torch.equal(first_scores(), first)
    for model in (stock, fast):
        model.set_adapter("other")
    other = first_scores()
    assert not any(map(torch.allclose, (first, first, other), (disabled, other, disabled)))
    assert len(steps) == 4 * 4

    with pytest.warns(UserWarning, match="adapter_names"):
        assert_same_generation(stock, fast, inputs, adapter_names=["default", "other"])
    assert "generate" not in vars(hf.restore(fast).get_base_model())


def prompted(config):
    return peft.get_peft_model(
        small_model("llama"), config(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: lora("t5"),
        lambda: lora(target_modules=["q_proj", "lm_head", "embed_tokens"]),
        lambda: peft.get_peft_model(small_model("llama"), peft.IA3Config(init_ia3_weights=False)),
        lambda: prompted(peft.PromptTuningConfig),
        lambda: prompted(peft.PrefixTuningConfig),
    ],
    ids=["t5", "head", "ia3", "prompt", "prefix"],
)
def test_other_adapters(make, steps):
    stock, fast = pair_of(make().eval())
    assert_same_generation(stock, fast, batch(stock, (6, 3)), min_new_tokens=7)
    assert len(steps) >= 7


@pytest.mark.slow
def test_an_adapter_that_torch_cannot_trace_is_named(monkeypatch):
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    stock, fast = pair_of(lora(use_dora=True))
    with pytest.warns(UserWarning, match=r"could not be compiled .*integrations\.py:\d+"):
        assert_same_generation(stock, fast, batch(stock, (6, 3)))


@pytest.mark.slow
def test_merging_an_adapter_is_seen():
    stock, fast = pair_of(lora())
    inputs = batch(stock, (6, 6))
    assert_same_generation(stock, fast, inputs)
    for model in (stock, fast):
        model.merge_adapter()
    assert_same_generation(stock, fast, inputs)
    assert_same_generation(stock.merge_and_unload(), fast.merge_and_unload(), inputs)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(6, 6), slow((7, 3)), slow((12, 5))])
def test_phi3_stays_paged_past_its_original_length(lengths, steps):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    limits = {"original_max_position_embeddings": 8, "max_position_embeddings": 32}
    stock, fast = pair_of(small_model("phi3", LLAMA | limits | {"rope_parameters": rope}))
    inputs = batch(stock, lengths)
    expected, found = assert_same_generation(stock, fast, inputs, num_beams=2, min_new_tokens=7)
    assert len(steps) == 7 and type(found[CACHE]) is transformers.DynamicCache
    torch.testing.assert_close(
        found[CACHE].layers[1].keys, expected[CACHE].layers[1].keys, rtol=1e-3, atol=1e-3
    )


class Stateful(transformers.LlamaForCausalLM):
    """It searches twice, reads the cache in between, and passes state through attributes."""

    def generate(self, **inputs):
        self.calls = getattr(self, "calls", 0) + 1
        self.first_keys = super().generate(**inputs)[CACHE].layers[0].keys
        return super().generate(**inputs)

    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        self.model.length = input_ids.shape[1]
        return super().prepare_inputs_for_generation(input_ids, **kwargs)

    def forward(self, input_ids, attention_mask=None, **inputs):
        output = super().forward(input_ids, attention_mask, **inputs)
        output.logits = output.logits * self.model.length
        self.last_length = self.model.length
        return output


def test_a_generate_of_the_models_own_keeps_its_attributes_and_sees_a_stock_cache(steps):
    stock, fast = pair_of(Stateful(transformers.LlamaConfig(**TOKENS, **LLAMA)).eval())
    assert_same_generation(stock, fast, batch(stock, (6, 6)), min_new_tokens=7)
    assert len(steps) == 2 * 7
    assert (fast.calls, fast.last_length, fast.model.length) == (1, 12, 12)
    torch.testing.assert_close(fast.first_keys, stock.first_keys, rtol=1e-3, atol=1e-3)
