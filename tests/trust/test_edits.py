"""Every way in sees every edit of a model: in one process, and after a restart."""

import copy

import pytest
import torch
import transformers
from edits import EDITS, OF_FROZEN_WEIGHTS, parts_of, with_probes
from forcing import runner_forced
from hf_generation import batch as prompts
from hf_generation import small_model
from hf_models import TEXTS, batch, save, tiny, tokenizer
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch.testing import assert_close

import ragged_compile
from ragged_compile import hf

pytestmark = pytest.mark.filterwarnings("ignore:ragged_compile")
CLASSIFIER, CLOSE = "BertForSequenceClassification", {"rtol": 1e-3, "atol": 1e-3}


def classify(model):
    return model(**batch(7, 3)).logits


def pipe(model):
    piped = transformers.pipeline("text-classification", model, tokenizer=tokenizer(), device="cpu")
    piped = hf.accelerate(piped) if hf.status(model).accelerated else piped
    return torch.tensor([x["score"] for x in piped(TEXTS, batch_size=8, function_to_apply="none")])


def generate(model, **settings):
    lengths = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True}
    found = model.generate(
        **prompts(model, (9, 4)), **lengths, return_dict_in_generate=True, **settings
    )
    return torch.stack(found.logits)


def with_prefix_cache(model):
    return hf.accelerate(model, freeze=True, prefix_cache_tokens=100)


# Each with how to build the model, to speed it up and to call it.
WAYS = {
    "compile": (lambda _: tiny(CLASSIFIER), ragged_compile.compile, classify),
    "plain": (lambda _: tiny(CLASSIFIER), lambda m: torch.compile(m, backend="ragged"), classify),
    "encode": (
        lambda folder: SentenceTransformer(str(save("BertModel", folder)), device="cpu"),
        hf.accelerate,
        lambda model: (model.encode(TEXTS), model.encode(TEXTS[0])),
    ),
    "predict": (
        lambda folder: CrossEncoder(str(save(CLASSIFIER, folder)), device="cpu"),
        hf.accelerate,
        lambda model: model.predict([(text, TEXTS[0]) for text in TEXTS]),
    ),
    "pipeline": (lambda _: tiny(CLASSIFIER), hf.accelerate, pipe),
    "generate": (lambda _: small_model("llama"), hf.accelerate, generate),
    "prefix cache": (lambda _: small_model("llama"), with_prefix_cache, generate),
}


def probed(model):
    with_probes(model, ("intermediate.dense", "up_proj"))
    return model


def results_under(edit, model, call, fast=None):
    with EDITS[edit](parts_of(model)):
        return call(model if fast is None else fast)


def cases():
    for way in WAYS:
        for edit in EDITS:
            is_promised = way == "prefix cache" and edit in OF_FROZEN_WEIGHTS
            # These two call eval() themselves.
            if not is_promised and not (way in ("encode", "predict") and edit == "training mode"):
                yield way, edit


@pytest.mark.sampled(one_in=13)
@pytest.mark.parametrize(("way", "edit"), list(cases()))
@torch.no_grad()
def test_an_edit_is_seen(way, edit, tmp_path):
    build, speed_up, call = WAYS[way]
    stock = probed(build(tmp_path))
    before, after = call(stock), results_under(edit, stock, call)
    with pytest.raises(AssertionError):
        assert_close(before, after, **CLOSE)
    with runner_forced():
        fast = speed_up(model := copy.deepcopy(stock))
        assert_close([call(fast), call(fast)], [before, before], **CLOSE)
        assert_close(results_under(edit, model, call, fast), after, **CLOSE)
        assert_close(call(fast), before, **CLOSE)

        torch.compiler.reset()  # all that is left is what was stored
        fast = speed_up(model := copy.deepcopy(stock))
        assert_close(results_under(edit, model, call, fast), after, **CLOSE)
        assert_close(call(fast), before, **CLOSE)


@pytest.mark.sampled(one_in=10)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_from_a_callback_is_seen_at_the_next_step(edit):
    def run(model):
        entered = []

        def steer(ids, scores):
            if ids.shape[1] == 10:
                entered.append(EDITS[edit](parts_of(model)))
                entered[0].__enter__()
            return scores

        try:
            return generate(model, logits_processor=[steer])
        finally:
            entered[0].__exit__(None, None, None)

    stock = probed(small_model("llama"))
    with runner_forced():
        assert_close(run(hf.accelerate(copy.deepcopy(stock))), run(stock), **CLOSE)
