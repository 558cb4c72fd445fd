import json
import sys

import pytest
import torch
from forcing import runner_forced

MODEL = """
def double(x):
    return x.relu() * 2

def broken(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x * 2

def build():
    return double, [(torch.ones(3, 2),), (torch.ones(1, 2),)]

def build_broken():
    return broken, [(torch.ones(3, 2),)]
"""


@pytest.fixture(autouse=True)
def model(write_model):
    write_model(MODEL)
    with runner_forced():
        yield
    sys.modules.pop("model", None)


def test_a_target_is_stored_once(cli, cache_folder):
    status, out, _ = cli("warm model.py:build")
    assert status == 0 and f"2 graphs stored in {cache_folder}, and 0 already there." in out
    found = json.loads(cli("warm model.py:build --format json").out)
    assert (found["stored"], found["loaded"], found["missed"]) == (0, 2, [])


def test_it_fails_when_a_later_process_would_have_to_trace(cli, monkeypatch):
    status, out, _ = cli("warm model.py:build_broken")
    assert status == 1 and "not stored, because a graph break follows it" in out
    monkeypatch.setenv("RAGGED_COMPILE_CACHE_MB", "0")
    status, out, _ = cli("warm model.py:build")
    assert status == 1 and "nothing was stored" in out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--codegen aten", "only the runner's graphs"),
        ("--dynamic auto", "--dynamic auto"),
        ("--call encode", "goes with --hf"),
    ],
)
def test_flags_that_would_store_nothing_are_refused(error_of, flags, words):
    assert words in error_of(f"warm model.py:build {flags}")


@pytest.mark.slow
def test_a_checkpoint_is_stored_for_the_application_that_loads_it(cli, cache_folder):
    import transformers
    from sentence_transformers import SentenceTransformer

    from ragged_compile import cache, hf

    # This patches the library's classes here, but not in the pool's worker.
    torch.compile(torch.neg, backend="ragged")
    words = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the"])}
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained("bare")
    transformers.BertTokenizer(vocab=words, model_max_length=32).save_pretrained("bare")
    SentenceTransformer("bare").save("encoder")

    status, out, _ = cli("warm --hf encoder --freeze")
    assert status == 0 and "SentenceTransformer.encode" in out and "1 graph stored" in out
    model = SentenceTransformer("encoder", device="cpu")
    expected = model.encode("the the")
    with cache.outcomes() as found:
        torch.testing.assert_close(hf.accelerate(model, freeze=True).encode("the the"), expected)
    assert [outcome.what for outcome in found] == ["loaded"]

    stored = set((cache_folder / "graphs").iterdir())
    pool = model.start_multi_process_pool(["cpu"])
    try:
        torch.testing.assert_close(model.encode(["the the", "the"], pool=pool)[0], expected)
    finally:
        model.stop_multi_process_pool(pool)
    assert set((cache_folder / "graphs").iterdir()) == stored
