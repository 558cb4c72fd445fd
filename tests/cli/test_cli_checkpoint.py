import pytest
import torch

from ragged_compile.cli import load_target
from ragged_compile.cli.arguments import parse
from ragged_compile.cli.console import Console

transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def save(folder, kind, *, tokenizer=True):
    model_class = getattr(transformers, kind)
    config = model_class.config_class(**SIZES)
    config.update({"vocab_size": len(WORDS), "intermediate_size": 32})
    if hasattr(config, "max_position_embeddings"):
        config.max_position_embeddings = 12
    model_class(config).save_pretrained(folder)
    if tokenizer:
        vocabulary = {word: number for number, word in enumerate(WORDS)}
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)


def test_a_folder_and_a_file_need_no_code(cli, tmp_path):
    save(tmp_path / "saved", "BertModel")
    (tmp_path / "lines.txt").write_bytes(f"a b\r\n\r\n{'c ' * 99}\r\nb\r\n".encode("utf-16"))
    status, out, err = cli("dump --hf saved --text lines.txt")
    assert status == 0 and out.startswith("saved (mean-pooled embedding) on lines.txt\n")
    assert "T = packed rows = 19 of 36" in out
    assert "cut 1 of 3 lines to the model's limit of 12 tokens" in err


@pytest.mark.parametrize(
    ("kind", "flags", "reading", "shape"),
    [
        ("BertForMaskedLM", "", "mean-pooled embedding", (2, 16)),
        ("BertForSequenceClassification", "", "sequence classification", (2, 2)),
        ("BertForSequenceClassification", "--read first", "first token's embedding", (2, 16)),
        ("RobertaModel", "--read hidden", "every hidden state", (2, 10, 16)),
        ("GPT2ForSequenceClassification", "", "sequence classification", (2, 2)),
        ("GPT2LMHeadModel", "", "next-token logits", (2, 12, 8)),
        ("T5ForConditionalGeneration", "", "mean-pooled embedding", (2, 16)),
    ],
)
def test_the_checkpoint_decides_what_is_read(tmp_path, kind, flags, reading, shape):
    save(tmp_path, kind)
    (tmp_path / "lines.txt").write_text(f"a\n{'c ' * 99}\nb")
    line = f"dump --hf {tmp_path} --text {tmp_path / 'lines.txt'} --batch-size 2 {flags}"
    target = load_target(parse(line.split()), Console())
    output = target.model(*target.examples[0])
    assert f"({reading})" in target.title and len(target.examples) == 2
    assert (output if torch.is_tensor(output) else output[0]).shape == shape


def test_random_tokens_need_no_tokenizer_but_text_does(error_of, tmp_path):
    save(tmp_path / "saved", "GPT2LMHeadModel", tokenizer=False)
    target = load_target(parse(["dump", "--hf", "saved"]), Console())
    ids, mask = target.examples[0]
    assert target.model(ids, mask)[0].shape[:2] == mask.shape and not mask.all()
    (tmp_path / "lines.txt").write_text("a")
    assert "tokenizer" in error_of("dump --hf saved --text lines.txt")


def test_an_unknown_model_gets_one_line(error_of, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "empty").mkdir()
    save(tmp_path / "pictures", "ViTModel", tokenizer=False)
    assert "cannot load the model nobody/nothing" in error_of("dump --hf nobody/nothing")
    assert "there is no folder ./absent" in error_of("dump --hf ./absent")
    assert "has no config.json" in error_of("dump --hf empty")
    assert "takes text models" in error_of("dump --hf pictures")
