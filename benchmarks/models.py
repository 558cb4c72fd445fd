"""Race each family of model on batches of 40% real tokens: python benchmarks/models.py TEXT_FILE"""

from __future__ import annotations

import argparse
import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import peers
import torch
import transformers as hf
from encoder import mean_pool
from race import machine, race
from torch import Tensor, nn

import ragged_compile
from ragged_compile._text import ENCODING_HELP, read_lines
from ragged_compile.report import recording
from ragged_compile.testing import record_graphs

REAL_SHARE = 0.4
BERT_TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
LLAMA, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"

Batch = tuple[Tensor, Tensor]


def pooled(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    return mean_pool(model(input_ids=ids, attention_mask=mask).last_hidden_state, mask)


def logits(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    return model(input_ids=ids, attention_mask=mask).logits


def spans(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    output = model(input_ids=ids, attention_mask=mask)
    return torch.stack([output.start_logits, output.end_logits], -1)


def last_token(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    return model(input_ids=ids, attention_mask=mask).last_hidden_state[:, -1]


def loss(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    return model(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss


def two_masks(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    target, target_mask = ids[:, :-1].flip(0), mask[:, :-1].flip(0)
    output = model(ids, mask, decoder_input_ids=target, decoder_attention_mask=target_mask)
    return mean_pool(output.last_hidden_state, target_mask)


def torch_pooled(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    embed, layers = model
    return mean_pool(layers(embed(ids), src_key_padding_mask=mask == 0), mask)


def torch_encoder(layers: int | None) -> nn.Module:
    """In eager, this runs torch's own fast path on nested tensors, which skips padding too."""
    layer = nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True)
    return nn.ModuleList([nn.Embedding(30522, 384), nn.TransformerEncoder(layer, layers or 6)])


def deberta(layers: int | None) -> nn.Module:
    """The shape of deberta-v3-xsmall, with BERT's vocabulary."""
    config = hf.DebertaV2Config(
        vocab_size=30522,
        hidden_size=384,
        num_hidden_layers=min(layers or 12, 12),
        num_attention_heads=6,
        intermediate_size=1536,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        position_biased_input=False,
    )
    return hf.DebertaV2Model(config)


@dataclass(frozen=True)
class Case:
    checkpoint: str  # or only the tokenizer, when `kind` is a function that makes random weights
    kind: str | Callable[[int | None], nn.Module]
    read: Callable[[Any, Tensor, Tensor], Tensor]
    side: str = "right"
    padding: str = "exact"


CASES = {
    "mpnet": Case("sentence-transformers/all-mpnet-base-v2", "AutoModel", pooled),
    "t5-encoder": Case("google-t5/t5-small", "T5EncoderModel", pooled),
    "modernbert": Case("answerdotai/ModernBERT-base", "AutoModel", pooled),
    "llama-classifier": Case(LLAMA, "AutoModelForSequenceClassification", logits, "left"),
    "llama-last-token": Case(LLAMA, "AutoModel", last_token, "left"),
    "llama-loss": Case(LLAMA, "AutoModelForCausalLM", loss, "left"),
    "gpt2-classifier": Case(GPT2, "AutoModelForSequenceClassification", logits, "left"),
    "gpt2-last-token": Case(GPT2, "AutoModel", last_token, "left"),
    "gpt2-loss": Case(GPT2, "AutoModelForCausalLM", loss, "left"),
    "torch-encoder": Case(BERT_TOKENIZER, torch_encoder, torch_pooled),
    "bart": Case("facebook/bart-base", "AutoModel", two_masks),
    "bert-tokens": Case(
        "dslim/bert-base-NER", "AutoModelForTokenClassification", logits, padding="ignore"
    ),
    "distilbert-spans": Case(
        "distilbert/distilbert-base-cased-distilled-squad",
        "AutoModelForQuestionAnswering",
        spans,
        padding="ignore",
    ),
    "deberta": Case(BERT_TOKENIZER, deberta, pooled),
}


class Task(nn.Module):
    def __init__(self, model: nn.Module, read: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.read = model, read

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.read(self.model, ids, mask)


def load(case: Case, layers: int | None, pad_id: int) -> Task:
    torch.manual_seed(0)
    if callable(case.kind):
        return Task(case.kind(layers), case.read).eval()
    config = hf.AutoConfig.from_pretrained(case.checkpoint, use_cache=False, pad_token_id=pad_id)
    if layers and config.is_encoder_decoder and hasattr(config, "decoder_layers"):
        config.encoder_layers = config.decoder_layers = min(config.encoder_layers, layers // 2)
    elif layers:
        config.num_hidden_layers = min(config.num_hidden_layers, layers)
    kind = getattr(hf, case.kind)
    model = kind.from_pretrained(case.checkpoint, config=config, dtype=torch.float32)
    return Task(model, case.read).eval()


def make_batches(tokenizer: Any, lines: list[str], size: int, count: int) -> list[Batch]:
    """Of the file's shuffled batches, those nearest to the wanted share of real tokens."""
    groups = [lines[start : start + size] for start in range(0, len(lines), size)]
    encoded = [tokenizer(g, padding=True, truncation=True, return_tensors="pt") for g in groups]
    encoded.sort(key=lambda batch: abs(batch["attention_mask"].float().mean() - REAL_SHARE))
    return [(batch["input_ids"], batch["attention_mask"]) for batch in encoded[:count]]


def run(runner: peers.Runner, case: Case, batches: list[Batch]) -> Tensor:
    outputs = [runner(*batch) for batch in batches]
    if case.padding == "ignore":
        outputs = [output[mask.bool()] for output, (_, mask) in zip(outputs, batches)]
    return torch.cat([output.flatten() for output in outputs])


def measure(case: Case, lines: list[str], arguments: argparse.Namespace) -> str:
    tokenizer = hf.AutoTokenizer.from_pretrained(case.checkpoint, padding_side=case.side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batches = make_batches(tokenizer, lines, arguments.batch_size, arguments.batches)
    model = load(case, arguments.layers, tokenizer.pad_token_id)
    ours = ragged_compile.compile(model, padding=case.padding)
    with recording() as report, record_graphs() as log:
        found = run(ours, case, batches)

    runners = {"eager": model, "Inductor": peers.inductor(model), "ragged": ours}
    contenders = {name: functools.partial(run, r, case, batches) for name, r in runners.items()}
    expected = contenders["eager"]()
    error = float((found - expected).abs().max())
    tolerance = 1e-4 * max(1.0, float(expected.abs().max()))
    seconds = race(contenders, rounds=arguments.rounds, tolerance=tolerance)

    real = sum(int(mask.sum()) for _, mask in batches) / sum(mask.numel() for _, mask in batches)
    stages = [graph.details.stages for graph in report.graphs]
    before, after = (sum(stage[end].flops.value for stage in stages) for end in (0, -1))
    speeds = [f"{seconds[name] / seconds['ragged']:.2f}x" for name in ("eager", "Inductor")]
    cells = [f"{real:.0%}", f"{after / before:.0%}", log.graphs, f"{error:.0e}"]
    return " | ".join(map(str, [*cells, f"{seconds['ragged'] * 1e3:.0f}", *speeds]))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a file with one text a line")
    parser.add_argument("--encoding", help=ENCODING_HELP)
    parser.add_argument("--models", nargs="+", choices=CASES, default=CASES, metavar="NAME")
    parser.add_argument("--layers", type=int, help="keep only the first layers of each model")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--batches", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()

    lines = read_lines(arguments.text, arguments.encoding)
    lines = random.Random(0).sample(lines, min(100 * arguments.batch_size, len(lines)))
    print(machine(), end="\n\n")
    print("| Model | Real tokens | FLOPs left | Graphs | Error | ms | Over eager | Over Inductor |")
    print("|---" * 8 + "|")
    for name in arguments.models:
        torch.compiler.reset()
        print(f"| {name} | {measure(CASES[name], lines, arguments)} |", flush=True)


if __name__ == "__main__":
    main()
