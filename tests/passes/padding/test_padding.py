import math

import pytest
import torch
import torch.nn.functional as F
import zoo
from blocks import WIDTH, Block, by_fill, by_sum, check, every_padding, inputs, padded_products
from expecttest import assert_expected_inline
from torch import nn
from torch.utils.checkpoint import checkpoint

import ragged_compile
from ragged_compile.report import format_graph, recording

attention = F.scaled_dot_product_attention


def assert_packed(report):
    assert report.fired("padding") and not report.refused("padding")
    assert not padded_products(report.graph)


def test_rows_are_gathered_once_and_scattered_once():
    def pooled(x, weight, mask):
        return (F.linear(x, weight).tanh() * mask[..., None]).sum(1)

    x, mask = inputs()
    with torch.no_grad():
        report = ragged_compile.explain(
            pooled, x, torch.randn(5, WIDTH), mask, skip_passes="linear"
        )
    assert_expected_inline(
        format_graph(report.graph),
        """\
graph(x: f32[3, 7, 12], weight: f32[5, 12], mask: i64[3, 7]):
  %0: i64[3, 7, 1] = unsqueeze(mask, 2)
  %1: bool[3, 7, 1] = ne(%0, 0)
  %2: bool[3, 7] = reshape(%1, [3, 7])
  %3: bool[21] = flatten(%2)
  %4: i64[u0, 1] = nonzero(%3)
  %5: i64[u0] = select(%4, 1, 0)
  %6: i64[u0] = floor_divide(%5, 7)
  %7: i64[u0] = remainder(%5, 7)
  %8: f32[u0, 12] = index(x, [%6, %7])
  %9: f32[1, u0, 12] = reshape(%8, [1, u0, 12])
  %10: f32[1, u0, 5] = linear(%9, weight)
  %11: f32[1, u0, 5] = tanh(%10)
  %12: f32[u0, 5] = reshape(%11, [u0, 5])
  %13: f32[3, 7, 5] = new_zeros(%12, [3, 7, 5])
  %14: f32[3, 7, 5] = index_put(%13, [%6, %7], %12)
  %15: f32[3, 7, 5] = mul(%14, %0)
  %16: f32[3, 5] = sum(%15, [1])
  return %16""",
    )


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32])
def test_masks_of_any_dtype(dtype):
    assert_packed(check(Block(), every_padding(dtype)))


def test_a_float_mask_weighs_its_tokens():
    calls = [(x, mask * torch.rand(mask.shape)) for x, mask in every_padding()]
    assert_packed(check(Block(), calls))


def test_no_real_token_at_all():
    x, mask = inputs()
    assert_packed(check(Block(), [(x, mask), (x, mask * 0)]))


@pytest.mark.parametrize("shape", [(1, 6), (4, 1), (1, 1), (0, 5)])
def test_sizes_of_zero_and_one(shape):
    check(Block(), [inputs("holes", *shape)])


def set_in_place(hidden, mask):
    hidden[mask == 0] = -1e9
    return hidden.amax(1)


READERS = {
    "max": zoo.max_pool,
    "first": zoo.first_token,
    "last": zoo.last_token,
    "where": lambda h, m: torch.where(m[..., None] > 0, h, 0).sum(1),
    "bmm": lambda h, m: m[:, None].float() @ h,
    "einsum": lambda h, m: torch.einsum("bld,bl->bd", h, m.float()),
    "set in place": set_in_place,
    "shifted": lambda h, m: (h[:, :-1] * m[:, 1:, None]).sum(1),
    "first and mean": lambda h, m: (h[:, 0], zoo.mean_pool(h, m)),
    "gather": lambda h, m: h.gather(1, m.argmax(1)[:, None, None].expand(-1, 1, WIDTH)),
    "loss": lambda h, m: F.cross_entropy(h.flatten(0, 1), (m * 103 - 100).flatten()),
    "loss of two labels a token": lambda h, m: F.cross_entropy(
        h.unflatten(-1, (2, -1)).movedim(-1, 1), torch.stack([m, m & m.roll(1, 1)], -1) * 103 - 100
    ),
    "last, by an int32 index": lambda h, m: h[
        torch.arange(h.shape[0], dtype=torch.int32), m.sum(1) - 1
    ],
    "einsum with an ellipsis": lambda h, m: torch.einsum("...ld,...l->...d", h, m.float()),
    "loss per token": lambda h, m: F.cross_entropy(h.mT, m * 103 - 100, reduction="none"),
}


@pytest.mark.sampled
@pytest.mark.parametrize("reader", READERS)
def test_ways_to_read_only_some_rows(reader):
    assert_packed(check(Block(READERS[reader]), every_padding()))


def windowed(q, k, v, mask):
    steps = torch.arange(mask.shape[1])
    return attention(q, k, v, (mask != 0)[:, None, None] & ((steps[:, None] - steps).abs() <= 2))


def with_distance_bias(q, k, v, mask):
    steps = torch.arange(mask.shape[1])
    bias = -(steps[:, None] - steps).abs() * torch.tensor([0.5, 0.1])[:, None, None]
    return attention(q, k, v, bias.masked_fill(mask[:, None, None] == 0, -math.inf))


ATTENTIONS = {
    "finite fill": by_fill(-1e9),
    "added minimum": by_sum,
    "window": windowed,
    "distance bias": with_distance_bias,
    "causal alone": lambda q, k, v, mask: attention(q, k, v, is_causal=True),
}


@pytest.mark.sampled
@pytest.mark.parametrize("reader", ["first and mean", "shifted"])
@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention_keeps_its_meaning(kind, reader):
    """These readers take padded queries too, among them some that see no key."""
    with torch.no_grad():
        report = check(Block(READERS[reader], ATTENTIONS[kind]), every_padding())
    assert report.fired("padding")


class Mixing(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.mT).mT


NEAR_MISSES = {
    "returned": (lambda: Block(lambda h, m: h), "padded positions are returned"),
    "unmasked mean": (lambda: Block(lambda h, m: h.mean(1)), "mean reads padded positions"),
    "batch norm": (
        lambda: Block(between=Mixing(nn.BatchNorm1d(WIDTH, track_running_stats=False))),
        "batch_norm reads padded positions",
    ),
    "running sum": (lambda: Block(between=lambda x: x.cumsum(1)), "cumsum reads padded positions"),
    "sort": (lambda: Block(between=lambda x: x.sort(1).values), "sort reads padded positions"),
    "a fill that hides nothing": (lambda: Block(attend=by_fill(-50.0)), "masks with -50"),
    "weak fill with no bound": (
        lambda: Block(attend=lambda q, k, v, mask: by_fill(-1e4)(q, k.exp(), v, mask)),
        "masks with -10000",
    ),
    "softmax over the length": (
        lambda: Block(lambda h, m: zoo.mean_pool(h.softmax(1), m)),
        "softmax reads padded positions",
    ),
}


@pytest.mark.parametrize("kind", NEAR_MISSES)
def test_padding_that_is_read_stays_exact(kind):
    make, reason = NEAR_MISSES[kind]
    report = check(make(), every_padding())
    remark = next(r for r in report.remarks if r.pass_name == "padding" and reason in r.message)
    assert remark.way_out and remark.source is not None and not remark.fired


def test_attention_without_a_mask_reads_every_key():
    report = check(Block(attend=lambda q, k, v, mask: attention(q, k, v)), every_padding())
    assert "attention has no padding mask, so every key is read" in report.refused("padding")


def test_a_mask_that_needs_a_gradient_gets_it_at_pads_too():
    calls = [(x, mask.requires_grad_()) for x, mask in every_padding(torch.float32)]
    assert check(Block(), calls).refused("padding")


def test_a_mask_edited_between_its_two_uses():
    def read(hidden, mask):
        mask[:, -1] = 1
        return zoo.mean_pool(hidden, mask)

    check(Block(read), every_padding())


def pool_by_edited_weights(hidden, mask):
    weights = mask[..., None].repeat(1, 1, WIDTH)
    weights[..., 3] = 1
    return (hidden * weights).sum(1)


def index_by_edited_order(hidden, mask):
    order = torch.arange(len(mask))
    order[:1] = 1
    return hidden[order, mask.sum(1) - 1]


def gather_by_edited_index(hidden, mask):
    index = mask.argmax(1)[:, None, None].repeat(1, 1, WIDTH)
    index[..., 3] = 1
    return hidden.gather(1, index)


def with_an_edited_mask(q, k, v, mask):
    seen = (mask != 0)[:, None, None].repeat(1, 1, mask.shape[1], 1)
    seen[:, :, 1] = True
    return attention(q, k, v, seen)


def with_edited_positions(q, k, v, mask):
    steps = torch.arange(mask.shape[1])
    steps[1:2] = -1
    return attention(q, k, v, (mask != 0)[:, None, None] & (steps[:, None] >= 0))


def with_a_term_edited_after_its_use(q, k, v, mask):
    term = (1 - mask[:, None, None].float()) * -1e9
    bias = term + k[:, :, None, :, 0]
    term[..., :1] = -1e9
    return attention(q, k, v, bias)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "parts",
    [
        {"read": pool_by_edited_weights},
        {"read": index_by_edited_order},
        {"read": gather_by_edited_index},
        {"attend": with_an_edited_mask},
        {"attend": with_edited_positions},
        {"read": zoo.last_token, "attend": with_a_term_edited_after_its_use},
    ],
    ids=lambda parts: [*parts.values()][-1].__name__,
)
def test_an_edit_undoes_what_a_value_was_made_as(parts):
    check(Block(**parts), every_padding(without=("empty row",)))


def test_what_eager_copies_may_be_edited_before_the_backward_pass():
    weight = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def attend(q, k, v, mask):
        seen = (mask != 0)[:, None, None]
        mixed = attention(q, k, v, seen)
        seen[..., 0] = False
        return mixed

    def between(x):
        x = x * 2
        y = F.linear(x.transpose(0, 1), weight).transpose(0, 1)
        x[:, :1] = 0.25
        return y

    assert check(Block(attend=attend), every_padding()).fired("padding")
    block = Block(between=between)
    block.weight = weight
    assert len(check(block, every_padding()).fired("linear")) == 3


def test_a_mask_that_is_the_same_for_every_query_is_read_once():
    def attend(q, k, v, mask):
        queries = torch.arange(mask.shape[1])[:, None]
        return attention(q, k, v, (mask != 0)[:, None, None] & (queries >= 0))

    report = check(Block(attend=attend), every_padding())
    (call,) = report.graph.find_nodes(op="call_function", target=torch.ops.ragged.attention.default)
    assert call.kwargs["mask"].meta["val"].shape[1:3] == (1, 1)


def test_broadcasts_by_logical_size_when_the_token_count_is_a_coincidence():
    block = Block()

    def shifted(x, mask, per_sequence, per_position):
        return block(block.hidden(x, mask) * per_sequence + per_position, mask)

    calls = []
    for count in (3, 5, 1, WIDTH):
        mask = (torch.arange(15) < count).view(5, 3).T.contiguous().long()
        calls.append((torch.randn(3, 5, WIDTH), mask, torch.randn(3, 1, WIDTH), torch.randn(5, 1)))
    with torch.no_grad():
        assert_packed(check(shifted, calls))


def test_ignore_keeps_what_the_graph_reads_exact():
    block, (x, mask) = Block(lambda h, m: (h, h.mean(1))), inputs()
    hidden, mean = ragged_compile.compile(block, padding="ignore", codegen="aten")(x, mask)
    expected = block(x, mask)
    torch.testing.assert_close((hidden, mean), (expected[0] * mask[..., None], expected[1]))


class Translator(nn.Module):
    """The source and the target share a table of positions, and so their shapes."""

    def __init__(self):
        super().__init__()
        self.encoder, self.positions = Block(), nn.Parameter(torch.randn(1, 7, WIDTH))
        self.decoder = Block(attend=lambda q, k, v, mask: attention(q, k, v, is_causal=True))

    def forward(self, source, mask, target):
        places = self.positions.expand(source.shape[0], -1, -1)
        memory, embedded = self.encoder.hidden(source + places, mask), target + places
        seen = (mask != 0)[:, None]
        decoded = self.decoder.hidden(embedded, None)
        crossed = [x + attention(x, memory, memory, seen) for x in (decoded, embedded)]
        return memory, embedded, *crossed, memory + decoded


def test_ignore_zeroes_only_what_its_own_self_attention_masks():
    model, (source, mask) = Translator(), inputs()
    call = source, mask, torch.randn_like(source)
    compiled = ragged_compile.compile(model, padding="ignore", codegen="aten", dynamic=False)
    with torch.no_grad():
        memory, *others = model(*call)
        torch.testing.assert_close(compiled(*call), (memory * mask[..., None], *others))


def test_ignore_without_fullgraph_warns_and_stays_exact():
    block, call = Block(lambda h, m: h), inputs()
    options = {"padding": "ignore", "codegen": "aten"}
    with pytest.warns(UserWarning, match="needs fullgraph=True"):
        actual = torch.compile(block, backend="ragged", options=options)(*call)
    torch.testing.assert_close(actual, block(*call))


def test_dropout_is_packed_and_unbiased():
    def dropping(q, k, v, mask):
        return attention(q, k, v, (mask != 0)[:, None, None], dropout_p=0.25)

    block, (x, mask) = Block(attend=dropping, between=nn.Dropout(0.25)), inputs(batch=2)
    x, mask = x.repeat(3000, 1, 1), mask.repeat(3000, 1)
    with recording() as report:
        actual = ragged_compile.compile(block, codegen="aten")(x, mask).view(3000, -1)
    expected = block(x, mask).view(3000, -1)
    assert_packed(report)
    torch.testing.assert_close(actual.mean(0), expected.mean(0), atol=0.03, rtol=0)
    torch.testing.assert_close(actual.std(0), expected.std(0), atol=0.02, rtol=0.1)


class Checkpointed(Block):
    def forward(self, x, mask):
        for _ in range(2):
            x = checkpoint(self.hidden, x, mask, use_reentrant=False)
        return self.read(x, mask)


@pytest.mark.slow
def test_checkpointed_layers_are_packed():
    assert_packed(check(Checkpointed(), every_padding(), codegen="inductor"))


@pytest.mark.slow
def test_ops_that_ask_how_many_rows_there_are():
    """In their decompositions, their backward formulas or Inductor's lowerings."""

    def pooled(x, weight, mask):
        h = F.linear(x, weight[0]).tanh()
        mixed = torch.einsum("bld,hde->bhle", h, weight).sum(1)
        scans = h.cumsum(-1) + h.cumprod(-1) + h.prod(-1, keepdim=True)
        return zoo.mean_pool(mixed + scans + F.logsigmoid(h) + h.logsumexp(-1, True), mask)

    x, mask = inputs()
    call = x, torch.randn(2, WIDTH, WIDTH, requires_grad=True), mask
    report = check(pooled, [call], codegen="inductor", dynamic=False)
    assert report.fired("padding") == ["packed 2 matrix products onto the rows that are read"]
    assert sum("needs the row count" in reason for reason in report.refused("padding")) == 5


@pytest.mark.sampled
@pytest.mark.parametrize("mask_kind", ["float padding", "padding and causal"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_fused_encoder_layer(mask_kind, norm_first):
    layer = nn.TransformerEncoderLayer(
        WIDTH, 2, 16, batch_first=True, norm_first=norm_first, activation="gelu"
    ).eval()

    def pooled(x, mask):
        if mask_kind == "float padding":
            return zoo.mean_pool(layer(x, src_key_padding_mask=(1 - mask) * 0.5), mask)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return zoo.mean_pool(layer(x, future, mask == 0), mask)

    with torch.no_grad():
        assert_packed(check(pooled, every_padding(without=("empty row", "left", "holes"))))
