"""Seeded sequences of what users do to a model. After each step it must equal a stock twin.

python tests/support/histories.py FIRST_SEED LAST_SEED STEPS
"""

import collections
import contextlib
import copy
import pickle
import random
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import torch
from crowds import one_lane
from edits import EDITS, parts_of, with_probes
from forcing import runner_forced
from hf_generation import END, LLAMA, VOCABULARY, batch, small_model
from hf_models import TEXTS, save
from sentence_transformers import SentenceTransformer
from transformers import DynamicCache

import ragged_compile
from ragged_compile import hf
from ragged_compile.hf.versions import CACHE

CLOSE = {"rtol": 2e-3, "atol": 2e-3}
# How often each step is drawn, in a thousand. Those that may compile are the rare ones.
WEIGHTS = {"call": 890, "threads": 40, "interrupt": 35, "train": 20, "switch": 10}
WEIGHTS |= {"edit": 2, "callback": 0.5, "shallow": 1.5, "copy": 0.3, "pickle": 0.3, "restart": 0.4}
# Undoing it changes the order of the parameters, and leaves a class that cannot be pickled.
_LASTING = {"parametrization"}


def _lengths(draw):
    return tuple(draw.randint(2, 20) for _ in range(draw.choice([1, 2, 2, 3, 5])))


def _generate(model, inputs, **settings):
    usual = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**inputs, **usual | settings)


class Chat:
    """A decoder with two adapters."""

    def build(self, **config):
        settings = LLAMA | {"num_hidden_layers": 2} | config
        model = small_model("llama", settings, attn_implementation="sdpa")
        with_probes(model, ("up_proj",))
        adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, adapter)
        model.add_adapter("other", adapter)
        return model.eval()

    def draw_call(self, draw):
        kinds = ["forward", "greedy", "beams", "ended", "turn", "chat", "own cache"]
        lengths, kind = _lengths(draw), draw.choice(kinds)

        @torch.no_grad()
        def call(model):
            inputs = batch(model, lengths)
            if kind == "forward":
                return model(**inputs, use_cache=False).logits[:, -1]
            if kind == "ended":
                allowed = lambda row, _: range(3, VOCABULARY) if row else [END]  # noqa: E731
                return model.generate(**inputs, max_new_tokens=3, prefix_allowed_tokens_fn=allowed)
            if kind == "chat":  # which may join a running batch
                return model.generate(**batch(model, lengths[:1]), max_new_tokens=5)
            if kind == "own cache":
                cache = DynamicCache(config=model.config)
                is_full = [lambda *_: cache.get_seq_length() > max(lengths)]
                return _generate(model, inputs, **{CACHE: cache}, stopping_criteria=is_full).logits
            found = _generate(model, inputs, num_beams=1 + (kind == "beams"), min_new_tokens=3)
            if kind == "turn":
                mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
                cache = found[CACHE]
                if lengths[0] % 2:
                    saved = pickle.dumps(cache)
                    assert b"ragged_compile" not in saved, "a saved cache"
                    cache = pickle.loads(saved)
                inputs = {"input_ids": found.sequences, "attention_mask": mask, CACHE: cache}
                found = _generate(model, inputs)
            return found.sequences, found.logits

        return call

    def draw_loss(self, draw):
        lengths = (*_lengths(draw), 4)

        def loss(model):
            inputs = batch(model, lengths)
            labels = inputs["input_ids"].masked_fill(inputs["attention_mask"].cumsum(1) < 2, -100)
            return model(**inputs, labels=labels, use_cache=False).loss

        return loss

    def draw_switch(self, draw):
        name, strength = draw.choice(["default", "other"]), draw.choice([1, 1, 0.5, 2])

        def switch(model):
            model.set_adapter(name)
            for module in model.modules():
                if isinstance(module, peft.tuners.lora.LoraLayer):
                    module.set_scale(name, strength)

        return switch


class Search:
    """A sentence encoder."""

    def build(self):
        with tempfile.TemporaryDirectory() as folder:
            model = SentenceTransformer(str(save("BertModel", Path(folder))), device="cpu")
        with_probes(model, ("intermediate.dense",))
        return model.eval()

    def draw_call(self, draw):
        texts = draw.choices(TEXTS, k=draw.randint(1, 6))
        texts, normalize = texts if draw.random() < 0.7 else texts[0], draw.random() < 0.5
        return lambda model: model.encode(texts, batch_size=4, normalize_embeddings=normalize)

    def draw_loss(self, draw):
        texts = draw.choices(TEXTS, k=3)
        return lambda model: model(model.preprocess(texts))["sentence_embedding"].sin().mean()

    def draw_switch(self, draw):
        length = draw.choice([4, 64])
        return lambda model: setattr(model, "max_seq_length", length)


class History:
    def __init__(self, seed, weights=WEIGHTS, edits=None, **config):
        self.edits = edits or sorted(EDITS.keys() - _LASTING)
        self.draw, self.weights, self.log = random.Random(seed), weights, []
        self.kind = (Chat, Search)[seed % 2]()
        self.options = {"freeze": seed % 4 > 1}
        self.options |= {"prefix_cache_tokens": 64} if seed % 4 == 2 else {}
        self.fallbacks = []  # for each call. Stock code would agree with stock, and show nothing.
        self.stock = self.kind.build(**config)
        self.ours = hf.accelerate(copy.deepcopy(self.stock), **self.options)

    def run(self, steps):
        with warnings.catch_warnings(), runner_forced(), one_lane():
            warnings.simplefilter("ignore")
            while len(self.log) < steps:
                self.step(self.weights)

    def step(self, weights):
        (name,) = self.draw.choices(list(weights), list(weights.values()))
        self.log.append(name)
        getattr(self, name)()

    def compare(self, found, expected):
        where = f"At step {len(self.log)}, after {self.log[-12:]}"
        torch.testing.assert_close(found, expected, **CLOSE, msg=lambda text: f"{where}: {text}")

    def weights_changed(self):
        if self.options["freeze"]:
            ragged_compile.refresh()

    def call(self):
        call = self.kind.draw_call(self.draw)
        self.compare(call(self.ours), call(self.stock))
        self.fallbacks.append(any("stock way" in x for x in hf.status(self.ours).fallbacks))

    def threads(self):
        calls = [self.kind.draw_call(self.draw) for _ in range(3)]
        with ThreadPoolExecutor(len(calls)) as pool:
            found = list(pool.map(lambda call: call(self.ours), calls))
        self.compare(found, [call(self.stock) for call in calls])

    def interrupt(self):
        """At one of our calls into C, with the traceback held as a notebook holds it."""
        call, seen, stop = self.kind.draw_call(self.draw), 0, None

        def count(frame, event, called):
            nonlocal seen
            is_ours = event == "c_call" and "/ragged_compile/" in frame.f_code.co_filename
            # Python looks for no signal between the end of a block and its lock's release.
            if is_ours and called.__name__ != "__exit__" and (seen := seen + 1) == stop:
                raise KeyboardInterrupt

        call(self.ours)  # so that nothing is left to compile
        for _ in range(2):  # The first time, the calls are only counted.
            self.weights_changed()  # which empties any prefix cache
            sys.setprofile(count)
            try:
                with torch.enable_grad():
                    call(self.ours)
                # One that comes inside a guard is raised again a moment later.
                for _ in range(1000 * (seen == stop)):
                    time.sleep(0.005)
            except KeyboardInterrupt as error:
                self.held = error
            finally:
                sys.setprofile(None)
            # Often near either end, where things are set up and put away.
            gap = int(max(seen, 1) ** self.draw.random())
            seen, stop = 0, self.draw.choice([gap, seen + 1 - gap])
        self.call()

    def train(self):
        loss_of, gradients = self.kind.draw_loss(self.draw), []
        for model in (self.ours, self.stock):
            (loss := loss_of(model)).backward(retain_graph=True)
            loss.backward()
            gradients.append([loss, *(weight.grad for weight in model.parameters())])
            model.zero_grad()
        self.compare(*gradients)
        for model in (self.ours, self.stock):
            for weight, gradient in zip(model.parameters(), gradients[1][1:]):
                if gradient is not None:
                    weight.data -= gradient.clamp(-1, 1) * 0.01
        self.weights_changed()

    def switch(self):
        switch = self.kind.draw_switch(self.draw)
        switch(self.stock), switch(self.ours)
        self.call()

    @contextlib.contextmanager
    def edited(self, name, *models):
        self.log[-1] += f": {name}"
        try:
            with contextlib.ExitStack() as edits:
                for model in models:
                    edits.enter_context(EDITS[name](parts_of(model)))
                self.weights_changed()
                yield
        finally:
            self.weights_changed()

    def edit(self):
        with self.edited(self.draw.choice(self.edits), self.stock, self.ours):
            for _ in range(self.draw.randint(1, 4)):
                self.step({"call": 10, "threads": 1, "restart": 1})
        self.call()

    def callback(self):
        """An edit in the middle of a search."""
        name = self.draw.choice(self.edits)

        def run(model):
            with contextlib.ExitStack() as edits:

                def steer(ids, scores):
                    if ids.shape[1] == 10:
                        edits.enter_context(self.edited(name, model))
                    return scores

                settings = {"logits_processor": [steer], "min_new_tokens": 3}
                return _generate(model, batch(model, (9, 4)), **settings).logits

        if isinstance(self.kind, Chat):
            self.compare(run(self.ours), run(self.stock))

    def shallow(self):
        """A shallow copy with a first module of its own."""
        call, results = self.kind.draw_call(self.draw), []
        for model in (self.ours, self.stock) if isinstance(self.kind, Search) else ():
            twin = copy.copy(model)
            twin._modules = twin._modules | {"0": copy.deepcopy(self.stock[0])}
            parts_of(twin).probe.linear.weight.data *= -1
            results.append(call(twin))
        self.compare(results[:1], results[1:])

    def copy(self):
        self.ours = copy.deepcopy(self.ours)
        self.call()

    def pickle(self):
        self.ours = pickle.loads(pickle.dumps(self.ours))
        self.call()

    def restart(self):
        torch.compiler.reset()
        self.call()


if __name__ == "__main__":
    first, last, steps = map(int, sys.argv[1:])
    for seed in range(first, last):
        torch.compiler.reset()
        (history := History(seed)).run(steps)
        kinds = collections.Counter(name.partition(":")[0] for name in history.log)
        print(f"seed {seed}: {len(history.log)} steps agree: {dict(kinds)}")
        print(f"  {sum(history.fallbacks)} calls ran the stock way", flush=True)
