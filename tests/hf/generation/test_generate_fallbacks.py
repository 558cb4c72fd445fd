"""What `generate` does not accelerate runs stock, for that call only, and says why."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from hf_generation import LLAMA, TOKENS, assert_same_generation, batch, pair_of, small_model

from ragged_compile import hf
from ragged_compile.hf.generation import graphs
from ragged_compile.hf.generation.decoder import PagedDecoder
from ragged_compile.hf.generation.failures import BACKOFF
from ragged_compile.hf.versions import CACHE
from ragged_compile.testing import record_graphs

pytestmark = pytest.mark.filterwarnings("error:ragged_compile")


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")


def with_new_setting(model):
    model.generation_config.some_new_mode = 3


def with_hook(model):
    model.model.norm.register_forward_hook(lambda module, inputs, output: output * 2)


@pytest.mark.parametrize(
    ("change", "settings", "reason"),
    [
        (None, {"output_hidden_states": True}, "output_hidden_states is set"),
        (None, {"use_cache": False}, "called without a cache"),
        (None, {"cache_implementation": "static"}, "the cache is a StaticCache"),
        (None, {"penalty_alpha": 0.5}, "penalty_alpha is set"),
        (None, {"is_causal": False}, "is_causal is set"),
        (with_new_setting, {}, "some_new_mode is set"),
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
            assert_same_generation(stock, fast, batch(stock, (6, 6)), **{"num_beams": 2} | settings)
    assert sum("ragged_compile" in str(warning.message) for warning in caught) == 1


def test_a_layer_that_fails_to_compile_in_mid_call_is_finished_the_stock_way(monkeypatch):
    stock, fast = pair_of(small_model("llama"))

    def fail(*arguments):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(PagedDecoder, "_run_program", fail)
    with pytest.raises(RuntimeError, match="no such kernel"):
        fast.generate(**batch(stock, (6, 3)), min_new_tokens=2, max_new_tokens=2)
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    with pytest.warns(UserWarning, match="could not be compiled .*no such kernel"):
        assert_same_generation(stock, fast, batch(stock, (6, 3)), num_beams=3)


def test_a_model_that_cuts_its_own_input_is_not_given_pages_for_all_of_it(lenient):
    config = transformers.XLMConfig(vocab_size=48, emb_dim=16, n_layers=2, n_heads=2)
    stock, fast = pair_of(transformers.XLMWithLMHeadModel(config).eval())
    with pytest.warns(UserWarning, match="stores another number of tokens|each layer once"):
        assert_same_generation(stock, fast, batch(stock, (6, 6)), max_new_tokens=3)


def test_a_hook_on_every_module_sees_the_stock_calls():
    stock, fast = pair_of(small_model("llama"))
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.warns(UserWarning, match="has a forward hook"),
    ):
        assert_same_generation(stock, fast, batch(stock, (6, 3)))


@pytest.mark.slow
def test_a_cache_of_another_dtype_falls_back_for_that_call_only(monkeypatch):
    stock, fast = pair_of(small_model("llama"))
    inputs = batch(stock, (6, 6))
    with torch.no_grad():
        cache = copy.deepcopy(stock).bfloat16()(inputs["input_ids"][:, :4])[CACHE]
    odd = inputs | {CACHE: cache}
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        fast.generate(**copy.deepcopy(odd), max_new_tokens=2)
    monkeypatch.delenv("RAGGED_COMPILE_STRICT")
    with pytest.warns(UserWarning, match="could not be compiled for this call"):
        for _ in range(3):
            assert_same_generation(stock, fast, odd)
    with record_graphs() as log:
        assert_same_generation(stock, fast, inputs, max_new_tokens=1)
    assert log.graphs == 1


def test_a_compile_that_keeps_failing_is_tried_again_but_seldom(lenient, monkeypatch):
    stock, fast = pair_of(small_model("llama"))
    inputs, attempts = batch(stock, (6, 6)) | {"max_new_tokens": 1}, []

    def fail(*arguments):
        attempts.append(None)
        raise RuntimeError("no such kernel")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="no such kernel"):
        patch.setattr(graphs, "compile_graph", fail)
        for _ in range(1 + BACKOFF):
            assert torch.equal(fast.generate(**inputs), stock.generate(**inputs))
    assert len(attempts) == 2
    with record_graphs() as log:
        fast.generate(**inputs)
    assert log.graphs == 1


def test_a_model_with_a_search_of_its_own_says_so():
    class Echo(transformers.LlamaForCausalLM):
        def generate(self, input_ids):
            return input_ids

    model = hf.accelerate(Echo(transformers.LlamaConfig(**TOKENS, **LLAMA)).eval())
    with pytest.warns(UserWarning, match="Echo has a search of its own"):
        assert model.generate(torch.ones(1, 2)).shape == (1, 2)


def test_a_report_gives_the_reason_for_running_stock():
    model, reason = small_model("llama"), "is_causal is set"
    with pytest.warns(UserWarning, match=reason):
        report = hf.report(model, **batch(model, (3,)), max_new_tokens=2, is_causal=False)
    assert reason in str(report) and "no tensor work" not in str(report)


@pytest.mark.slow
def test_transformers_is_imported_only_for_a_model_that_generates():
    code = "import sys, ragged_compile.hf; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
