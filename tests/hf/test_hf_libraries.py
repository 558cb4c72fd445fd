import copy
import pickle
import re
import sys

import pytest
import torch
import transformers
from hf_models import TEXTS, is_packed, tiny, tokenizer
from sentence_transformers import (
    CrossEncoder,
    MultiVectorEncoder,
    SentenceTransformer,
    SparseEncoder,
)
from torch.testing import assert_close

from ragged_compile import hf
from ragged_compile.report import recording
from ragged_compile.testing import assert_max_graphs, record_graphs

PAIRS = list(zip(TEXTS, TEXTS[2:] + TEXTS[:2]))


@pytest.fixture
def encoder(saved):
    return SentenceTransformer(saved("BertModel"), device="cpu")


# Those of a MultiVectorEncoder are token embeddings too.
@pytest.mark.parametrize(
    "wanted", ["sentence_embedding", pytest.param("token_embeddings", marks=pytest.mark.slow)]
)
def test_encode_runs_unpadded_and_returns_the_same(encoder, wanted):
    settings = {"output_value": wanted, "truncate_dim": 8, "normalize_embeddings": True}
    expected = encoder.encode(TEXTS, **settings)
    assert hf.accelerate(encoder) is encoder
    with recording() as report:
        assert_close(encoder.encode(TEXTS, **settings), expected)
        assert_close(encoder.encode_query(TEXTS, **settings), expected)
    assert is_packed(report) and not report.refused("padding")


def test_a_caller_or_a_hook_that_gets_padded_positions_gets_them_exactly(encoder):
    everything = encoder.encode(TEXTS, output_value=None)
    direct = encoder(encoder.preprocess(TEXTS))["token_embeddings"]
    hf.accelerate(encoder)
    for found, expected in zip(encoder.encode(TEXTS, None, None, 32, False, None), everything):
        assert found.pop("modality") == expected.pop("modality")
        assert_close(found, expected)
    with torch.no_grad():
        features = encoder.preprocess(TEXTS)
        assert_close(encoder(features)["token_embeddings"], direct)
        assert_close(features["token_embeddings"], direct)

    seen = []
    encoder.register_forward_hook(lambda _, __, output: seen.append(output["token_embeddings"]))
    encoder.encode(TEXTS)
    hf.restore(encoder).encode(TEXTS)
    assert_close(seen[0], seen[1])


def test_a_subclass_with_its_own_encode_gets_every_output(saved):
    class LastPosition(SentenceTransformer):
        @torch.no_grad()
        def encode(self, texts):
            return self(self.preprocess(texts))["token_embeddings"][:, -1]

    model = LastPosition(saved("BertModel"), device="cpu").eval()
    expected = model.encode(TEXTS)
    assert_close(hf.accelerate(model).encode(TEXTS), expected)


@pytest.fixture
def colbert(saved):
    model = MultiVectorEncoder(saved("BertModel"), device="cpu")
    model[0].query_expansion = {"strategy": "fixed", "length": 12}
    return model


@pytest.mark.slow
@pytest.mark.parametrize("padding", ["ignore", pytest.param("exact", marks=pytest.mark.slow)])
def test_query_expansion_is_kept_and_documents_are_packed(colbert, padding):
    queries, documents = colbert.encode_query(TEXTS), colbert.encode_document(TEXTS)
    assert all(len(query) == 12 for query in queries)
    hf.accelerate(colbert, padding=padding)
    assert_close(colbert.encode_query(TEXTS), queries)
    with recording() as report:
        assert_close(colbert.encode_document(TEXTS), documents)
    assert is_packed(report)


def test_ignored_padding_is_what_the_returned_mask_calls_padding(colbert):
    def features(task):
        with torch.no_grad():
            return colbert(colbert.preprocess(TEXTS, task=task), task=task)

    expected = {task: features(task) for task in ("query", "document")}
    hf.accelerate(colbert, padding="ignore")
    with recording() as report:
        for task, stock in expected.items():
            wanted = stock["token_embeddings"] * stock["attention_mask"][..., None]
            assert_close(features(task)["token_embeddings"], wanted)
    assert report.graphs[1].details.packed_share < 1


def assert_one_packed_graph(model, prepare=hf.accelerate, **settings):
    batches = [TEXTS, TEXTS[1:], TEXTS[2:4]]
    expected = [model.encode(texts, **settings) for texts in batches]
    prepare(model)
    with recording() as report:
        assert_close([model.encode(texts, **settings) for texts in batches], expected)
    assert is_packed(report) and len(report.graphs) == 1 and not report.breaks


def test_a_sparse_encoder_is_packed_in_one_graph(saved):
    model = SparseEncoder(saved("BertForMaskedLM"), device="cpu")
    assert_one_packed_graph(model, convert_to_sparse_tensor=False)


def test_every_pooling_mode_is_packed(encoder):
    encoder[1].pooling_mode = ("max", "cls", "weightedmean", "lasttoken", "mean_sqrt_len_tokens")
    assert_one_packed_graph(encoder)


def test_pooling_that_leaves_out_the_prompt_is_packed(encoder):
    encoder[1].include_prompt = False
    assert_one_packed_graph(encoder, prompt="in the ")


def test_the_librarys_own_compile_method_is_packed(encoder):
    options = {"freeze": True}
    assert_one_packed_graph(encoder, lambda model: model.compile(backend="ragged", options=options))
    assert hf.status(encoder) and encoder.forward.options.freeze


def test_its_compile_method_is_left_alone_for_another_backend(encoder):
    encoder.compile(backend="eager")
    with record_graphs() as log:
        encoder.encode(TEXTS)
    assert log.graphs == 1 and not hf.status(encoder).accelerated


@pytest.mark.slow
def test_the_workers_of_a_pool_are_packed(encoder, tmp_path, monkeypatch):
    expected = encoder.encode(TEXTS * 2)
    monkeypatch.setenv("RAGGED_COMPILE_DUMP", str(tmp_path))
    found = hf.accelerate(encoder, codegen="aten").encode(
        TEXTS * 2, device=["cpu", "cpu"], chunk_size=5
    )
    assert_close(found, expected)
    dumps = [path.read_text() for path in tmp_path.rglob("*.json")]
    assert dumps and all("onto the rows that are read" in dump for dump in dumps)


def test_the_step_that_a_pools_workers_call_is_packed(encoder):
    seen = {}
    encoder._inference = lambda texts, **settings: seen.update(settings) or []
    encoder.encode(TEXTS, convert_to_numpy=False)
    del encoder._inference
    worker = pickle.loads(pickle.dumps(hf.accelerate(encoder)))
    with recording() as report:
        worker._inference(TEXTS, **seen)
    assert is_packed(report)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "BartForSequenceClassification"])
def test_zero_shot_classification_is_packed(kind):
    settings = {"label2id": {"contradiction": 0, "entailment": 1}}
    if "Bart" in kind:
        settings |= {"eos_token_id": 3, "decoder_layers": 1, "decoder_attention_heads": 2}
        settings |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
    words = tokenizer()
    words.model_input_names = ["input_ids", "attention_mask"]
    pipe = transformers.pipeline(
        "zero-shot-classification", tiny(kind, **settings), tokenizer=words
    )
    call = {"candidate_labels": ["it", "that"], "hypothesis_template": "{}", "batch_size": 10}
    expected = pipe(TEXTS, **call)
    with recording() as report:
        # BART checks a size that depends on data, which breaks the graph by default.
        assert hf.accelerate(pipe, fullgraph="Bart" in kind)(TEXTS, **call) == rounded(expected)
    assert is_packed(report)


def test_a_pipeline_that_may_use_padded_positions_gets_them_exactly(saved):
    class Decoding(transformers.TextClassificationPipeline):
        """Stands for one of the library's own, such as the one that decodes every audio frame."""

        __module__ = "transformers.pipelines.decoding"

        def postprocess(self, outputs, **settings):
            return {"last": outputs["logits"][0, -1].tolist()}

    folder = saved("BertForTokenClassification")
    model = transformers.AutoModelForTokenClassification.from_pretrained(folder)
    pipe = Decoding(model=model, tokenizer=transformers.AutoTokenizer.from_pretrained(folder))
    expected = pipe(TEXTS, batch_size=5)
    assert hf.accelerate(pipe, padding="ignore")(TEXTS, batch_size=5) == rounded(expected)


def test_predict_and_rank_run_unpadded(saved):
    model = CrossEncoder(saved("BertForSequenceClassification"), device="cpu")
    expected = model.predict(PAIRS)
    hf.accelerate(model)
    with recording() as report:
        assert_close(model.predict(PAIRS), expected)
    assert is_packed(report)


def rounded(result):
    if isinstance(result, list):
        return [rounded(item) for item in result]
    if isinstance(result, dict):
        return {name: rounded(item) for name, item in result.items()}
    return result if isinstance(result, str | int) else pytest.approx(result, abs=1e-5)


@pytest.mark.parametrize(
    ("task", "kind", "packs"),
    [
        pytest.param(
            "text-classification", "BertForSequenceClassification", True, marks=pytest.mark.slow
        ),
        ("token-classification", "BertForTokenClassification", True),
        pytest.param("fill-mask", "BertForMaskedLM", True, marks=pytest.mark.slow),
        pytest.param("feature-extraction", "BertModel", False, marks=pytest.mark.slow),
    ],
)
def test_a_pipeline_returns_the_same(saved, task, kind, packs):
    pipe = transformers.pipeline(task, saved(kind), device="cpu")
    texts = [f"{text} [MASK]" for text in TEXTS]
    expected = pipe(texts, batch_size=5)
    hf.accelerate(pipe)
    with recording() as report:
        assert pipe(texts, batch_size=5) == rounded(expected)
    assert len(report.graphs) == 1 and is_packed(report) == packs
    if task == "fill-mask":
        assert is_packed(hf.report(pipe))
    hf.restore(pipe)
    assert "forward" not in {*vars(pipe), *vars(pipe.model)}


def test_a_copy_or_a_pickle_is_accelerated_and_runs_its_own_weights(encoder):
    before = hf.accelerate(encoder, freeze=True).encode(TEXTS)
    twin = pickle.loads(pickle.dumps(copy.deepcopy(encoder)))
    with torch.no_grad():
        for weight in twin.parameters():
            weight.mul_(1.5)
    with recording() as report:
        found = twin.encode(TEXTS)
    assert is_packed(report)
    assert_close(found, hf.restore(twin).encode(TEXTS))
    assert abs(found - before).max() > 0.1
    with assert_max_graphs(0):
        assert_close(encoder.encode(TEXTS), before)


def test_saving_is_unaffected_and_restore_leaves_no_trace(encoder, tmp_path):
    keys = list(encoder.state_dict())
    expected = encoder.encode(TEXTS)
    hf.accelerate(encoder)
    hf.accelerate(encoder, freeze=True).save_pretrained(str(tmp_path), create_model_card=False)
    assert list(encoder.state_dict()) == keys
    assert_close(SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS), expected)
    with record_graphs() as log:
        hf.restore(encoder).encode(TEXTS)
    assert log.calls == 0
    assert not [name for name in vars(encoder) if re.search("ragged|^_inference$|^forward$", name)]


def test_no_request_compiles_after_a_warm_up(encoder):
    with assert_max_graphs(2):
        hf.warm_up(hf.accelerate(encoder))
    with assert_max_graphs(0):
        for texts in (TEXTS, "", ["", ""], "it", "it " * 99, ["it " * 99, "it"], ["it"] * 3):
            encoder.encode(texts)


@pytest.mark.slow
def test_report_names_what_stays_padded_and_changes_nothing(encoder):
    attributes = set(vars(encoder))
    assert is_packed(hf.report(encoder))
    assert set(vars(encoder)) == attributes

    forward = hf.accelerate(encoder).forward
    report = hf.report(encoder, TEXTS, output_value=None)
    assert not is_packed(report) and report.refused("padding")
    assert 'padding="ignore"' in str(report)
    assert encoder.forward is forward and not hf.status(encoder).graphs


def test_encode_does_not_walk_an_unchanged_model_and_still_ends_training(encoder):
    expected = encoder.encode(TEXTS)
    hf.accelerate(encoder).encode(TEXTS)

    def walks():
        names = []
        sys.setprofile(lambda frame, *_: names.append(frame.f_code.co_name))
        try:
            found = encoder.encode(TEXTS)
        finally:
            sys.setprofile(None)
        assert_close(found, expected)
        return "train" in names

    walks()
    assert not walks()
    last = list(encoder[0].modules())[-1].train()
    assert walks() and not last.training
    assert not encoder.train().eval().training


def test_a_train_method_of_the_users_runs_in_every_encode(encoder):
    class Counting(torch.nn.Module):
        calls = 0

        def train(self, mode=True):
            Counting.calls += 1
            return super().train(mode)

    encoder[0].counting = Counting()
    hf.accelerate(encoder, codegen="aten")
    for _ in range(4):
        before = Counting.calls
        encoder.encode(TEXTS)
        assert Counting.calls > before
