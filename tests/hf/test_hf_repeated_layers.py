"""In training, a few layers are traced, and the program gets the others back."""

import copy
import logging
import pickle

import peft
import pytest
import torch
import transformers
from forcing import runner_forced
from hf_models import batch, tiny
from torch import nn
from torch.testing import assert_close

from ragged_compile import cache, hf
from ragged_compile.runner import lowering

pytestmark = pytest.mark.usefixtures("on_the_runner")


@pytest.fixture
def on_the_runner(monkeypatch):
    monkeypatch.setattr("ragged_compile.runner.cost.Estimate.favours_runner", True)
    with runner_forced():
        yield


def step(model, *args, **inputs):
    model.zero_grad()
    torch.manual_seed(1)
    loss = model(*args, **inputs)
    loss = loss if isinstance(loss, torch.Tensor) else loss.loss
    loss.backward()
    return loss, {name: weight.grad for name, weight in model.named_parameters()}


def graphs_of(model):
    return {name: shelf.count for name, shelf in model.forward.shelves.items() if shelf.count}


def examples(*lengths):
    inputs = batch(*lengths)
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def language_model(kind="LlamaForCausalLM", layers=9, **config):
    settings = {"use_cache": False, "initializer_range": 0.1, "num_key_value_heads": 1}
    return tiny(kind, num_hidden_layers=layers, **settings, **config).train()


def test_adapters_with_checkpoints_under_the_trainer(tmp_path):
    adapters = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    stock = peft.get_peft_model(language_model(), adapters)
    fast = hf.accelerate(copy.deepcopy(stock))
    usual = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.5, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, gradient_checkpointing=True, **usual
    )
    data = {"train_dataset": [{}] * 16, "data_collator": lambda _: examples(9, 4, 6)}
    for model in (stock, fast):
        transformers.Trainer(model, arguments, **data).train()
    assert_close(fast.state_dict(), stock.state_dict(), rtol=1e-3, atol=1e-5)
    assert graphs_of(fast) == {"loss, short": 1}
    (whole,) = fast.forward._repeated._state.short._whole.values()
    assert len(whole.program.checkpoints) == 9


@pytest.mark.sampled(one_in=2)
def test_layers_that_alternate():
    stock = language_model("Gemma2ForCausalLM", head_dim=8, sliding_window=3)
    fast = hf.accelerate(copy.deepcopy(stock), padding="ignore")
    for inputs in (examples(9, 4, 6), examples(3, 12)):
        assert_close(step(fast, **inputs), step(stock, **inputs), rtol=1e-3, atol=1e-5)
    assert graphs_of(fast) == {"unknown, short": 1}


@pytest.mark.sampled(one_in=2)
def test_dropout_draws_as_it_does_in_the_whole_graph():
    stock = tiny("BertForSequenceClassification", num_hidden_layers=7).train()
    inputs = batch(9, 4, 6) | {"labels": torch.tensor([0, 1, 1])}
    fast, whole = (hf.accelerate(copy.deepcopy(stock), codegen=name) for name in ("auto", "aten"))
    assert_close(step(fast, **inputs), step(whole, **inputs), rtol=1e-3, atol=1e-4)
    assert graphs_of(fast) == {"unknown, short": 1}


class Block(nn.Module):
    def __init__(self, number, uses):
        super().__init__()
        self.linear, self.layer_idx, self.uses = nn.Linear(8, 8), number, uses
        self.name, self.calls = f"layers.{number}.linear", 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, scale):
        if self.uses == "its number":
            scale = scale * (2 if self.layer_idx > 3 else 1)
        elif self.uses == "its name":
            scale = scale * (2 if self.name.startswith("layers.4") else 1)
        elif self.uses == "a counter":
            self.calls += 1
        self.total.add_(x.detach().sum())
        return x + self.linear(x).tanh() * scale


class Deep(nn.Module):
    def __init__(self, uses=None, depth=8):
        super().__init__()
        self.layers, self.uses = nn.ModuleList(Block(at, uses) for at in range(depth)), uses

    def forward(self, x):
        other = 0
        for at, layer in enumerate(self.layers):
            x = layer(x, 0.7 if self.uses == "another argument" and at == 4 else 0.5)
            if self.uses == "a tap" and at == 3:
                other = x
            elif self.uses == "a sum of the first" and at < 3:
                other = other + x
            elif self.uses == "an early exit" and at == 5:
                break
        if self.uses == "a weight from outside":
            other = self.layers[4].linear.bias
        return (x + other).square().mean()


def assert_like_stock(fast, stock):
    x = torch.randn(5, 8)
    assert_close(step(fast, x), step(stock, x))
    assert_close(fast.state_dict(), stock.state_dict())
    assert [layer.calls for layer in fast.layers] == [layer.calls for layer in stock.layers]


def test_the_graph_does_not_grow_with_depth_and_is_stored(monkeypatch):
    sizes, encode = [], lowering.encode
    monkeypatch.setattr(
        lowering,
        "encode",
        lambda graph, *rest: sizes.append(len(graph.nodes)) or encode(graph, *rest),
    )
    for depth in (8, 40):
        stock = Deep(depth=depth)
        assert_like_stock(fast := hf.accelerate(copy.deepcopy(stock)), stock)
    for again in (hf.accelerate(copy.deepcopy(stock)), pickle.loads(pickle.dumps(fast))):
        with cache.outcomes() as outcomes:
            assert_like_stock(again, copy.deepcopy(stock))
        assert [outcome.what for outcome in outcomes] == ["loaded"]
    assert len(sizes) == 2 and sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("uses", "reason"),
    [
        ("its number", "computes with its number"),
        ("its name", "computes with its number"),
        ("a counter", "changes its own attributes"),
        ("another argument", "given different things"),
        ("a tap", "used beyond the next layer"),
        ("a sum of the first", "between its layers"),
        ("an early exit", ""),
        ("a weight from outside", "from outside that layer"),
    ],
)
def test_near_misses_are_traced_whole_and_a_restart_knows(uses, reason, caplog):
    stock = Deep(uses)
    for expected in (["stored"], ["loaded"]):
        fast = hf.accelerate(copy.deepcopy(twin := copy.deepcopy(stock)))
        with caplog.at_level(logging.DEBUG, "ragged_compile"), cache.outcomes() as outcomes:
            assert_like_stock(fast, twin)
        assert graphs_of(fast) == {"unknown": 1} and reason in caplog.text
        assert uses == "a counter" or [outcome.what for outcome in outcomes] == expected


def _doubling(_, gradients):
    return (gradients[0] * 2,)


EDITS = {
    "a weight": lambda layer: setattr(layer.linear, "bias", nn.Parameter(torch.ones(8))),
    "an attribute": lambda layer: setattr(layer, "uses", "its number"),
    "freezing": lambda layer: layer.requires_grad_(False),
    "a hook": lambda layer: layer.linear.register_forward_hook(lambda _, __, x: -x),
    "a backward hook": lambda layer: layer.register_full_backward_pre_hook(_doubling),
    "a forward": lambda layer: setattr(layer.linear, "forward", torch.sin),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_a_layer_that_was_left_out_is_seen(edit):
    stock = Deep()
    assert_like_stock(fast := hf.accelerate(copy.deepcopy(stock)), stock)
    assert graphs_of(fast) == {"unknown, short": 1}
    for model in (stock, fast):
        EDITS[edit](model.layers[4])
    assert_like_stock(fast, stock)
