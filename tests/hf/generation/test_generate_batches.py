"""Nothing is done to a batch unless its parts are proven not to affect each other."""

import pytest
import torch
from hf_generation import (
    END,
    LLAMA,
    VOCABULARY,
    assert_same_generation,
    batch,
    pair_of,
    small_model,
)
from torch import nn

from ragged_compile.hf.independence import of_generator

pytestmark = pytest.mark.filterwarnings("error:ragged_compile")

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 8}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "factor": 4.0}
DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 10.0, "factor": 8.0}


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_step(path, function, kind="llama"):
    model = small_model(kind)
    model.set_submodule(path, nn.Sequential(model.get_submodule(path), Applying(function)))
    return model


def quantised(granularity):
    from torchao import quantization

    model = small_model("llama")
    granularity = getattr(quantization, granularity)()
    config = quantization.Int8DynamicActivationInt8WeightConfig(granularity=granularity)
    quantization.quantize_(model, config)
    return model


MOE = LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}
# Each with the first of sequences, padding and prefixes that is not proven, if any.
MODELS = {
    "llama": (lambda: small_model("llama"), None),
    "eager attention": (lambda: small_model("gpt2", attn_implementation="eager"), None),
    "bfloat16": (lambda: small_model("mistral").bfloat16(), None),
    "t5": (lambda: small_model("t5"), None),
    "experts": (lambda: small_model("mixtral", MOE), None),
    "scales by row": (lambda: quantised("PerRow"), None),
    "scales by tensor": (lambda: quantised("PerTensor"), "sequences"),
    "long rope": (
        lambda: small_model("llama", LLAMA | {"rope_parameters": LONG_ROPE}),
        "sequences",
    ),
    "dynamic rope": (
        lambda: small_model(
            "llama", LLAMA | {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 8}
        ),
        "sequences",
    ),
    "batch mean": (lambda: with_step("model.layers.1.mlp", lambda x: x - x.mean(0)), "sequences"),
    "peak": (lambda: with_step("model.layers.1.mlp", lambda x: x / x.abs().max()), "sequences"),
    "batch size": (lambda: with_step("model.norm", lambda x: x / x.shape[0]), "sequences"),
    "length mean": (
        lambda: with_step("model.embed_tokens", lambda x: x + x.mean(1, keepdim=True)),
        "padding",
    ),
    "encoder's padding": (
        lambda: with_step(
            "decoder.block.1.layer.1.EncDecAttention.v", lambda x: x + x.mean(1, True), "t5"
        ),
        "padding",
    ),
    "looking ahead": (
        lambda: with_step("model.layers.0.mlp", lambda x: x + x[:, -1:]),
        "prefixes",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_proof_holds_where_it_should_and_nowhere_else(name):
    build, unproven = MODELS[name]
    found = of_generator(build())._asdict()
    assert next((field for field, reason in found.items() if reason), None) == unproven, found


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("long rope", "length mean") else pytest.mark.slow)
        for name, (_, unproven) in MODELS.items()
        if unproven
    ],
)
@pytest.mark.filterwarnings("ignore:ragged_compile.*could not be compiled")
def test_a_model_whose_sequences_affect_each_other_gives_stock_tokens(name, monkeypatch):
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    stock, fast = pair_of(MODELS[name][0]())
    inputs = batch(stock, (26, 6, 5, 26))
    inputs["input_ids"][3, :20] = inputs["input_ids"][0, :20]

    def longest_end_first(row, ids):
        return [END] if row in (0, 3) else list(range(3, VOCABULARY))

    settings = {"max_new_tokens": 6, "prefix_allowed_tokens_fn": longest_end_first}
    assert torch.equal(fast.generate(**inputs, **settings), stock.generate(**inputs, **settings))
    if name == "scales by tensor":
        # Its rounding to int8 makes a whole step of a change in the last bit, in stock too.
        settings = {"max_new_tokens": 7, "num_beams": 2}
        assert fast.generate(**inputs, **settings).equal(stock.generate(**inputs, **settings))
    else:
        assert_same_generation(stock, fast, inputs, num_beams=2)


def test_the_proof_is_made_again_when_the_model_changes():
    stock, fast = pair_of(small_model("llama"))
    assert_same_generation(stock, fast, batch(stock, (6, 3)))
    for model in (stock, fast):
        model.model.norm = nn.Sequential(model.model.norm, Applying(lambda x: x - x.mean(0)))
    assert_same_generation(stock, fast, batch(stock, (6, 3)))
