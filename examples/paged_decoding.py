"""Beam search with a decode step that was written for a dense cache, and is not edited."""

import torch
import torch.nn.functional as F
from torch import nn

import ragged_compile
from ragged_compile import PagedCache

VOCABULARY, HEADS, KV_HEADS, WIDTH, BEAMS = 100, 8, 2, 16, 4


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, HEADS * WIDTH)
        self.qkv = nn.Linear(HEADS * WIDTH, (HEADS + 2 * KV_HEADS) * WIDTH)
        self.head = nn.Linear(HEADS * WIDTH, VOCABULARY)

    def forward(self, tokens, past, beam_idx):
        x = self.embed(tokens)
        heads = self.qkv(x).unflatten(-1, (-1, 1, WIDTH))
        query, key, value = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        keys = torch.cat([past[0][beam_idx], key], dim=2)
        values = torch.cat([past[1][beam_idx], value], dim=2)
        repeated = [kept.repeat_interleave(HEADS // KV_HEADS, dim=1) for kept in (keys, values)]
        mixed = F.scaled_dot_product_attention(query, *repeated)
        return self.head(x + mixed.flatten(1)).log_softmax(-1), (keys, values)


def beam_search(step, past, steps=40):
    tokens = torch.zeros(BEAMS, 1, dtype=torch.int64)
    beam_idx = torch.arange(BEAMS)
    scores = torch.tensor([0.0] + [-torch.inf] * (BEAMS - 1))
    for _ in range(steps):
        log_probs, past = step(tokens[:, -1].clone(), past, beam_idx)
        scores, best = (scores[:, None] + log_probs).flatten().topk(BEAMS)
        beam_idx = best // VOCABULARY
        tokens = torch.cat([tokens[beam_idx], best[:, None] % VOCABULARY], dim=1)
    return tokens, past


torch.manual_seed(0)
torch.set_grad_enabled(False)
model = Decoder()
prompt = [torch.randn(1, KV_HEADS, 500, WIDTH).repeat(BEAMS, 1, 1, 1) for _ in ("keys", "values")]

expected, dense = beam_search(model, tuple(prompt))
with ragged_compile.testing.assert_max_graphs(1):
    step = ragged_compile.compile(model, fullgraph=True)
    tokens, paged = beam_search(step, tuple(map(PagedCache.from_dense, prompt)))

assert torch.equal(tokens, expected)
print(f"Same beams. Keys take {paged[0].nbytes:,} bytes paged, and {dense[0].nbytes:,} dense.")
print(ragged_compile.explain(model, tokens[:, -1], paged, torch.arange(BEAMS)))
