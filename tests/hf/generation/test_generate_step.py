"""A decode step is one program, for which one layer of each kind is traced."""

import pytest
import torch
from hf_generation import LLAMA, assert_same_generation, batch, pair_of, slow, small_model
from torch import nn

from ragged_compile.runner import Runner
from ragged_compile.testing import assert_max_graphs

pytestmark = pytest.mark.filterwarnings("error:ragged_compile")


@pytest.fixture
def runs(monkeypatch):
    """The program of each call of the runner."""
    call, programs = Runner.__call__, []

    def counting(runner, *inputs):
        programs.append(runner.program)
        return call(runner, *inputs)

    monkeypatch.setattr(Runner, "__call__", counting)
    return programs


def count(program, op):
    return sum(instruction.op == op for instruction in program.instructions)


GEMMA = LLAMA | {"head_dim": 8, "sliding_window": 4, "num_hidden_layers": 6}


@pytest.mark.parametrize(
    ("kind", "settings", "traced"),
    [
        ("llama", LLAMA | {"num_hidden_layers": 6}, 1),
        slow("gemma2", GEMMA, 2),
        slow("t5", None, 2),
        slow("gpt2", None, 1),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, slow(torch.inference_mode)])
def test_a_step_is_one_call_from_the_embedding_to_the_logits(kind, settings, traced, mode, runs):
    stock, fast = pair_of(small_model(kind, settings))
    with mode():
        assert_same_generation(stock, fast, batch(stock, (9, 3)), min_new_tokens=7)
    layers, attentions = len(fast.generate.engine._latest.stack.stubs), 1 + (kind == "t5")
    assert all(program is runs[-1] for program in runs[-5:])
    assert count(runs[-1], "ragged::_attention") == layers * attentions
    assert count(runs[-1], "aten::embedding") >= 1
    (graph,) = (bound.graph.program for bound in fast.generate.shelves["step"].bounds[:1])
    assert count(graph, "ragged::_attention") == traced * attentions


def test_one_sequence_runs_on_the_program_for_many(runs):
    stock, fast = pair_of(small_model("llama"))
    assert_same_generation(stock, fast, batch(stock, (9, 3)))
    with assert_max_graphs(0):
        for length in (4, 11):
            assert_same_generation(stock, fast, batch(stock, (length,)), min_new_tokens=7)


class Squeezing(nn.Module):
    def forward(self, x):
        return x * x.sum(-1).squeeze().dim()


class Averaging(nn.Module):
    def forward(self, x):
        return x - x.mean(0) / 2


@pytest.mark.parametrize("extra", [Squeezing, Averaging])
def test_one_sequence_gets_its_own_program_where_the_batch_matters(extra):
    model = small_model("llama")
    model.model.norm = nn.Sequential(model.model.norm, extra())
    stock, fast = pair_of(model)
    for lengths in ((9, 3), (5,)):
        assert_same_generation(stock, fast, batch(stock, lengths), min_new_tokens=3)
    assert fast.generate.shelves["step"].count == 2


def changed(change):
    model = small_model("llama")
    stock = type(model.model.layers[0])
    kind = type("Changed", (stock,), {"forward": change(stock.forward)})
    for layer in model.model.layers:
        layer.__class__ = kind
    return model


def by_its_number(forward):
    return lambda self, x, **given: forward(self, x, **given) / (1 + self.self_attn.layer_idx)


def remembering(forward):
    def run(self, x, **given):
        self.last = x.sum()
        return forward(self, x, **given)

    return run


def editing_what_all_share(forward):
    def run(self, x, **given):
        given["position_embeddings"][1].mul_(0.5)
        return forward(self, x, **given)

    return run


def editing_its_input(forward):
    return lambda self, x, **given: forward(self, x.mul_(0.5), **given)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (by_its_number, "a layer computes with its number"),
        (remembering, None),
        (editing_what_all_share, "is edited in place"),
        slow(editing_its_input, "is edited in place"),
    ],
)
def test_a_layer_that_cannot_stand_for_the_others_runs_by_itself(change, reason):
    stock, fast = pair_of(changed(change))
    assert_same_generation(stock, fast, batch(stock, (6, 6)), min_new_tokens=7)
    assert fast.generate.shelves["decode_layer"].count
    if reason is not None:
        assert any(reason in why for why in fast.generate.engine.unlinked.values())
    else:
        for ours, theirs in zip(fast.model.layers, stock.model.layers):
            torch.testing.assert_close(ours.last, theirs.last, rtol=1e-3, atol=1e-3)


def test_layers_that_differ_in_a_setting_are_traced_apart(runs):
    model = small_model("llama", LLAMA | {"num_hidden_layers": 5})
    for layer in model.model.layers[1::2]:
        layer.self_attn.scaling *= 3
    model.model.layers[4].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    stock, fast = pair_of(model)
    assert_same_generation(stock, fast, batch(stock, (6, 6)), min_new_tokens=3)
    assert count(runs[-1], "ragged::_attention") == 5


def test_a_callback_that_calls_the_model_gets_the_stock_result():
    stock, fast = pair_of(small_model("llama"))

    def run(model):
        def contrast(ids, scores):
            return scores - model(ids[:, -3:]).logits.mean(1) / 2

        return model.generate(**batch(stock, (6, 3)), logits_processor=[contrast], max_new_tokens=5)

    assert torch.equal(run(fast), run(stock))
