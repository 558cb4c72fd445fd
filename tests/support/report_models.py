"""Small models for the tests of reports and of the command line."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        return x + F.gelu(self.out(mixed.transpose(1, 2).flatten(2)))


class Encoder(nn.Module):
    def __init__(self, layers=1, pooled=True):
        super().__init__()
        self.pooled = pooled
        self.embed = nn.Embedding(50, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, ids, mask):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, mask[:, None, None, :])
        return (x * mask[..., None]).sum(1) if self.pooled else x


def batch(*lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.arange(mask.numel()).view(mask.shape) % 50, mask


def pooled():
    return Encoder(), [batch(7, 2, 3), batch(4, 9, 5, 2)]


def unpooled():
    return Encoder(pooled=False), [batch(7, 2, 3)]
