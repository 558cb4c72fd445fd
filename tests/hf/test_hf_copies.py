"""Copies and pickles of an accelerated model."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from hf_generation import batch as prompts
from hf_generation import pair_of, small_model
from hf_models import TEXTS, batch, tiny
from sentence_transformers import SentenceTransformer
from torch.testing import assert_close

from ragged_compile import cache, hf
from ragged_compile.hf import pickles
from ragged_compile.hf.versions import CACHE
from ragged_compile.testing import assert_max_graphs

FIXTURE = Path(__file__).with_name("accelerated_v1.pickle")


@pytest.mark.parametrize("make", [copy.copy, lambda model: model._replicate_for_data_parallel()])
@torch.no_grad()
def test_a_shallow_copy_runs_its_own_weights_on_the_same_graph(make):
    def with_another_head(model):
        twin = make(model)
        twin._modules = {**model._modules, "classifier": head}
        return twin

    stock = tiny("BertForSequenceClassification")
    fast, head, inputs = (
        hf.accelerate(copy.deepcopy(stock)),
        copy.deepcopy(stock.classifier),
        batch(5, 3),
    )
    head.weight.neg_()
    fast(**inputs)
    with assert_max_graphs(0):
        assert_close(
            with_another_head(fast)(**inputs).logits, with_another_head(stock)(**inputs).logits
        )
        assert_close(fast(**inputs).logits, stock(**inputs).logits)
    assert hf.restore(make(fast)) and hf.status(fast)


def test_a_shallow_copy_generates_under_its_own_config():
    def briefly(model):
        twin = copy.copy(model)
        twin.generation_config = transformers.GenerationConfig(max_new_tokens=2, pad_token_id=0)
        return twin.generate(**prompts(model, (6, 6)))

    stock, fast = pair_of(small_model("llama"))
    assert torch.equal(briefly(fast), briefly(stock)) and briefly(fast).shape == (2, 8)


def test_a_pickle_carries_its_programs(saved, monkeypatch):
    monkeypatch.setenv("RAGGED_COMPILE_CACHE_MB", "0")
    encoder = hf.accelerate(SentenceTransformer(saved("BertModel"), device="cpu"))
    chat = hf.accelerate(small_model("llama"))

    def answers(encoder, chat):
        return encoder.encode(TEXTS), chat.generate(**prompts(chat, (6, 3)), max_new_tokens=3)

    expected, stored = answers(encoder, chat), pickle.dumps((encoder, chat))
    torch.compiler.reset()
    with cache.outcomes() as found:
        assert_close(answers(*pickle.loads(stored)), expected)
    assert [outcome.what for outcome in found] == ["loaded"] * 3


def test_a_new_process_answers_from_a_pickle_without_tracing(saved, monkeypatch):
    """The parent is new too, since a graph depends on the classes of model that it has built."""
    monkeypatch.setenv("RAGGED_COMPILE_CACHE_MB", "0")
    monkeypatch.setenv("CXX", "none")  # which leaves even a tiny graph to the runner
    start = "import pickle, sys; from ragged_compile import cache, hf\n"
    parent = """from sentence_transformers import SentenceTransformer
hf.warm_up(model := hf.accelerate(SentenceTransformer(sys.argv[1], device="cpu")))
sys.stdout.buffer.write(pickle.dumps(model))"""
    worker = """with cache.outcomes() as found:
    pickle.load(sys.stdin.buffer).encode(["it", "of in"])
print(*(outcome.what for outcome in found))"""
    pickled = subprocess.check_output([sys.executable, "-c", start + parent, saved("BertModel")])
    printed = subprocess.check_output([sys.executable, "-c", start + worker], input=pickled)
    assert printed.split() == [b"loaded"]


def test_version_1_opens_whole():
    pytest.importorskip("kernels._internals", reason="transformers' own part of the file names it")
    found = pickle.loads(FIXTURE.read_bytes())
    chat, plain, past, tokens = (found[name] for name in ("chat", "plain", "cache", "tokens"))
    assert (chat.generate.options.freeze, chat.generate.prefix_cache_tokens) == (True, 40)
    assert plain.forward.fullgraph and plain.forward.options.skip_passes == ("sharing",)
    assert torch.equal(chat.generate(tokens[:, :4], max_new_tokens=4), tokens)
    assert hf.status(chat).graphs and not hf.status(chat).fallbacks

    stock = hf.restore(copy.deepcopy(chat))
    assert b"ragged_compile" not in pickle.dumps((stock, past))
    expected = stock(tokens[:, :-1])[CACHE]
    for layer, wanted in zip(past.layers, expected.layers, strict=True):
        assert_close((layer.keys, layer.values), (wanted.keys, wanted.values), rtol=1e-4, atol=1e-4)
    assert copy.copy(plain).forward.owner is not plain


def test_a_newer_format_is_refused_by_name(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickles, "FORMAT", pickles.FORMAT + 1)
        stored = pickle.dumps(hf.accelerate(torch.nn.Linear(2, 2)))
    with pytest.raises(ValueError, match="pickled by a newer ragged_compile"):
        pickle.loads(stored)
