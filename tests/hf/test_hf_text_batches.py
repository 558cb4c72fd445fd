"""Calls of ``encode`` that run as one batch give the bits that each gives alone."""

import functools
import logging
import random
import threading
import time

import numpy as np
import pytest
import torch
from crowds import one_lane, together
from hf_models import TEXTS, WORDS, tiny, tokenizer
from sentence_transformers import SentenceTransformer

from ragged_compile import hf
from ragged_compile.hf.methods import Entry

_draw = random.Random(0)
MANY = [*TEXTS, *TEXTS[:2], *(" ".join(_draw.choices(WORDS[5:], k=k)) for k in (14, 31, 40, 60))]
MANY += [f"{MANY[-2]} it"]


@pytest.fixture(autouse=True)
def merged(monkeypatch):
    """The sizes of the merged batches. Calls are slow enough to meet."""
    sizes, run = [], Entry._run

    def slowly(self, known, args, keywords, is_merged=False):
        time.sleep(0.02)
        found = run(self, known, args, keywords, is_merged)
        sizes.extend([len(args[0])] * is_merged)
        return found

    monkeypatch.setattr(Entry, "_run", slowly)
    with one_lane():
        yield sizes


def encoder(folder, kind="BertModel", side="right", options=None, **config):
    tiny(kind, hidden_size=32, intermediate_size=64, **config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    model = SentenceTransformer(str(folder), device="cpu")
    model.tokenizer.padding_side = side
    return hf.accelerate(model, **{"freeze": True} if options is None else options)


def assert_the_same(calls):
    expected = [call() for call in calls]
    for _ in range(3):
        found = [future.result() for future in together(calls)]
        assert all(map(np.array_equal, found, expected))
    return found


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("threads", [2], indirect=True)
@pytest.mark.parametrize(
    ("kind", "precision"), [("BertModel", "full"), ("BertModel", "int8"), ("LlamaModel", "full")]
)
def test_each_call_gets_the_bits_that_it_gets_alone(kind, precision, threads, tmp_path, merged):
    model = encoder(tmp_path, kind, options={"freeze": True, "precision": precision})
    calls = [functools.partial(model.encode, texts) for texts in (*MANY, TEXTS)]
    settings = {"normalize_embeddings": True, "truncate_dim": 20, "prompt": "the and "}
    calls += [functools.partial(model.encode, text, **settings) for text in MANY[:4]]
    found = assert_the_same(calls)
    assert max(merged) >= 8
    assert all(each.base is None or each.base.size == each.size for each in found[:3])


def test_bad_input_fails_only_its_own_call(tmp_path, merged):
    model = encoder(tmp_path, vocab_size=len(WORDS) - 1)
    texts = ["the and", "it", "of in", WORDS[-1], "is for", "on"]
    model.encode("it")
    found = together([functools.partial(model.encode, text) for text in texts])
    assert [type(each.exception()) for each in found].count(IndexError) == 1
    assert np.array_equal(found[4].result(), model.encode(texts[4]))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"side": "left"}, "depends on its padding"),
        ({"hidden_act": "mish"}, "mish may round differently"),
        ({"options": {}}, "linear may round differently"),
        ({"options": {"freeze": True, "merge": False}}, ""),
    ],
    ids=str,
)
def test_near_misses_stay_apart(settings, reason, tmp_path, merged, caplog):
    model = encoder(tmp_path, **settings)
    with caplog.at_level(logging.DEBUG, "ragged_compile"):
        assert_the_same([functools.partial(model.encode, text) for text in MANY])
    assert not merged and reason in caplog.text


@pytest.mark.filterwarnings("ignore")
def test_no_call_waits_for_a_hook_of_another(tmp_path, merged):
    model, both = encoder(tmp_path), threading.Barrier(2)
    calls = [functools.partial(model.encode, text) for text in TEXTS[:2]]
    assert_the_same(calls)
    waiting = torch.compiler.disable(lambda *_: (both.wait(60), None)[1])
    model[0].auto_model.embeddings.register_forward_hook(waiting)
    for _ in range(2):
        assert all(future.result().shape == (32,) for future in together(calls))
