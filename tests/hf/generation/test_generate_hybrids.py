"""Recurrent state, shared keys and values, and experts, in the compiled step and outside it."""

import copy
import pickle
import sys
import warnings

import pytest
import torch
from every_generator import beams, ended_row, padded, second_turn
from hf_generation import LLAMA, assert_same_generation, batch, pair_of, small_model

from ragged_compile import hf
from ragged_compile.hf.generation import decoder
from ragged_compile.hf.versions import CACHE, COMPRESSED
from ragged_compile.runner import Runner

SIZES = LLAMA | {"num_hidden_layers": 5, "initializer_range": 0.2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 4}


def layers(other):
    return {"layer_types": [other, other, "full_attention", other, "full_attention"]}


KINDS = {
    "lfm2": SIZES | layers("conv") | {"block_auto_adjust_ff_dim": False},
    "qwen3_5_text": SIZES
    | layers("linear_attention")
    | dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 16)
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "gemma4_text": SIZES
    | {"num_hidden_layers": 9, "num_kv_shared_layers": 4, "sliding_window": 5}
    | {
        "layer_types": [
            *["sliding_attention"] * 3,
            *["full_attention", "sliding_attention"] * 2,
            *["full_attention"] * 2,
        ]
    }
    | {"head_dim": 8, "global_head_dim": 16}
    | {"vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 8},
    "granitemoehybrid": SIZES
    | layers("linear_attention")
    | MAMBA
    | {"num_local_experts": 4, "shared_intermediate_size": 48},
    "falcon_h1": SIZES | MAMBA | {"num_hidden_layers": 2, "mamba_d_ssm": 64},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 3, "state_size": 8},
    "mixtral": LLAMA | {"num_local_experts": 4},
}


def model_of(kind, **settings):
    return small_model(kind, KINDS[kind] | settings)


@pytest.fixture
def passes(monkeypatch):
    """The shapes of the tokens in each pass that has run layer by layer."""
    found, run = [], decoder._LayerByLayer.run_model

    def note(self, inputs):
        found.append(tuple(inputs["input_ids"].shape))
        return run(self, inputs)

    monkeypatch.setattr(decoder._LayerByLayer, "run_model", note)
    return found


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("kind", KINDS)
def test_each_step_is_one_program_and_equals_stock(kind, passes):
    stock, fast = pair_of(small_model(kind, KINDS[kind] | {"vocab_size": 99}), freeze=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ragged_compile")
        for call in (padded, beams, ended_row):
            torch.testing.assert_close(call(fast), call(stock), rtol=2e-3, atol=2e-3)
        assert all(tokens > 1 for _, tokens in passes)
        if kind != "mamba":  # which fails in stock
            torch.testing.assert_close(second_turn(fast), second_turn(stock), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("has_bias", [False, True])
def test_padding_is_dropped_only_if_it_leaves_no_state(has_bias, passes):
    """The biases are zero when the proof is made."""
    stock, fast = pair_of(model_of("lfm2", conv_bias=has_bias), codegen="aten")
    assert_same_generation(stock, fast, batch(stock, [7, 1, 3]), max_new_tokens=1)
    assert sorted(passes) == ([(3, 7)] if has_bias else [(1, 1), (1, 3), (1, 7)])
    for model in (stock, fast):
        for name, bias in model.named_parameters():
            bias.data += 0.5 * name.endswith("bias")
    _, found = assert_same_generation(stock, fast, batch(stock, [7, 1, 3]), num_beams=2)
    assert b"ragged" not in pickle.dumps(found[CACHE])


@pytest.mark.parametrize("failing_call", [1, 3, 6])
def test_a_fallback_starts_from_the_state_as_it_was(failing_call, monkeypatch):
    """The call is among those of the layers that attend, in the two prefills or a step."""
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    stock, fast = pair_of(model_of("lfm2"), codegen="aten")
    count, call_layer = iter(range(100)), decoder._LayerByLayer.call_layer

    def fail_once(self, stub, call):
        if stub.layer.is_attention_layer and next(count) == failing_call:
            raise RuntimeError("no")
        return call_layer(self, stub, call)

    monkeypatch.setattr(decoder._LayerByLayer, "call_layer", fail_once)
    with pytest.warns(UserWarning, match="runs the stock way"):
        assert_same_generation(stock, fast, batch(stock, [7, 3]))


def test_a_program_that_fails_midway_is_not_run_again(monkeypatch):
    stock, fast = pair_of(model_of("lfm2"))
    assert_same_generation(stock, fast, batch(stock, [4]))
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    monkeypatch.setattr(decoder.PagedDecoder, "_in_one_form", spoiling(monkeypatch))
    with pytest.raises(MemoryError):
        fast.generate(**batch(stock, [4]), max_new_tokens=3)


def spoiling(monkeypatch, in_one_form=decoder.PagedDecoder._in_one_form, run=Runner.__call__):
    def run_and_fail(*given):
        run(*given)
        raise MemoryError

    def before_a_step(*given):
        monkeypatch.setattr(Runner, "__call__", run_and_fail)
        return in_one_form(*given)

    return before_a_step


def linear_calls(call):
    with torch.profiler.profile() as profile:
        call()
    names = [event.name for event in profile.events()]
    return {name: names.count(name) for name in set(names)}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "mixtral"])
@pytest.mark.parametrize("precision", ["full", "int8"])
def test_a_call_that_cannot_be_paged_keeps_the_kernels_and_the_precision(kind, precision):
    stock = model_of(kind) if kind in KINDS else small_model(kind)
    fast = hf.accelerate(copy.deepcopy(stock), freeze=True, precision=precision)
    settings = batch(stock, [5, 3]) | {"use_cache": False, "max_new_tokens": 1}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    lost = f"still run on our kernels{', in int8' * (precision == 'int8')}. It pays for padding"
    with pytest.warns(UserWarning, match=lost):
        found = fast.generate(**settings).logits[0]
    error = (found - stock.generate(**settings).logits[0]).norm() / found.norm()
    assert 1e-4 < error < 0.2 if precision == "int8" else error < 1e-5
    calls = linear_calls(lambda: fast.generate(**settings))
    assert calls["ragged::_linear"] and not calls.keys() & {"aten::addmm", "aten::mm"}


def test_a_precision_that_cannot_be_applied_is_named():
    model = hf.accelerate(small_model("llama").double(), freeze=True, precision="int8")
    with pytest.warns(UserWarning, match='precision="int8" is not applied.*Leave output_h'):
        model.generate(**batch(model, [3]), max_new_tokens=1, output_hidden_states=True)


def test_drafts_are_refused_for_recurrent_state():
    stock, fast = pair_of(model_of("lfm2"))
    with pytest.warns(UserWarning, match="a rejected draft would have to be taken out"):
        assert_same_generation(stock, fast, batch(stock, [9]), prompt_lookup_num_tokens=2)


def test_the_prefill_of_a_delta_rule_runs_on_the_kernel_unless_a_trial_disagrees(monkeypatch):
    stock, fast = pair_of(model_of("qwen3_5_text"), codegen="aten")
    home, inputs = sys.modules[type(stock).__module__], batch(stock, [70])

    def scans():
        with torch.profiler.profile() as profile:
            assert_same_generation(stock, fast, inputs, max_new_tokens=1)
        return sum(event.name == "ragged::_delta_scan" for event in profile.events())

    assert [scans() for _ in range(3)][::2] == [4, 3]  # for each recurrent layer, after one trial
    monkeypatch.setattr(home, "l2norm", lambda x, dim, eps: x / 4)
    assert [scans() for _ in range(2)] == [1, 0]


@pytest.mark.skipif(not COMPRESSED, reason="this release of transformers has no such cache")
def test_compressed_keys_stay_in_the_stock_cache_beside_the_pages():
    sizes = dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim", "index_head_dim"], 16)
    sizes |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "num_key_value_heads": 4}
    sizes |= {"index_n_heads": 8, "index_topk": 6, "num_hidden_layers": 2}
    stock, fast = pair_of(small_model("deepseek_v32", LLAMA | sizes), codegen="aten")
    expected, found = assert_same_generation(stock, fast, batch(stock, [9, 12]), num_beams=2)
    assert not fast.generate.notices and found[CACHE].layers[0].is_paged
    layers = (pickle.loads(pickle.dumps(each[CACHE])).layers[1] for each in (found, expected))
    torch.testing.assert_close(
        *((x.keys, x.compressed_states) for x in layers), rtol=1e-3, atol=1e-3
    )
