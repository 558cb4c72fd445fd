"""Train a plain transformer block on sequences of any length: no padding, no mask, one graph.

The task is to tell whether a sequence holds the token 0.
"""

import torch
import torch.nn.functional as F
from torch import nn

import ragged_compile
from ragged_compile import VarLenTensor
from ragged_compile.testing import assert_max_graphs

TOKENS, WIDTH, HEADS = 16, 32, 4


class Classifier(nn.Module):
    """Nothing here knows about ragged data: it runs on a dense [batch, length] tensor too."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x + self.mlp(x)
        return self.head(x.mean(1))


def random_batch(size):
    lengths = torch.randint(2, 20, (size,)).tolist()
    ids = VarLenTensor.from_list([torch.randint(TOKENS, (length,)) for length in lengths])
    return ids, (ids == 0).any(1).long()


def main():
    torch.manual_seed(0)
    model = Classifier()
    # codegen="aten" starts in seconds. Leave it out for Inductor's kernels.
    compiled = ragged_compile.compile(model, fullgraph=True, codegen="aten")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    with assert_max_graphs(1):
        for step in range(61):
            ids, labels = random_batch(size=24 + step % 17)
            loss = F.cross_entropy(compiled(ids), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 20 == 0:
                print(f"step {step:2}: {len(ids)} sequences, loss {loss.item():.3f}")

    ids, labels = random_batch(size=200)
    scores = model(ids)
    torch.testing.assert_close(scores[0], model(ids[0][None])[0], rtol=1e-4, atol=1e-4)
    print(f"accuracy on new sequences: {(scores.argmax(1) == labels).float().mean():.0%}")


if __name__ == "__main__":
    main()
