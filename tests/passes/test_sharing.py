import functools
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from blocks import WIDTH, Block, by_bool, by_fill, check
from expecttest import assert_expected_inline
from torch import nn
from torch.utils.checkpoint import checkpoint
from versions import needs_torch
from work import measured_share

import ragged_compile
from ragged_compile.hf.versions import CACHE
from ragged_compile.report import recording
from ragged_compile.testing import assert_matches_eager

attention = F.scaled_dot_product_attention
WORDS = 30


def tokens(count, seed):
    return torch.randint(1, WORDS, (count,), generator=torch.Generator().manual_seed(seed))


def batch(prefix=9, side="right"):
    """A tree of prefixes, a repeated sequence, and near misses, none beside its like."""
    first, second = tokens(prefix, 1), tokens(3, 2)
    edited = first.clone()
    edited[1] = edited[1] % (WORDS - 1) + 1
    rows = [[first, second, tokens(2, 3)], [edited, second], [first, tokens(1, 4)], [second, first]]
    rows += [[first, second], [first, second, tokens(2, 3)], [first[:4]]]
    ids = nn.utils.rnn.pad_sequence([torch.cat(r) for r in rows], True, padding_side=side)
    return ids, (ids != 0).long()


def calls(side="right"):
    unrelated = tokens(12, 5).view(3, 4), torch.ones(3, 4, dtype=torch.long)
    return [batch(9, side), tuple(t[1:] for t in batch(14, side)), unrelated]


def distinct(ids):
    rows = [row[row != 0].tolist() for row in ids]
    return len({tuple(row[: n + 1]) for row in rows for n in range(len(row))})


def masked(seen, fill=None):
    def attend(q, k, v, mask):
        gap = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
        allowed = seen(gap, (mask != 0)[:, None, None])
        if fill is None:
            return attention(q, k, v, allowed)
        return (q @ k.mT).masked_fill(~allowed, fill).softmax(-1) @ v

    return attend


CAUSAL = masked(lambda gap, real: real & (gap >= 0))


class Model(nn.Module):
    def __init__(self, attend=CAUSAL, read=zoo.mean_pool, between=None, by_mask=True):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(40, WIDTH)
        self.blocks = nn.ModuleList(Block(attend=attend, between=between) for _ in range(2))
        self.read, self.by_mask = read, by_mask

    def forward(self, ids, mask, *extra):
        places = ((mask != 0).cumsum(1) - 1).clamp(min=0)
        x = self.words(ids) + self.places(places if self.by_mask else torch.arange(ids.shape[1]))
        for block in self.blocks:
            x = block.hidden(x + sum(extra) if extra else x, mask)
        return self.read(x, mask)


def share_of(report):
    return report.graphs[0].details.distinct_share


@pytest.mark.sampled
@pytest.mark.parametrize("side", ["right", "left"])
def test_each_distinct_row_is_computed_once_and_gradients_add_up(side):
    model, (ids, mask) = Model(), batch(side=side)
    report = check(model, calls(side), codegen="aten")
    assert_expected_inline(
        "\n".join(report.fired("sharing")), "computes equal prefixes once, wherever a batch has any"
    )
    assert f"T = packed rows = {mask.sum()} of {mask.numel()}" in str(report)
    assert f"D = distinct rows = {distinct(ids)} of {mask.sum()}" in str(report)


@torch.no_grad()
def test_the_work_follows_the_distinct_rows():
    model, call = Model(), batch(20)
    unshared = measured_share(model, call, skip_passes="sharing")
    found = measured_share(model, call)
    assert found < 1.05 * unshared * distinct(call[0]) / call[1].sum()
    assert ragged_compile.explain(model, *call).work_left == pytest.approx(found, abs=0.01)


@pytest.mark.parametrize("attend", [CAUSAL, by_bool])
@torch.no_grad()
def test_one_set_of_rows_feeds_another(attend):
    model = Model(attend)

    def with_first_layer(ids, mask):
        first = model.blocks[0].hidden(model.words(ids), mask)
        return zoo.mean_pool(model.blocks[1].hidden(first, mask), mask), first.detach()

    with recording() as report:
        compiler = functools.partial(ragged_compile.compile, codegen="aten")
        assert_matches_eager(with_first_layer, calls(), compiler=compiler)
    assert report.fired("sharing")


READERS = {
    "everything": lambda h, m: h,
    "last": zoo.last_token,
    "loss": lambda h, m: F.cross_entropy(h.flatten(0, 1), (m * 103 - 100).flatten()),
    "summed loss": lambda h, m: F.cross_entropy(h.mT, m * 103 - 100, reduction="sum"),
    "scores": lambda h, m: (h.log_softmax(-1).gather(2, m[..., None])[..., 0] * m).sum(1),
}


@pytest.mark.sampled
@pytest.mark.parametrize("reader", READERS)
def test_every_reader_gets_all_its_rows(reader):
    assert share_of(check(Model(read=READERS[reader]), calls("left"), codegen="aten")) < 0.8


ATTENTIONS = {
    "flag alone": lambda q, k, v, mask: attention(q, k, v, is_causal=True),
    "finite fill": masked(lambda gap, real: real & (gap >= 0), -1e9),
    "window": masked(lambda gap, real: real & (gap >= 0) & (gap < 3)),
    "odd pattern": masked(lambda gap, real: real & (gap >= 0) & (gap != 2)),
    "distance bias": lambda q, k, v, mask: attention(
        q, k, v, torch.arange(q.shape[2]).float().expand(q.shape[2], -1).tril().log()
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ATTENTIONS)
@torch.no_grad()
def test_prefixes_are_shared_under_any_mask_that_looks_back(kind):
    holed = batch()[0], batch()[1] * (torch.arange(14) != torch.arange(7)[:, None] + 4)
    model = Model(ATTENTIONS[kind], READERS["everything"])
    assert share_of(check(model, [*calls(), batch(side="left"), holed])) < 0.8


@pytest.mark.sampled
@pytest.mark.parametrize(
    "attend",
    [
        by_bool,
        by_fill(-1e9),
        masked(lambda gap, real: real & (gap >= -1)),
        masked(lambda gap, real: real & (gap >= 0), -2.0),
    ],
)
@torch.no_grad()
def test_where_a_row_sees_later_ones_only_whole_sequences_are_shared(attend):
    _, mask = batch()
    report = check(Model(attend), [*calls(), batch(side="left")])
    assert (mask.sum() - 14) / mask.sum() <= share_of(report) < 1


@torch.no_grad()
def test_equal_tokens_at_other_positions_or_with_other_inputs_are_other_rows():
    ids, mask = batch(side="left")
    assert share_of(check(Model(by_mask=False), [(ids, mask)])) > distinct(ids) / mask.sum()
    user = torch.randn(len(ids), 1, WIDTH)
    assert share_of(check(Model(), [(ids, mask, user)])) == 1
    torch.compiler.reset()
    assert share_of(check(Model(), [(ids, mask, user * 0 + 1)])) < 0.8


def near_misses(seed):
    """Two words and few differences, so that most rows nearly equal another."""
    torch.manual_seed(seed)
    size = tuple(torch.randint(3, 9, (2,)).tolist())
    ids = 1 + (torch.rand(size) < 0.15).long()
    mask = (torch.rand(size) < 0.85).long()
    mask[:, -1] = 1
    return ids, mask * (1 + (torch.rand(size) < 0.15))


def by_documents(q, k, v, mask):
    same = (mask[:, :, None] == mask[:, None])[:, None]
    return attention(q, k, v, same.tril())


def by_open_prefix(q, k, v, mask):
    causal = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
    return attention(q, k, v, causal | (mask == 2)[:, None, None])


@pytest.mark.parametrize("attend", [CAUSAL, ATTENTIONS["window"], by_documents, by_open_prefix])
@torch.no_grad()
def test_random_batches_of_near_misses(attend):
    model = Model(attend, READERS["everything"])
    compiled = ragged_compile.compile(model, codegen="aten")
    with recording() as report:
        for call in map(near_misses, range(150)):
            torch.testing.assert_close(compiled(*call), model(*call), rtol=1e-4, atol=1e-4)
    assert report.fired("sharing")


@pytest.mark.slow
def test_checkpointed_layers_share_rows_under_inductor():
    model = Model()
    for block in model.blocks:
        block.hidden = functools.partial(checkpoint, block.hidden, use_reentrant=False)
    compiled = functools.partial(ragged_compile.compile, fullgraph=True)
    with recording() as report:
        assert_matches_eager(model, calls(), compiler=compiled, max_graphs=1)
    assert share_of(report) < 0.8


class Sign(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad * grad.sign())


def cross_attend(q, k, v, mask):
    return CAUSAL(q, k, v, mask) + attention(q, *[mask[:, None, :, None] + q.new_ones(6)] * 2)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("model", "extra", "reason"),
    [
        (lambda: Model(), True, "needs a gradient of its own"),
        pytest.param(
            lambda: Model(between=Sign.apply),
            False,
            "has a backward of its own",
            marks=needs_torch("2.12", "breaks the graph at an `apply` that a module holds"),
        ),
        (lambda: Model(cross_attend), False, "reads the keys of another sequence"),
        (lambda: Model(between=lambda x: x.cumsum(1)), False, "computed or edited along the way"),
    ],
)
def test_what_rules_sharing_out_is_named(model, extra, reason):
    given = [torch.zeros(7, 14, WIDTH, requires_grad=True)] if extra else []
    with torch.set_grad_enabled("along" not in reason):
        report = check(model(), [(*batch(), *given)], codegen="aten")
    assert reason in "".join(report.refused("sharing")) and not report.fired("sharing")


@pytest.mark.parametrize("reader", [zoo.mean_pool, READERS["everything"]])
def test_dropout_rules_it_out(reader):
    report = ragged_compile.explain(Model(read=reader, between=nn.Dropout(0.5)), *batch())
    assert "randomness" in report.refused("sharing")[0] and not report.fired("sharing")


@pytest.mark.sampled
@pytest.mark.parametrize("options", [{"codegen": "aten"}, pytest.param({}, marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_labels", [False, True])
def test_a_transformers_language_model(has_labels, options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=2, num_key_value_heads=2, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()

    class Scoring(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, mask):
            if has_labels:
                labels = ids.masked_fill(mask == 0, -100)
                return model(ids, attention_mask=mask, labels=labels, use_cache=False).loss
            found = model(ids, attention_mask=mask, position_ids=(mask != 0).cumsum(1))
            return found.logits, found[CACHE].layers[1].keys

    with torch.set_grad_enabled(has_labels):
        found = check(Scoring(), calls("right" if has_labels else "left"), **options)
    assert share_of(found) < 0.8 and not math.isnan(found.work_left)
