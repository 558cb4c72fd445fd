"""Embed sentences with an unchanged MiniLM, with and without ragged_compile, and compare."""

import argparse
import statistics
import time
from pathlib import Path

import torch
import transformers
from torch import Tensor

import ragged_compile
from ragged_compile.testing import read_lines, record_graphs

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 32


class Embedder(torch.nn.Module):
    """The pooling is inside the compiled module, so no padded position is returned."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(MODEL)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        hidden = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1).to(hidden.dtype)
        return (hidden * mask).sum(1) / mask.sum(1).clamp(min=1)


def embed(model: torch.nn.Module, batches: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, float]:
    start = time.perf_counter()
    with torch.no_grad():
        vectors = torch.cat([model(*batch) for batch in batches])
    return vectors, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sample = Path(__file__).with_name("sentences.txt")
    parser.add_argument("file", nargs="?", default=sample, help="one text a line")
    parser.add_argument("--encoding", help="of the file, such as cp1252")
    arguments = parser.parse_args()
    try:
        lines = read_lines(arguments.file, arguments.encoding)
    except ValueError as error:
        parser.error(str(error))

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    batches = []
    for start in range(0, len(lines), BATCH_SIZE):
        texts = lines[start : start + BATCH_SIZE]
        encoded = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        batches.append((encoded["input_ids"], encoded["attention_mask"]))

    model = Embedder().eval()
    compiled = ragged_compile.compile(model)
    with record_graphs() as log:
        vectors, _ = embed(compiled, batches)
    expected, _ = embed(model, batches)
    ratios = [embed(model, batches)[1] / embed(compiled, batches)[1] for _ in range(3)]

    masks = torch.cat([mask.flatten() for _, mask in batches])
    print(f"texts                          {len(lines)}, in {len(batches)} batches")
    print(f"share of padding               {1 - masks.float().mean():.0%}")
    print(f"speed-up over eager            {statistics.median(ratios):.2f}x")
    print(f"largest difference from eager  {(vectors - expected).abs().max():.1e}")
    print(f"graphs compiled                {log.graphs}")


if __name__ == "__main__":
    main()
