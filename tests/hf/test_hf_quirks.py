import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from forcing import runner_forced
from hf_models import batch, tiny

import ragged_compile
from ragged_compile import cache, hf
from ragged_compile._torch.patches.encoder_compile import exchange_compile
from ragged_compile.cache.fingerprints import Fingerprints
from ragged_compile.hf.quirks import REGISTRY
from ragged_compile.testing import assert_max_graphs, record_graphs

IDS = torch.tensor([[3, 4, 5], [6, 7, 8]])
LABELS = torch.tensor([0, 1])


def classifier():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 9}
    config = transformers.BertConfig(num_hidden_layers=0, **sizes)
    return transformers.BertForSequenceClassification(config).eval()


def test_transformers_still_causes_a_second_graph():
    compiled = torch.compile(classifier(), backend="eager")
    with record_graphs() as log:
        for _ in range(2):
            compiled(IDS, labels=LABELS)
    assert log.graphs == 2, "the second step does not recompile: remove the patch"


@pytest.mark.parametrize(
    ("labels", "problem"),
    [(LABELS, "single_label_classification"), (torch.eye(2), "multi_label_classification")],
)
def test_the_second_step_takes_the_first_ones_graph(labels, problem):
    model = classifier()
    compiled = ragged_compile.compile(model, codegen="aten")
    with assert_max_graphs(1):
        losses = [compiled(IDS, labels=labels).loss for _ in range(2)]
    assert model.config.problem_type == problem
    torch.testing.assert_close(losses, [model(IDS, labels=labels).loss] * 2)


def test_code_that_looks_at_the_old_value_gets_it():
    model = classifier()

    def step(ids):
        was_unset = model.config.problem_type is None
        return model(ids, labels=LABELS).loss * 0 + was_unset

    compiled = ragged_compile.compile(step, codegen="aten")
    assert [compiled(IDS).item() for _ in range(2)] == [1, 0]


@torch.no_grad()
@pytest.mark.parametrize(
    ("before", "after", "is_loaded"),
    [("own", "own", True), ("own", "other", False), ("own", None, False), (None, "own", False)],
)
def test_a_stored_graph_depends_on_its_own_entry_of_the_registry_alone(before, after, is_loaded):
    model, inputs = tiny("BertModel"), batch(5, 3)
    registry, name = getattr(transformers.modeling_utils, REGISTRY), str(type(model))
    entries = {"own": dict.get(registry, name), "other": {}}

    def run(entry):
        registry.pop(name, None)
        registry.update({f"another class {len(registry)}": {}})
        registry.update({name: entries[entry]} if entry else {})
        torch.compiler.reset()
        with runner_forced(), cache.outcomes() as outcomes:
            found = ragged_compile.compile(model)(**inputs)
        torch.testing.assert_close(found, model(**inputs))
        return [outcome.what for outcome in outcomes]

    with mock.patch.dict(registry):
        assert run(before) == ["stored"]
        assert run(after) == ["loaded" if is_loaded else "stored"]


@torch.no_grad()
def test_a_warm_model_is_not_traced_again_after_another_class_has_loaded():
    model, inputs = hf.accelerate(tiny("BertModel")), batch(5, 3)
    with runner_forced(), cache.outcomes() as outcomes:
        expected = model(**inputs)
        type("New", (type(model),), {})(model.config)
        torch.testing.assert_close(model(**inputs), expected)
    assert [outcome.what for outcome in outcomes if outcome.what != "loaded"] == ["stored"]


def test_our_own_wrapper_of_a_method_does_not_change_its_class_for_the_cache():
    class SentenceTransformer:
        def _inference(self):
            pass

    def fingerprint():
        return Fingerprints({}).of(SentenceTransformer)

    before = fingerprint()
    exchange_compile(SimpleNamespace(SentenceTransformer=SentenceTransformer))
    wrapped = SentenceTransformer._inference
    assert hasattr(wrapped, "__wrapped__") and fingerprint() == before
    SentenceTransformer._inference = functools.wraps(wrapped)(lambda self: None)
    assert fingerprint() != before
