"""Few graphs, none traced twice, and a probe that says when they are there."""

import copy
import threading

import pytest
import torch
import transformers
from hf_models import TEXTS, batch, tiny
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch.testing import assert_close

from ragged_compile import cache, hf
from ragged_compile.testing import assert_max_graphs


@pytest.fixture
def encoder(saved):
    return SentenceTransformer(saved("BertModel"), device="cpu")


def test_every_way_to_encode_shares_one_graph(encoder):
    def calls():
        return [
            encoder.encode(TEXTS[0]),
            encoder.encode(TEXTS),
            encoder.encode_query(TEXTS),
            encoder.encode_document(TEXTS[1]),
            encoder.encode(TEXTS, prompt="it is "),
            encoder.encode(TEXTS[:3], prompt="on ", batch_size=2),
        ]

    expected = calls()
    hf.accelerate(encoder, codegen="aten")
    with assert_max_graphs(1):
        assert_close(calls(), expected)


def test_a_prompt_that_pooling_leaves_out_is_still_left_out(encoder):
    encoder.set_pooling_include_prompt(False)
    expected = encoder.encode(TEXTS[0], prompt="it is ")
    assert_close(hf.accelerate(encoder, codegen="aten").encode(TEXTS[0], prompt="it is "), expected)


def test_a_lone_text_stays_alone_once_the_model_may_mix_sequences(encoder):
    class Centre(torch.nn.Module):
        def forward(self, x):
            return x - x.mean((0, 1))

    stock = copy.deepcopy(encoder)
    hf.accelerate(encoder, codegen="aten").encode(TEXTS[0])
    for model in (stock, encoder):
        model[0].model.embeddings.dropout = Centre()
    assert_close(encoder.encode(TEXTS[0]), stock.encode(TEXTS[0]))


def test_a_lone_text_stays_alone_under_scales_for_the_whole_tensor(encoder):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, PerTensor, quantize_

    quantize_(encoder, Int8DynamicActivationInt8WeightConfig(granularity=PerTensor()))
    expected = encoder.encode(TEXTS[0])
    assert_close(hf.accelerate(encoder, codegen="aten").encode(TEXTS[0]), expected)


def test_a_model_that_torch_cannot_trace_is_ready_and_says_why(encoder):
    model = hf.accelerate(torch.ao.quantization.quantize_dynamic(encoder, {torch.nn.Linear}))
    assert not hf.status(model)
    assert hf.status(hf.warm_up(model)) and "cannot trace its quantised" in str(hf.status(model))


def test_one_pair_is_scored_by_the_graph_for_many(saved):
    model = CrossEncoder(saved("BertForSequenceClassification"), device="cpu")
    pairs = [(text, TEXTS[0]) for text in TEXTS]
    expected = model.predict(pairs), model.predict(pairs[0])
    hf.accelerate(model, codegen="aten")
    with assert_max_graphs(1):
        assert_close((model.predict(pairs), model.predict(pairs[0])), expected)


@pytest.mark.slow
def test_encode_is_loaded_unless_the_config_or_a_class_has_changed(saved, monkeypatch):
    def start(**config):
        model = SentenceTransformer(saved("BertModel"), device="cpu", config_kwargs=config)
        expected = model.encode(TEXTS)
        with cache.outcomes() as found:
            assert_close(hf.accelerate(model).encode(TEXTS), expected)
        return [outcome.what for outcome in found]

    assert start() == ["stored"]
    assert start() == ["loaded"]
    assert start(hidden_act="relu") == ["stored"]
    output = transformers.models.bert.modeling_bert.BertOutput
    monkeypatch.setattr(output, "forward", lambda self, x, skip: self.dense(x) - skip)
    assert start() == ["stored"]


SETTINGS = {"T5ForConditionalGeneration": {"num_decoder_layers": 2, "decoder_start_token_id": 0}}


@pytest.mark.parametrize(
    "kind",
    [
        "LlamaForCausalLM",
        pytest.param("GPT2LMHeadModel", marks=pytest.mark.slow),
        pytest.param("T5ForConditionalGeneration", marks=pytest.mark.slow),
    ],
)
def test_generate_is_loaded(kind):
    inputs = {**batch(5, 5), "min_new_tokens": 4, "max_new_tokens": 4}
    for fate in ("stored", "loaded"):
        model = tiny(kind, num_hidden_layers=2, **SETTINGS.get(kind, {}))
        expected = model.generate(**inputs)
        with cache.outcomes() as found:
            assert torch.equal(hf.accelerate(model).generate(**inputs), expected)
        assert {outcome.what for outcome in found} == {fate}, found
        assert hf.status(model).graphs == len(found)


def test_status_says_when_a_model_is_ready(encoder):
    def seen_from_a_probe():
        found = []
        probe = threading.Thread(target=lambda: found.append(hf.status(encoder)))
        probe.start()
        probe.join()
        return found[0].accelerated, bool(found[0]), found[0].graphs

    assert seen_from_a_probe() == (False, False, 0)
    hf.accelerate(encoder, codegen="aten")
    assert seen_from_a_probe() == (True, False, 0)

    during, preprocess = [], encoder.preprocess
    encoder.preprocess = lambda *a, **k: during.append(seen_from_a_probe()) or preprocess(*a, **k)
    hf.warm_up(encoder)
    assert during[-1] == (True, False, 1)
    assert seen_from_a_probe() == (True, True, 1)
    torch.compiler.reset()
    assert seen_from_a_probe() == (True, False, 0)
