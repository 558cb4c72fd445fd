"""Concurrent calls of an accelerated model give the bits that each gives alone."""

import functools
import os
import signal
import threading
import time

import pytest
import torch
import transformers
from crowds import congested, merged_calls, together
from hf_generation import REPORT, batch, small_model
from hf_models import TEXTS
from sentence_transformers import CrossEncoder, SentenceTransformer

from ragged_compile import hf
from ragged_compile.hf.generation import budget

OPTIONS = [{}, {"freeze": True}, {"freeze": True, "precision": "int8"}]


def assert_merged_and_the_same(calls, mode, times=4):
    expected, before = [call() for call in calls], merged_calls()
    with congested(mode):
        found = [[future.result() for future in together(calls)] for _ in range(times)]
    torch.testing.assert_close(found, [expected] * times, rtol=0, atol=0)
    assert merged_calls() > before


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_encode(options, saved):
    model = hf.accelerate(SentenceTransformer(saved("BertModel"), device="cpu"), **options)
    calls = [functools.partial(model.encode, texts) for texts in (*TEXTS, TEXTS, TEXTS * 3)]
    assert_merged_and_the_same(calls, torch.inference_mode)


def test_predict_and_a_pipeline(saved):
    folder = saved("BertForSequenceClassification")
    ranker = hf.accelerate(CrossEncoder(folder, device="cpu"))
    calls = [functools.partial(ranker.predict, [(text, "it")]) for text in TEXTS]
    assert_merged_and_the_same(calls, torch.inference_mode)
    classify = hf.accelerate(transformers.pipeline("text-classification", folder, device="cpu"))
    calls = [lambda text=text: classify(text)[0]["score"] for text in TEXTS]
    assert_merged_and_the_same(calls, torch.no_grad)


def searching(model, lengths, **settings):
    def search():
        found = model.generate(**batch(model, lengths), **REPORT, max_new_tokens=6, **settings)
        return found.sequences, found.scores

    return search


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", OPTIONS[0]), ("llama", OPTIONS[2]), ("t5", OPTIONS[1])], ids=str
)
def test_generate_keeps_each_calls_settings(kind, options):
    model = hf.accelerate(small_model(kind), **options)
    calls = [
        searching(model, [4, 7]),
        searching(model, [5]),
        searching(model, [40], repetition_penalty=1.5),
        searching(model, [6], num_beams=3),
        searching(model, [3], min_new_tokens=6, suppress_tokens=[4, 5]),
    ]
    assert_merged_and_the_same(calls, torch.no_grad, times=2)


class Streamer:
    def __init__(self, on_token):
        self.put, self.end = lambda tokens: tokens.dim() == 1 and on_token(), lambda: None


@pytest.fixture(scope="module")
def llama():
    return small_model("llama")


def generate(model, on_token=None, length=4, new=4):
    streamer = on_token and Streamer(on_token)
    settings = {"min_new_tokens": new, "max_new_tokens": new, "streamer": streamer}
    return model.generate(**batch(model, [length]), **settings)


def test_a_stuck_or_failing_caller_holds_up_nobody(llama):
    model, is_done = hf.accelerate(llama, codegen="aten"), threading.Event()
    expected = generate(model)

    def interrupt():
        raise KeyboardInterrupt

    stuck, interrupted, fine = together(
        [
            lambda: generate(model, lambda: is_done.wait(60) or 1 / 0),
            lambda: generate(model, interrupt),
            lambda: (generate(model), is_done.set())[0],
        ]
    )
    assert torch.equal(stuck.result(), expected) and torch.equal(fine.result(), expected)
    assert isinstance(interrupted.exception(), KeyboardInterrupt)


def test_calls_above_the_budget_wait_their_turn_in_order(llama):
    model, events = hf.accelerate(llama, codegen="aten", token_budget=20), []
    generate(model)

    def call(name, delay, new):
        time.sleep(delay)
        return generate(model, lambda: events.append(name) or time.sleep(0.2), new=new)

    # The third would fit beside the first, but must not pass the second.
    plan = ("first", 0, 5), ("second", 0.3, 12), ("third", 0.6, 2)
    together([functools.partial(call, *given) for given in plan])
    assert events == [name for name, _, new in plan for _ in range(new)]


def test_a_call_that_could_never_fit_is_refused(llama, monkeypatch):
    model = hf.accelerate(llama, codegen="aten", token_budget=20)
    with pytest.raises(ValueError, match=r"may need 34 tokens.*token_budget is 20"):
        generate(model, new=30)
    with pytest.raises(ValueError, match="token_budget must be a whole number"):
        hf.accelerate(llama, token_budget=0)
    generate(hf.accelerate(llama, codegen="aten"))
    monkeypatch.setattr(budget, "memory_bytes", lambda: 4000)
    assert generate(llama, new=30).shape == (1, 34)  # which might have ended early
    with pytest.raises(MemoryError, match="a prompt of 40 tokens"):
        generate(llama, length=40)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("how", ["thread", "same thread", "fork"])
def test_a_callback_may_call_the_model_when_the_budget_is_spent(how, llama, monkeypatch):
    model, found = hf.accelerate(llama, codegen="aten", token_budget=8), []
    monkeypatch.setattr(budget, "STALL_SECONDS", 0.2 if how == "thread" else 1e6)
    expected = generate(model, new=2)

    def inner():
        if how != "fork":
            return torch.equal(generate(model, new=2), expected)
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(int(torch.equal(generate(model, new=2), expected)))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1

    call = inner if how == "same thread" else lambda: together([inner])[0].result()
    assert torch.equal(generate(model, lambda: found.append(call()), new=2), expected)
    assert found == [True, True]
