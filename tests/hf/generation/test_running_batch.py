"""Searches that run as one batch give the bits that each gives alone, and keep to themselves."""

import copy
import functools
import itertools
import logging
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from crowds import one_lane, together
from hf_generation import LLAMA, batch, small_model

import ragged_compile
from ragged_compile import hf
from ragged_compile.hf.generation import budget, joining
from ragged_compile.hf.generation.running_batch import RunningBatch

WIDE = LLAMA | {"hidden_size": 64}


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    """Every search joins, and steps are slow enough for them to meet."""
    seen = SimpleNamespace(sizes=[], logits={})
    advance, choose = RunningBatch._advance, joining._choose

    def slowly(self):
        seen.sizes.append(len(self._rows))
        time.sleep(0.02)
        advance(self)

    def noting(processors, samples, tokens, logits):
        seen.logits[tuple(tokens[0].tolist())] = logits.clone()
        return choose(processors, samples, tokens, logits)

    monkeypatch.setattr(RunningBatch, "_advance", slowly)
    monkeypatch.setattr(joining, "_choose", noting)
    monkeypatch.setattr(budget.Budget, "searches", 2)
    with one_lane():
        yield seen


@pytest.fixture(scope="module")
def stock():
    return small_model("llama", WIDE)


def generate(model, length=4, new=12, **settings):
    lengths = {"min_new_tokens": new, "max_new_tokens": new}
    return model.generate(**batch(model, [length]), **lengths | settings)


def in_threads(model, *plans):
    return together([functools.partial(generate, model, **plan) for plan in plans])


def streamer(on_token):
    return SimpleNamespace(put=lambda x: x.dim() == 1 and on_token(int(x)), end=lambda: None)


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("threads", [2], indirect=True)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"freeze": True, "precision": "int8"}),
        ("gpt2", {"freeze": True, "prefix_cache_tokens": 600}),
    ],
    ids=str,
)
def test_each_search_gets_the_logits_that_it_gets_alone(kind, options, threads, seen):
    model = hf.accelerate(small_model(kind, WIDE if kind == "llama" else None), **options)
    plans = [
        {"length": 3, "new": 30},
        {"length": 290, "new": 20, "repetition_penalty": 1.5},
        {"length": 60, "new": 25, "suppress_tokens": [4, 5]},
        {"length": 9, "new": 30, "min_new_tokens": 6, "eos_token_id": list(range(24))},
    ]
    report = {"return_dict_in_generate": True, "output_logits": True}
    for _ in range(2):  # The second time, any prefix cache has the prompts.
        expected = [generate(model, **plan, **report) for plan in plans]
    for _ in range(2):
        found = [future.result() for future in in_threads(model, *plans)]
    assert max(seen.sizes) >= 3
    for own, alone, plan in zip(found, expected, plans):
        assert torch.equal(own, alone.sequences)
        for at in range(plan["length"] + 2, own.shape[1]):
            logits = seen.logits[tuple(own[0, :at].tolist())]
            assert torch.equal(logits, alone.logits[at - plan["length"]])


def test_the_prefix_cache_keeps_what_a_batch_has_computed(stock, seen):
    model = hf.accelerate(copy.deepcopy(stock), freeze=True, prefix_cache_tokens=100)
    first = in_threads(model, {})[0].result()
    assert seen.sizes and model.generate.engine.prefix_cache.count_tokens() == first.shape[1] - 1
    settings = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    settings["attention_mask"] = torch.ones_like(first)
    found, expected = (each.generate(first, **settings).logits for each in (model, stock))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_seed_gives_the_tokens_that_it_gives_alone(stock, seen):
    model, found = hf.accelerate(copy.deepcopy(stock)), []
    settings = {"do_sample": True, "top_p": 0.9, "temperature": 2.0}
    for call in (
        lambda: generate(stock, **settings),
        lambda: in_threads(model, settings)[0].result(),
    ):
        torch.manual_seed(3)
        found.append(call())
    assert seen.sizes and torch.equal(*found)


def test_callbacks_run_in_their_own_thread_and_hold_up_nobody(stock, seen):
    model, is_done, streamed, shown = hf.accelerate(copy.deepcopy(stock)), threading.Event(), [], []
    expected = generate(stock)
    in_threads(model, {})[0].result()  # so that the calls below meet, and do not wait to compile

    def stuck(token):
        streamed.append((token, threading.get_ident()))
        assert len(streamed) < 4 or is_done.wait(60)

    def failing(tokens, _):
        return tokens.shape[1] > 8 and 1 / 0

    def stopping(tokens, _):
        shown.append(tokens)
        return tokens.shape[1] == 11

    slow, failed, stopped, fine = together(
        [
            lambda: (generate(model, streamer=streamer(stuck)), threading.get_ident()),
            lambda: generate(model, stopping_criteria=[failing]),
            lambda: generate(model, stopping_criteria=[stopping]),
            lambda: (generate(model), is_done.set())[0],
        ]
    )
    tokens, thread = slow.result()
    assert max(seen.sizes) > 1 and isinstance(failed.exception(), ZeroDivisionError)
    assert torch.equal(tokens, expected) and torch.equal(fine.result(), expected)
    assert streamed == [(token, thread) for token in expected[0, 4:].tolist()]
    assert torch.equal(stopped.result(), expected[:, :11])
    assert [each.tolist() for each in shown] == [expected[:, :n].tolist() for n in range(5, 12)]


@pytest.mark.parametrize("edit", ["weights", "hook"])
def test_an_edit_in_a_callback_discards_the_tokens_that_lie_ahead(edit, stock, seen):
    def editing(model):
        count = []

        def on_token(_):
            count.append(None)
            if len(count) == 5:
                time.sleep(0.2)
                if edit == "weights":
                    model.lm_head.weight.neg_()
                else:
                    model.lm_head.register_forward_hook(lambda _, __, output: -output)

        return {"streamer": streamer(on_token)}

    twin, model = copy.deepcopy(stock), hf.accelerate(copy.deepcopy(stock))
    expected = generate(twin, **editing(twin))
    in_threads(model, {})
    found, _ = in_threads(model, editing(model), {"length": 6, "new": 30})
    assert max(seen.sizes) == 2 and not torch.equal(expected, generate(stock))
    assert torch.equal(found.result(), expected)


def test_a_batch_leaves_a_former_member_alone(stock, seen):
    """It has run ahead to its end. The batch steps again only once the search has gone back."""
    model, has_gone_back = hf.accelerate(copy.deepcopy(stock)), threading.Event()
    expected, count = in_threads(model, {})[0].result(), itertools.count(1)

    def lagging(_):
        if (at := next(count)) == 3:
            time.sleep(1)
            ragged_compile.refresh()
        elif at == 4:
            has_gone_back.set()
            time.sleep(0.2)

    def waiting(_):
        assert len(seen.sizes) < before + 10 or has_gone_back.wait(60)

    before = len(seen.sizes)
    plans = {"streamer": streamer(lagging)}, {"new": 30, "streamer": streamer(waiting)}
    assert torch.equal(in_threads(model, *plans)[0].result(), expected)


def test_a_step_that_fails_for_one_search_fails_no_other(seen):
    stock = small_model("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 40})
    model = hf.accelerate(copy.deepcopy(stock))
    in_threads(model, {})
    too_long, fine = in_threads(model, {"length": 30, "new": 20}, {"new": 30})
    assert max(seen.sizes) == 2 and isinstance(too_long.exception(), IndexError)
    assert torch.equal(fine.result(), generate(stock, new=30))


_OTHER_CALLS = [
    ({"num_beams": 2}, ""),
    ({"logits_processor": [lambda _, scores: scores / 2]}, "is the user's"),
    ({"prefix_allowed_tokens_fn": lambda *_: [4, 5]}, "has state"),
    ({"position_ids": torch.tensor([[3, 4, 5, 6]])}, "usual places"),
]


@pytest.mark.parametrize(
    ("kind", "config", "merge", "calls"),
    [
        ("mistral", None, True, [({}, "has a window")]),
        ("llama", LLAMA | {"hidden_act": "mish"}, True, [({}, "mish may round differently")]),
        ("llama", None, True, _OTHER_CALLS),
        ("llama", None, False, [({}, "")]),
    ],
)
def test_near_misses_stay_out_of_the_batch(kind, config, merge, calls, seen, caplog):
    stock = small_model(kind, config)
    model = hf.accelerate(copy.deepcopy(stock), merge=merge)
    for settings, reason in calls:
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "ragged_compile"):
            (found,) = in_threads(model, settings)
        assert torch.equal(found.result(), generate(stock, **settings))
        assert not seen.sizes and reason in caplog.text
