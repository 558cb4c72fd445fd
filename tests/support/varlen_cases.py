"""Programs on var-len tensors, whose oracle is a loop over the rows."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from ragged_compile.tensors import VarLenTensor

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
WIDTH = 8
attention = F.scaled_dot_product_attention


def make(rows, holes=False, gap=2):
    """Store rows end to end, or with holes that hold NaN or an impossible index."""
    if not holes:
        return VarLenTensor.from_list(rows)
    poison = torch.nan if rows[0].is_floating_point() else 10**6
    hole = rows[0].new_full((gap, *rows[0].shape[1:]), poison)
    values = torch.cat([part for row in rows for part in (hole, row)] + [hole])
    lengths = torch.tensor([len(row) for row in rows], device=values.device)
    offsets = F.pad((lengths + gap).cumsum(0), (1, 0)) + gap
    return VarLenTensor(values, offsets, lengths)


def random_rows(lengths, *shape, device="cpu", **options):
    return [torch.randn(length, *shape, **options).to(device) for length in lengths]


def rows_of(x):
    return list(x.unbind(x.batch_dim))


class Operands(NamedTuple):
    x: torch.Tensor  # var-len [rows, length, WIDTH]
    y: torch.Tensor  # the same lengths, built apart
    memory: torch.Tensor  # other lengths
    ids: torch.Tensor  # var-len [rows, length]
    per_row: torch.Tensor  # dense [rows, WIDTH, WIDTH]
    padded: torch.Tensor  # dense [rows, longest, WIDTH]
    weight: torch.Tensor  # [WIDTH, WIDTH]
    bias: torch.Tensor  # [WIDTH]


def operands(lengths, holes, device="cpu"):
    def dense(*shape):
        return torch.randn(*shape).to(device).requires_grad_()

    def ragged(lengths, holes, gap):
        return make(random_rows(lengths, WIDTH, device=device), holes, gap).requires_grad_()

    return Operands(
        ragged(lengths, holes, 2),
        ragged(lengths, holes, 1),
        ragged([length + 1 for length in reversed(lengths)], holes, 3),
        make([torch.randint(WIDTH, (length,)).to(device) for length in lengths], holes),
        dense(len(lengths), WIDTH, WIDTH),
        dense(len(lengths), max(lengths), WIDTH),
        dense(WIDTH, WIDTH),
        dense(WIDTH),
    )


def one_row(a, row):
    """The operands as a dense batch of just this row."""
    x, y, memory, ids = (tensor[row][None] for tensor in a[:4])
    padded = a.padded[row : row + 1, : x.shape[1]]
    return Operands(x, y, memory, ids, a.per_row[row : row + 1], padded, a.weight, a.bias)


def by_rows(program):
    """Make the oracle for a program whose result has the rows in dimension 0."""

    def loop(*args):
        a = Operands(*args)
        return [program(one_row(a, row))[0] for row in range(len(a.x))]

    return loop


def heads(x, count=2):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def added_in_place(a):
    z = a.x * 2
    z *= a.y
    z += a.bias
    return F.relu(z, inplace=True)


def split_three_ways(a):
    q, k, v = torch.cat([a.x, a.y, a.x * a.y], -1).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return attention(q, k, v).transpose(1, 2).flatten(2)


def reshaped_by_its_shape(a):
    rows, length, width = a.x.shape
    split = a.x.view(rows, length, 2, width // 2).transpose(1, 2)
    return split.transpose(1, 2).contiguous().reshape(rows, length, width)


def masked_attention(a):
    near = a.padded.detach() @ a.padded.detach().mT > 0
    return attention(heads(a.x), heads(a.y), heads(a.x), near[:, None])


def biased_attention(a):
    return attention(a.x, a.y, a.x, a.padded[:, None, :, 0])


FAMILIES = {
    "pointwise": {
        "unary": lambda a: F.gelu(-a.x).exp().clamp(max=2),
        "scalars": lambda a: 2 ** (1 - a.x) + 3 / (a.x.abs() + 1) + a.x**2,
        "built apart": lambda a: a.x * a.y + a.y,
        "features": lambda a: a.bias / (a.x.square() + 1) + a.bias[0] * a.x,
        "per row": lambda a: a.x * a.per_row[:, :1] - a.per_row[:, :1, :1],
        "padded": lambda a: a.padded * a.x,
        "var-len column": lambda a: a.x * a.y[..., :1] + a.ids[..., None],
        "where": lambda a: torch.where(a.x > a.y, a.x, a.bias).masked_fill(a.y > 1, 0.5),
        "integers": lambda a: 9 // (a.ids + 1) + (~(a.ids == 2)).long() % 2,
        "casts": lambda a: a.x.double().type_as(a.y).to(torch.float64),
        "dropout": lambda a: F.dropout(a.x, 0.5, training=False) + F.dropout(a.y, 1.0),
        "like": lambda a: torch.ones_like(a.x) + torch.full_like(a.y, 2) * a.x,
        "in place": added_in_place,
    },
    "features": {
        "linear": lambda a: F.linear(a.x, a.weight, a.bias),
        "embedding": lambda a: F.embedding(a.ids, a.weight) + a.weight[a.ids],
        "layer_norm": lambda a: F.layer_norm(a.x, (WIDTH,), a.bias, a.weight[0]),
        "rms_norm": lambda a: F.rms_norm(a.x, (WIDTH,), a.bias),
        "normalize": lambda a: F.normalize(a.x, dim=-1),
        "softmax": lambda a: a.x.softmax(-1) + F.log_softmax(a.y, dim=2),
        "sum": lambda a: a.x.sum(-1) + a.y.mean(2) + a.x.max(-1).values + a.x.std(-1),
        "cosine": lambda a: F.cosine_similarity(a.x, a.per_row[:, :1], dim=-1),
        "topk": lambda a: a.x.topk(3).values + a.x.sort().values[..., :3],
        "gather": lambda a: a.x.gather(2, a.ids.unsqueeze(-1)),
        "pad": lambda a: F.pad(F.glu(a.x), (1, 2)).flip(-1).roll(1, 2),
        "loss": lambda a: F.cross_entropy(a.x.transpose(1, 2), a.ids, reduction="none"),
    },
    "reductions": {
        "sum": lambda a: a.x.sum(1),
        "sum with features": lambda a: heads(a.x).sum((2, 3), keepdim=True),
        "integer sum": lambda a: a.ids.sum(1) + (a.ids > 2).sum(1),
        "mean": lambda a: a.x.mean(1),
        "centred": lambda a: a.x - a.x.mean(1, keepdim=True),
        "prod": lambda a: a.x.prod(1),
        "any and all": lambda a: (a.x > 0).any(1) ^ (a.y > -1).all(1),
        "logsumexp": lambda a: a.x.logsumexp(1),
        "var": lambda a: a.x.var((1, 2)),
        "std": lambda a: a.x.std(1, correction=0),
        "norm": lambda a: a.x.norm(dim=1) + torch.linalg.vector_norm(a.y, 1, dim=1),
        "softmax": lambda a: a.x.softmax(1),
        "log_softmax": lambda a: heads(a.x).log_softmax(2),
        "normalize": lambda a: F.normalize(a.x, dim=1),
        "layer_norm": lambda a: F.layer_norm(a.x, a.x.shape[1:]),
        "cumsum": lambda a: a.x.cumsum(1),
    },
    "extremes": {
        "amax": lambda a: a.x.amax(1) + a.y.amin((1, 2))[:, None],
        "max": lambda a: a.x.max(1).values + a.y.min(dim=1).indices,
        "argmax": lambda a: a.ids.argmax(1),
        "first and last": lambda a: a.x[:, 0] + a.x.select(1, -1),
    },
    "products": {
        "matrix": lambda a: a.x @ a.weight,
        "vector": lambda a: a.x @ a.bias,
        "from the left": lambda a: a.weight @ a.x.mT,
        "per row": lambda a: torch.bmm(a.x, a.per_row),
        "per head": lambda a: heads(a.x) @ a.weight.view(2, 4, WIDTH)[:, :, :3],
        "over items": lambda a: a.x.mT @ a.y,
        "padded over items": lambda a: a.padded.mT @ a.x,
        "per item": lambda a: a.x.unsqueeze(-1) @ a.y.unsqueeze(-2),
    },
    "attention": {
        "self": lambda a: attention(heads(a.x), heads(a.y), heads(a.x), scale=0.3),
        "causal": lambda a: attention(heads(a.x), heads(a.x), heads(a.y), is_causal=True),
        "cross": lambda a: attention(heads(a.x), heads(a.memory), heads(a.memory)),
        "causal cross": lambda a: attention(a.x, a.memory, a.memory, is_causal=True),
        "grouped": lambda a: attention(
            heads(a.x, 4), heads(a.y[..., :4]), heads(a.y), enable_gqa=True
        ),
        "dense keys": lambda a: attention(a.x, a.per_row, a.per_row),
        "dense queries": lambda a: attention(a.per_row, a.memory, a.memory),
        "mask": masked_attention,
        "bias": biased_attention,
        "split three ways": split_three_ways,
    },
    "shapes": {
        "unsqueeze": lambda a: a.x.unsqueeze(1).unsqueeze(-1).squeeze(1),
        "transpose": lambda a: a.x.transpose(0, 2).movedim(2, 0) + a.ids.T.t()[:, None],
        "select": lambda a: heads(a.x).select(1, 1).select(-1, -1),
        "view": reshaped_by_its_shape,
        "expand": lambda a: a.x[:, None].expand(-1, 3, -1, -1).repeat_interleave(2, dim=1),
        "split": lambda a: a.x.split(3, dim=-1)[2] * a.y.split_with_sizes([2, 6], 2)[0],
        "chunk": lambda a: torch.mul(*a.x.chunk(2, -1)),
        "index features": lambda a: a.x[..., [3, -1]] + a.x[:, :, 1:5:2],
        "shifted": lambda a: a.x[:, 1:] - a.x[:, :-1],
        "window": lambda a: a.x[:, -3:2],
        "cat features": lambda a: torch.cat([a.x, a.padded, a.y], -1),
        "cat items": lambda a: torch.cat([a.per_row[:, :1], a.x, a.memory], dim=1),
        "stack": lambda a: torch.stack([a.x, a.y], 2),
    },
}
# Torch raises for these on an empty row.
NEEDS_ITEMS = "extremes"
