"""Small models after public ones of fields other than text. Run this file for the docs' table.

Each keeps the habits of its field, such as its layout, its kind of mask and its fill value, whether
or not they suit the passes. Its ``inputs`` makes a call from a mask of the real positions.
"""

import math
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from work import measured_share

import ragged_compile
from ragged_compile.report import recording

WIDTH, HEADS, ITEMS = 16, 2, 50
# The last batch is the one that is measured.
BATCHES = [(11, 6, 9), (7, 13, 8, 5, 10), (40, 7, 9, 6, 12, 8, 5, 9)]

MODELS = {}


def after(field, name):
    def register(kind):
        kind.field, kind.name = field, name
        MODELS[kind.__name__] = kind
        return kind

    return register


def mlp(first=WIDTH, last=WIDTH, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(first, 2 * WIDTH), activation(), nn.Linear(2 * WIDTH, last))


def ids_for(real):
    return torch.randint(2, ITEMS, real.shape) * real


def values_for(real, width):
    return torch.randn(*real.shape, width) * real[..., None]


def torch_layer(**settings):
    return nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, **settings)


class Heads(nn.Module):
    """The projections around an attention. ``weigh`` turns its scores into weights."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, source, weigh, turn=lambda t: t):
        def split(t):
            return t.view(t.size(0), t.size(1), HEADS, -1).permute(0, 2, 1, 3)

        q, k, v = turn(split(self.q(x))), turn(split(self.k(source))), split(self.v(source))
        weights = weigh(torch.matmul(q, k.transpose(-1, -2)) / math.sqrt(q.size(-1)))
        return self.out(torch.matmul(weights, v).permute(0, 2, 1, 3).reshape(x.shape))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = Heads(), mlp(activation=nn.GELU)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))

    def forward(self, x, weigh, **settings):
        normed = self.norms[0](x)
        x = x + self.attention(normed, normed, weigh, **settings)
        return x + self.mlp(self.norms[1](x))


@after("Recommenders", "SASRec")
class NextItem(nn.Module):
    """Left padding, a causal mask alone, and a loss on the positions that ``where`` finds."""

    def __init__(self):
        super().__init__()
        self.items, self.places = nn.Embedding(ITEMS, WIDTH, 0), nn.Embedding(64, WIDTH, 0)
        self.norm, self.attention = nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, HEADS)
        self.mlp = mlp()

    def forward(self, history, liked, disliked):
        length = history.shape[1]
        x = self.items(history) * WIDTH**0.5
        x += self.places(torch.arange(1, length + 1) * (history != 0))
        x *= (history != 0).unsqueeze(-1)
        future = ~torch.tril(torch.ones(length, length, dtype=torch.bool))
        x = x.transpose(0, 1)
        query = self.norm(x)
        x = (query + self.attention(query, x, x, attn_mask=future)[0]).transpose(0, 1)
        x = x + self.mlp(x)
        good, bad = ((x * self.items(each)).sum(-1) for each in (liked, disliked))
        counted = torch.where(liked != 0)
        return F.softplus(-good[counted]).mean() + F.softplus(bad[counted]).mean()

    def inputs(self, real):
        return tuple(ids_for(real).flip(1) for _ in range(3))


@after("Recommenders", "BERT4Rec")
class ClozeItems(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.block = nn.Embedding(ITEMS, WIDTH), Block()
        self.head = nn.Linear(WIDTH, ITEMS)

    def forward(self, history, labels):
        mask = (history > 0).unsqueeze(1).repeat(1, history.size(1), 1).unsqueeze(1)
        x = self.block(self.items(history), lambda s: s.masked_fill(mask == 0, -1e9).softmax(-1))
        return F.cross_entropy(self.head(x).view(-1, ITEMS), labels.view(-1), ignore_index=0)

    def inputs(self, real):
        hidden = real & (torch.arange(real.size(1)) % 3 == 0)
        return ids_for(real).masked_fill(hidden, 1).flip(1), ids_for(hidden).flip(1)


@after("Recommenders", "DIN")
class InterestInTheCandidate(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH)
        self.score, self.head = mlp(4 * WIDTH, 1, nn.Sigmoid), mlp(2 * WIDTH, 1, nn.PReLU)

    def forward(self, history, lengths, candidate):
        keys, query = self.items(history), self.items(candidate)
        queries = query.unsqueeze(1).expand(-1, keys.size(1), -1)
        pairs = torch.cat([queries, keys, queries - keys, queries * keys], dim=-1)
        scores = self.score(pairs).transpose(1, 2)
        seen = (torch.arange(keys.size(1)).repeat(len(keys), 1) < lengths.view(-1, 1)).unsqueeze(1)
        scores = torch.where(seen, scores, torch.ones_like(scores) * (1 - 2**32))
        interest = torch.matmul(F.softmax(scores / WIDTH**0.5, dim=-1), keys).squeeze(1)
        return self.head(torch.cat([interest, query], dim=-1)).sigmoid()

    def inputs(self, real):
        return ids_for(real), real.sum(1), torch.randint(1, ITEMS, (len(real),))


@after("Recommenders", "NRMS")
class NewsReader(nn.Module):
    """Its softmax is an exponential, times the mask, over its sum."""

    def __init__(self):
        super().__init__()
        self.attention, self.score = Heads(), mlp(last=1, activation=nn.Tanh)

    def forward(self, clicked, mask, candidate):
        def weigh(scores):
            weights = torch.exp(scores) * mask[:, None, None, :]
            return weights / (weights.sum(dim=-1, keepdim=True) + 1e-8)

        x = self.attention(clicked, clicked, weigh)
        alpha = torch.exp(self.score(x)) * mask.unsqueeze(2)
        alpha = alpha / (alpha.sum(dim=1, keepdim=True) + 1e-8)
        return (torch.bmm(x.permute(0, 2, 1), alpha).squeeze(-1) * candidate).sum(-1)

    def inputs(self, real):
        return values_for(real, WIDTH), real.float(), torch.randn(len(real), WIDTH)


@after("Recommenders", "NARM")
class SessionReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.gru = nn.Embedding(ITEMS, WIDTH), nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.each, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.score, self.mix = nn.Linear(WIDTH, 1), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, session, lengths):
        states, _ = self.gru(self.items(session))
        last = states.gather(1, (lengths - 1).view(-1, 1, 1).expand(-1, -1, WIDTH))
        mask = session.gt(0).unsqueeze(2).expand_as(states)
        alpha = self.score(mask * torch.sigmoid(self.each(states) + self.last(last)))
        local = (alpha * states * mask).sum(1)
        return self.mix(torch.cat([local, last.squeeze(1)], 1)) @ self.items.weight.t()

    def inputs(self, real):
        return ids_for(real), real.sum(1)


@after("Proteins", "ESM-2")
class ProteinLanguage(nn.Module):
    """Rotary positions, a rescaling for masked residues, and a mean without the first token."""

    def __init__(self):
        super().__init__()
        self.residues, self.block = nn.Embedding(ITEMS, WIDTH, 0), Block()
        self.register_buffer("rates", 100 ** -torch.linspace(0, 1, WIDTH // HEADS // 2))

    def forward(self, tokens):
        pads = tokens.eq(0)
        x = self.residues(tokens)
        x.masked_fill_((tokens == 1).unsqueeze(-1), 0.0)
        hidden_share = (tokens == 1).sum(-1).to(x.dtype) / (~pads).sum(-1)
        x = x * 0.88 / (1 - hidden_share)[:, None, None]
        x = x * (1 - pads.unsqueeze(-1).type_as(x))
        angles = torch.outer(torch.arange(tokens.size(1)).type_as(x), self.rates).repeat(1, 2)

        def turn(t):
            first, second = t.chunk(2, dim=-1)
            return t * angles.cos() + torch.cat((-second, first), dim=-1) * angles.sin()

        def weigh(scores):
            if pads.any():
                scores = scores.masked_fill(pads[:, None, None], float("-inf"))
            return F.softmax(scores, dim=-1, dtype=torch.float32)

        x, keep = self.block(x, weigh, turn=turn)[:, 1:], ~pads[:, 1:, None]
        return (x * keep).sum(1) / keep.sum(1)

    def inputs(self, real):
        return (ids_for(real),)


@after("Proteins", "ProteinMPNN")
class NeighbourMessages(nn.Module):
    """Each residue hears from its nearest neighbours."""

    def __init__(self):
        super().__init__()
        self.residues, self.edges = nn.Embedding(ITEMS, WIDTH), nn.Linear(4, WIDTH)
        self.message, self.mlp = mlp(3 * WIDTH, activation=nn.GELU), mlp()
        self.head = nn.Linear(WIDTH, ITEMS)

    def forward(self, atoms, sequence, mask):
        both = mask.unsqueeze(1) * mask.unsqueeze(2)
        apart = both * ((atoms.unsqueeze(1) - atoms.unsqueeze(2)).pow(2).sum(3) + 1e-6).sqrt()
        apart = apart + (1 - both) * (apart.max(-1, keepdim=True)[0] + 1)
        near, who = torch.topk(apart, 4, dim=-1, largest=False)
        edges = self.edges(torch.exp(-((near.unsqueeze(-1) - torch.linspace(0, 3, 4)) ** 2)))
        h = self.residues(sequence)
        index = who.view(len(who), -1, 1).expand(-1, -1, WIDTH)
        others = torch.gather(h, 1, index).view(*who.shape, WIDTH)
        messages = self.message(torch.cat([h.unsqueeze(2).expand_as(others), others, edges], -1))
        h = h + (messages * both.gather(2, who).unsqueeze(-1)).sum(-2) / 30
        h = mask.unsqueeze(-1) * (h + self.mlp(h))
        picked = self.head(h).log_softmax(-1).gather(2, sequence.unsqueeze(-1)).squeeze(-1)
        return -(picked * mask).sum(-1) / mask.sum(-1)

    def inputs(self, real):
        return values_for(real, 3), ids_for(real), real.float()


@after("Proteins", "AlphaFold's gated attention")
class PairBiased(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.gate, self.transition = Heads(), nn.Linear(WIDTH, WIDTH), mlp()
        self.norm, self.bias = nn.LayerNorm(WIDTH), nn.Linear(4, HEADS, bias=False)

    def forward(self, single, pair, mask):
        penalty = (1e9 * (mask - 1))[:, None, None, :]
        bias, x = self.bias(pair).permute(0, 3, 1, 2), self.norm(single)
        mixed = self.attention(x, x, lambda scores: (scores + penalty + bias).softmax(-1))
        single = single + self.gate(x).sigmoid() * mixed
        return (single + self.transition(single)) * mask.unsqueeze(-1)

    def inputs(self, real):
        return values_for(real, WIDTH), torch.randn(*real.shape, real.size(1), 4), real.float()


@after("Proteins", "Light attention")
class Localisation(nn.Module):
    """Two wide convolutions give values and weights, with channels first."""

    def __init__(self):
        super().__init__()
        self.values, self.weights = (nn.Conv1d(WIDTH, WIDTH, 5, padding=2) for _ in range(2))
        self.head = mlp(2 * WIDTH, 10)

    def forward(self, x, mask):
        values, hidden = self.values(x), ~mask[:, None, :]
        weights = self.weights(x).masked_fill(hidden, -1e9).softmax(-1)
        peak, _ = values.masked_fill(hidden, -1e9).max(dim=-1)
        return self.head(torch.cat([(values * weights).sum(-1), peak], dim=-1))

    def inputs(self, real):
        return values_for(real, WIDTH).permute(0, 2, 1), real


@after("Speech", "Conformer")
class Recogniser(nn.Module):
    """The mask is strided to follow the subsampling, and applied again after the softmax."""

    def __init__(self):
        super().__init__()
        self.subsample, self.attention = nn.Conv1d(8, WIDTH, 3, 2), Heads()
        self.before, self.after = mlp(activation=nn.SiLU), mlp(activation=nn.SiLU)
        self.widen, self.narrow = nn.Conv1d(WIDTH, 2 * WIDTH, 1), nn.Conv1d(WIDTH, WIDTH, 1)
        self.depthwise = nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)
        self.norm, self.head = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 12)

    def forward(self, frames, lengths):
        mask = (torch.arange(frames.size(1)) < lengths.unsqueeze(1)).unsqueeze(1)[:, :, 2::2]
        x = self.subsample(frames.transpose(1, 2)).relu().transpose(1, 2)
        x, hidden = x + 0.5 * self.before(x), mask.unsqueeze(1).eq(0)

        def weigh(scores):
            weights = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1)
            return weights.masked_fill(hidden, 0.0)

        x = x + self.attention(x, x, weigh)
        y = F.glu(self.widen(x.transpose(1, 2).masked_fill(~mask, 0.0)), dim=1)
        y = self.narrow(F.silu(self.norm(self.depthwise(y)))).masked_fill(~mask, 0.0)
        x = x + y.transpose(1, 2)
        return self.head(x + 0.5 * self.after(x)).argmax(2).masked_fill(~mask.squeeze(1), 0)

    def inputs(self, real):
        return values_for(real, 8), real.sum(1)


@after("Speech", "FastSpeech 2")
class Durations(nn.Module):
    """Heads lead the batch, and the feed-forward layer is a convolution."""

    def __init__(self):
        super().__init__()
        self.phonemes, self.qkv = nn.Embedding(ITEMS, WIDTH, 0), nn.Linear(WIDTH, 3 * WIDTH)
        self.out, self.norm, self.head = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), mlp(last=1)
        self.up = nn.Conv1d(WIDTH, 2 * WIDTH, 3, padding=1)
        self.down = nn.Conv1d(2 * WIDTH, WIDTH, 1)

    def forward(self, phonemes, pads):
        (batch, length), x = phonemes.shape, self.phonemes(phonemes)
        q, k, v = (
            t.view(batch, length, HEADS, -1).permute(2, 0, 1, 3).reshape(HEADS * batch, length, -1)
            for t in self.qkv(x).chunk(3, -1)
        )
        hidden = pads.unsqueeze(1).expand(-1, length, -1).repeat(HEADS, 1, 1)
        scores = (torch.bmm(q, k.transpose(1, 2)) / 8**0.5).masked_fill(hidden, -math.inf)
        mixed = torch.bmm(scores.softmax(2), v).view(HEADS, batch, length, -1)
        x = self.norm(x + self.out(mixed.permute(1, 2, 0, 3).reshape(batch, length, -1)))
        x = x.masked_fill(pads.unsqueeze(-1), 0)
        x = x + self.down(F.relu(self.up(x.transpose(1, 2)))).transpose(1, 2)
        return self.head(x.masked_fill(pads.unsqueeze(-1), 0)).squeeze(-1).masked_fill(pads, 0.0)

    def inputs(self, real):
        return ids_for(real), ~real


@after("Speech", "ECAPA-TDNN's pooling")
class Speaker(nn.Module):
    """Lengths are fractions, and a weighted mean and deviation stand for the utterance."""

    def __init__(self):
        super().__init__()
        self.frames = nn.Sequential(nn.Conv1d(8, WIDTH, 1), nn.ReLU(), nn.BatchNorm1d(WIDTH))
        self.score = nn.Sequential(nn.Conv1d(3 * WIDTH, 8, 1), nn.Tanh(), nn.Conv1d(8, WIDTH, 1))
        self.head = nn.Linear(2 * WIDTH, 8)

    def forward(self, x, fractions):
        def statistics(weights):
            mean = (weights * x).sum(2, keepdim=True)
            return mean, (weights * (x - mean).pow(2)).sum(2, keepdim=True).clamp(1e-12).sqrt()

        x, length = self.frames(x), x.shape[-1]
        mask = (torch.arange(length) < (fractions * length).unsqueeze(1)).float().unsqueeze(1)
        context = [each.repeat(1, 1, length) for each in statistics(mask / mask.sum(2, True))]
        scores = self.score(torch.cat([x, *context], dim=1)).masked_fill(mask == 0, float("-inf"))
        return self.head(torch.cat(statistics(F.softmax(scores, dim=2)), dim=1).squeeze(2))

    def inputs(self, real):
        return values_for(real, 8).transpose(1, 2), (real.sum(1) - 0.5) / real.size(1)


@after("Point sets", "PointNet")
class PointClassifier(nn.Module):
    """A first network looks at the cloud and turns it for the second."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(
                nn.Conv1d(3, WIDTH, 1), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Conv1d(WIDTH, WIDTH, 1)
            )
            for _ in range(2)
        )
        self.turn, self.head = nn.Linear(WIDTH, 9), mlp(last=5)

    def forward(self, points, valid):
        def pool(x):
            return torch.max(x.masked_fill(~valid.unsqueeze(1), float("-inf")), 2)[0]

        turn = self.turn(pool(self.first(points.transpose(2, 1)))).view(-1, 3, 3) + torch.eye(3)
        return self.head(pool(self.second(torch.bmm(points, turn).transpose(2, 1))))

    def inputs(self, real):
        return values_for(real, 3), real


@after("Point sets", "Deep Sets")
class EquivariantSet(nn.Module):
    """The mask comes from the features, in which a pad is all zeros."""

    def __init__(self):
        super().__init__()
        self.embed, self.each, self.whole = mlp(4), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = mlp(last=2)

    def forward(self, members):
        mask = (members.abs().sum(-1, keepdim=True) != 0).float()
        x = self.embed(members)
        mean = (x * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        return self.head((F.elu(self.each(x) - self.whole(mean)) * mask).sum(1))

    def inputs(self, real):
        return (values_for(real, 4),)


@after("Point sets", "Particle Transformer")
class JetTagger(nn.Module):
    """Particles come first, and a class token attends to itself and to them at the end."""

    def __init__(self):
        super().__init__()
        self.embed, self.mlp, self.head = mlp(4), mlp(activation=nn.GELU), nn.Linear(WIDTH, 5)
        self.among, self.onto = (nn.MultiheadAttention(WIDTH, HEADS) for _ in range(2))
        self.token = nn.Parameter(torch.randn(1, 1, WIDTH))

    def forward(self, particles, mask):
        pads = ~mask.squeeze(1)
        x = self.embed(particles.permute(2, 0, 1).contiguous())
        x = x.masked_fill(~mask.permute(2, 0, 1), 0)
        x = x + self.among(x, x, x, key_padding_mask=pads)[0]
        x = x + self.mlp(x)
        token = self.token.expand(1, x.size(1), -1)
        pads = torch.cat((torch.zeros_like(pads[:, :1]), pads), dim=1)
        everything = torch.cat((token, x), dim=0)
        return self.head(self.onto(token, everything, everything, key_padding_mask=pads)[0][0])

    def inputs(self, real):
        return values_for(real, 4).transpose(1, 2), real.unsqueeze(1)


@after("Graphs", "Graphormer")
class MoleculeTransformer(nn.Module):
    """A virtual node leads, and the lengths of shortest paths bias the scores."""

    def __init__(self):
        super().__init__()
        self.atoms, self.paths = nn.Embedding(ITEMS, WIDTH, 0), nn.Embedding(8, HEADS, 0)
        self.virtual, self.head = nn.Embedding(1, WIDTH), nn.Linear(WIDTH, 1)
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, atoms, paths):
        graphs, nodes = atoms.shape[:2]
        pads = torch.cat((torch.zeros(graphs, 1, dtype=torch.bool), atoms[:, :, 0].eq(0)), dim=1)
        bias = torch.zeros(graphs, HEADS, nodes + 1, nodes + 1)
        bias[:, :, 1:, 1:] = bias[:, :, 1:, 1:] + self.paths(paths).permute(0, 3, 1, 2)
        virtual = self.virtual.weight.unsqueeze(0).repeat(graphs, 1, 1)
        x = torch.cat([virtual, self.atoms(atoms).sum(dim=-2)], dim=1)
        for block in self.blocks:
            x = block(
                x, lambda s: (s + bias).masked_fill(pads[:, None, None], -math.inf).softmax(-1)
            )
        return self.head(x)[:, 0, :]

    def inputs(self, real):
        atoms = torch.stack([ids_for(real), ids_for(real)], -1)
        return atoms, torch.randint(8, (*real.shape, real.size(1)))


def adjacency_for(real):
    linked = torch.rand(*real.shape, real.size(1)) < 0.3
    return ((linked | linked.mT) & real[:, None] & real[:, :, None]).float()


@after("Graphs", "Dense GCN")
class GraphConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x, adjacency, mask):
        batch, nodes, _ = adjacency.size()
        adjacency, own = adjacency.clone(), torch.arange(nodes)
        adjacency[:, own, own] = 1
        scale = adjacency.sum(dim=-1).clamp(min=1).pow(-0.5)
        adjacency = scale.unsqueeze(-1) * adjacency * scale.unsqueeze(-2)
        for layer in self.layers:
            x = torch.matmul(adjacency, layer(x))
            x = F.relu(x * mask.view(batch, nodes, 1).to(x.dtype))
        return self.head(x.sum(dim=1))

    def inputs(self, real):
        return values_for(real, WIDTH), adjacency_for(real), real


@after("Time series", "TST")
class SeriesTransformer(nn.Module):
    """Time comes first, and the output is zeroed at the pads and then averaged."""

    def __init__(self):
        super().__init__()
        self.project, self.head = nn.Linear(6, WIDTH), nn.Linear(WIDTH, 4)
        self.places = nn.Parameter(torch.randn(64, 1, WIDTH) * 0.02)
        self.encoder = nn.TransformerEncoder(torch_layer(), 1, enable_nested_tensor=False)

    def forward(self, series, observed):
        x = self.project(series.permute(1, 0, 2)) * math.sqrt(WIDTH)
        x = self.encoder(x + self.places[: x.size(0)], src_key_padding_mask=~observed)
        x = F.gelu(x).permute(1, 0, 2) * observed.unsqueeze(-1)
        return self.head(x.sum(1) / observed.sum(1, keepdim=True))

    def inputs(self, real):
        return values_for(real, 6), real


@after("Time series", "STraTS")
class ClinicalTriplets(nn.Module):
    """Each observation is a time, a variable and a value. Masks are arithmetic."""

    def __init__(self):
        super().__init__()
        self.time, self.value = mlp(1, activation=nn.Tanh), mlp(1, activation=nn.Tanh)
        self.variable, self.block = nn.Embedding(ITEMS, WIDTH), Block()
        self.score, self.head = mlp(last=1, activation=nn.Tanh), nn.Linear(WIDTH, 1)

    def forward(self, times, variables, values):
        mask = variables.clamp(0, 1)
        x = self.time(times[..., None]) + self.value(values[..., None]) + self.variable(variables)
        both = (mask[:, :, None] * mask[:, None, :])[:, None]
        penalty = (1 - both) * torch.finfo(x.dtype).min
        x = self.block(x, lambda scores: torch.softmax(scores + penalty, dim=-1))
        scores = self.score(x)[:, :, 0] + (1 - mask) * torch.finfo(x.dtype).min
        return self.head((x * torch.softmax(scores, dim=-1)[:, :, None]).sum(dim=1))

    def inputs(self, real):
        return torch.rand(real.shape) * real, ids_for(real), torch.randn(real.shape) * real


@after("Time series", "Transformer Hawkes process")
class EventStream(nn.Module):
    """A causal mask and a padding mask are added as bytes, and each event scores the next."""

    def __init__(self):
        super().__init__()
        self.kinds, self.block = nn.Embedding(ITEMS, WIDTH, 0), Block()
        self.intensity = nn.Linear(WIDTH, ITEMS)
        self.register_buffer("periods", 1e4 ** torch.linspace(0, 1, WIDTH))

    def forward(self, kinds, times):
        batch, length = kinds.size()
        keep = kinds.ne(0).type(torch.float).unsqueeze(-1)
        later = torch.triu(torch.ones(length, length, dtype=torch.uint8), diagonal=1)
        pads = kinds.eq(0).unsqueeze(1).expand(-1, length, -1).type_as(later)
        hidden = (pads + later.unsqueeze(0).expand(batch, -1, -1)).gt(0).unsqueeze(1)
        x = self.kinds(kinds) + torch.sin(times.unsqueeze(-1) / self.periods) * keep
        x = self.block(x, lambda scores: F.softmax(scores.masked_fill(hidden, -1e9), dim=-1))
        x *= keep
        rates = F.softplus(self.intensity(x))[:, :-1].gather(2, kinds[:, 1:, None])
        return (rates.log() * keep[:, 1:]).sum((1, 2))

    def inputs(self, real):
        return ids_for(real), torch.rand(real.shape).cumsum(1) * real


def real_positions(lengths):
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


class Outcome(NamedTuple):
    difference: str  # from eager; empty if there is none
    graphs: int
    measured: float
    reported: float | None
    reasons: list[str]


@torch.no_grad()
def check(name, **options):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    # The first call is the one that the report describes.
    calls = [model.inputs(real_positions(lengths)) for lengths in reversed(BATCHES)]
    compiled, difference = ragged_compile.compile(model, **{"codegen": "aten", **options}), ""
    with recording() as report:
        for call in calls:
            try:
                torch.testing.assert_close(compiled(*call), model(*call), rtol=1e-4, atol=1e-4)
            except AssertionError as error:
                difference = str(error)
    measured = measured_share(model, calls[0], compiled)
    reasons = [*report.refused("graph"), *report.refused("padding")]
    reasons += [f"a graph break: {found.reason}" for found in report.breaks]
    return Outcome(difference, len(report.graphs), measured, report.work_left, reasons)


def main(names):
    real = real_positions(BATCHES[-1]).float().mean().item()
    print(
        "| Field | After | Equals eager | Graphs | Work left | Real positions | Why more is left |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in names or MODELS:
        found, kind = check(name), MODELS[name]
        why = next(iter(found.reasons), "no remark") if found.measured > real + 0.1 else ""
        cells = [kind.field, kind.name, "no" if found.difference else "yes", found.graphs]
        cells += [f"{found.measured:.0%}", f"{real:.0%}", why]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
