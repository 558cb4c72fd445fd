import math

import blocks
import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from expecttest import assert_expected_inline
from rewriting import body, check, nodes_named, tensors

import ragged_compile

LOWEST = torch.finfo(torch.float32).min


def inputs(batch=2, queries=5, keys=7, dtype=torch.float32, width=8):
    heads = 3
    q, k, v, bias = tensors(
        (batch, heads, queries, width),
        (batch, heads, keys, width),
        (batch, heads, keys, 6),
        (heads, queries, keys),
        dtype=dtype,
    )
    keep = torch.rand(batch, 1, queries, keys) < 0.6
    keep[..., 0] = True
    return q, k, v, bias, keep


def masked(q, k, v, bias, keep):
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1]) + bias
    return scores.masked_fill(~keep, -math.inf).softmax(-1) @ v


def in_three_dims(q, k, v, bias, keep):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT / torch.tensor(24.0).sqrt())
    scores = scores.view(-1, 3, 5, 7).masked_fill(keep.logical_not(), LOWEST)
    return torch.bmm(scores.softmax(-1).view(-1, 5, 7), v.flatten(0, 1)).view(-1, 3, 5, 6)


def with_baddbmm(q, k, v, bias, keep):
    bias = bias.repeat(2, 1, 1)
    scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.25)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


def with_einsum(q, k, v, bias, keep):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.3
    return torch.einsum("bkhd,bhqk->bqhd", v, torch.where(keep, scores, -1e9).softmax(-1))


def in_place(q, k, v, bias, keep):
    scores = q @ k.mT
    scores *= 0.2
    scores += bias
    scores.masked_fill_(~keep, LOWEST)
    return F.dropout(scores.softmax(-1), 0.1, training=False) @ v


def mix(scores, v):
    return scores.softmax(-1) @ v


def beside_a_sink(scores, sinks, v, kept=slice(-1)):
    joined = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    return (joined - joined.max(-1, keepdim=True).values).softmax(-1)[..., kept] @ v


def hiding(keep):
    return torch.where(keep, 0.0, LOWEST)


SPELLINGS = {
    "a sink": lambda q, k, v, b, m: beside_a_sink(q @ k.mT + hiding(m), b[:, :1, :1].sigmoid(), v),
    "masked": masked,
    "three dims": in_three_dims,
    "baddbmm": with_baddbmm,
    "einsum": with_einsum,
    "in place": in_place,
    "ellipsis": lambda q, k, v, b, m: mix(torch.einsum("...id,...jd->...ij", q, k), v),
    "matrices": lambda q, k, v, b, m: mix(q[0, 0] @ k[0, 0].T + b[0], v[0, 0]),
    "one key set": lambda q, k, v, b, m: mix(F.linear(q, k[0, 0]), v[0, 0]),
    "one query set": lambda q, k, v, b, m: mix(q[0] @ k.mT, v),
    "scaled operands": lambda q, k, v, b, m: mix((q * 0.5) @ (-k / 3).mT, v),
    "bias on the left": lambda q, k, v, b, m: mix(b + q @ k.mT - b[0] + 2, v),
    "scaled after the bias": lambda q, k, v, b, m: mix((q @ k.mT + b) * -0.5, v),
    "scale for each head": lambda q, k, v, b, m: mix(q @ k.mT * b[:, :1, :1], v),
    "integer bias": lambda q, k, v, b, m: mix(q @ k.mT + m.long() * 3, v),
    "small fill": lambda q, k, v, b, m: mix((q @ k.mT).masked_fill(m, 1.5) / 2, v),
    "fill first": lambda q, k, v, b, m: mix(torch.where(~m, torch.tensor(-1e4), q @ k.mT), v),
    "bias after -inf": lambda q, k, v, b, m: mix((q @ k.mT).masked_fill(~m, -math.inf) + b, v),
    "capped": lambda q, k, v, b, m: mix(
        ((q @ k.mT * 0.4 / 1.5).tanh() * 1.5 + b).masked_fill(~m, LOWEST), v
    ),
    "bare tanh": lambda q, k, v, b, m: mix((q @ k.mT).tanh(), v),
    "scaled after the cap": lambda q, k, v, b, m: mix((3 * (q @ k.mT).tanh() + b) / -2, v),
    "tensor scale in the cap": lambda q, k, v, b, m: mix((q @ k.mT * b[:, :1, :1]).tanh() * 2, v),
    "two masks": lambda q, k, v, b, m: mix(
        (q @ k.mT).masked_fill(m, LOWEST).masked_fill(b > 1, LOWEST), v
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_becomes_one_call(name):
    report = check(SPELLINGS[name], inputs())
    assert len(nodes_named(report, "dense_attention")) == 1
    assert not nodes_named(
        report, "softmax", "matmul", "bmm", "baddbmm", "einsum", "linear", "tanh"
    )


def test_the_mask_stays_a_mask_and_the_bias_stays_small():
    def merge_heads(q, k, v, bias, keep):
        return masked(q, k, v, bias, keep).transpose(1, 2).flatten(2)

    report = check(merge_heads, inputs())
    assert_expected_inline(
        body(report),
        """\
%0: f32[1, 3, 5, 7] = reshape(bias, [1, 3, 5, 7])
%1: f32[2, 3, 5, 6] = ragged.dense_attention(q, k, v, mask=keep, bias=%0, fill=-inf, scale=0.35355339059327373, nan_if_empty=True)
%2: f32[2, 5, 3, 6] = permute(%1, [0, 2, 1, 3])
%3: f32[2, 5, 18] = reshape(%2, [2, 5, 18])
return %3""",  # noqa: E501
    )


def test_batch_and_heads_are_recovered_from_three_dims():
    assert_expected_inline(
        body(check(in_three_dims, inputs())),
        """\
%0: f32[2, 3, 5, 6] = ragged.dense_attention(q, k, v, mask=keep, fill=-3.4028234663852886e+38, scale=0.20412413780349342, nan_if_empty=True)
%1: f32[2, 3, 5, 6] = clone(%0, memory_format=contiguous_format)
return %1""",  # noqa: E501
    )


def test_one_graph_serves_every_size_and_scale():
    check(masked, inputs(), inputs(4, 2, 33, width=17), inputs(3, 19, 3, width=3), dynamic=True)


def test_a_symbolic_float_scale_needs_no_recompile():
    def attend(q, k, v, scale):
        return mix(q @ k.mT * scale, v)

    calls = [(*inputs()[:3], scale) for scale in (0.3, 0.7)]
    with ragged_compile.report.recording() as report:
        ragged_compile.testing.assert_matches_eager(
            attend, calls, dynamic=True, options={"codegen": "aten"}, max_graphs=1
        )
    assert report.fired("attention")


def test_a_softmax_in_float32_between_bfloat16_products():
    def attend(q, k, v, bias, keep):
        return F.softmax(q @ k.mT * 0.3 + bias, -1, dtype=torch.float32).to(q.dtype) @ v

    assert check(attend, inputs(dtype=torch.bfloat16)).fired("attention")


def test_a_float32_bias_that_is_added_in_place_to_bfloat16_scores():
    def attend(q, k, v, bias, keep):
        return mix((q @ k.mT).add_(bias.float() / 3), v)

    assert check(attend, inputs(dtype=torch.bfloat16), rtol=0.1, atol=0.1).fired("attention")


def test_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        report = check(lambda q, k, v: mix(q @ k.mT / 3, v), inputs()[:3], rtol=5e-2, atol=5e-2)
    assert report.fired("attention")


@pytest.mark.parametrize("fill", [-math.inf, LOWEST])
def test_a_query_with_every_key_masked_gets_what_eager_gives(fill):
    def attend(q, k, v, bias, keep):
        return mix((q @ k.mT).masked_fill(~keep, fill), v)

    given = inputs()
    given[-1][0, 0, 1] = False
    with torch.set_grad_enabled(fill == LOWEST):
        assert check(attend, given).fired("attention")


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v, b, m: mix(torch.where(m, q @ k.mT, LOWEST) + hiding(b > 0), v),
        lambda q, k, v, b, m: mix((q @ k.mT + hiding(m) + hiding(b > 0)).clamp_min(LOWEST), v),
        lambda q, k, v, b, m: mix(torch.max(q @ k.mT + hiding(m), torch.full((), LOWEST)), v),
    ],
)
def test_masked_scores_may_be_edited_again_where_no_gradient_flows(attend):
    given = inputs()
    given[-1][0, 0, 1] = False
    with torch.no_grad():
        assert check(attend, given).fired("attention")
    assert "changes a gradient" in check(attend, given).refused("attention")[0]


def test_dropout_is_passed_on():
    def attend(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.25) @ v

    (call,) = nodes_named(ragged_compile.explain(attend, *inputs()[:3]), "dense_attention")
    assert call.kwargs["dropout_p"] == 0.25


def returns_probabilities(q, k, v, bias, keep):
    probabilities = (q @ k.mT).softmax(-1)
    return probabilities @ v, probabilities


def edits_the_keys_midway(q, k, v, bias, keep):
    k = k.detach().clone()
    scores = q.detach() @ k.mT
    k.zero_()
    return mix(scores, v), k


NEAR_MISSES = {
    "probabilities are also read": returns_probabilities,
    "in place": edits_the_keys_midway,
    "finite fill": lambda q, k, v, b, m: mix((q @ k.mT).masked_fill(m, -2.0) + b, v),
    "different values": lambda q, k, v, b, m: mix(
        (q @ k.mT).masked_fill(m, -2.0).masked_fill(b > 0, -3.0), v
    ),
    "one constant": lambda q, k, v, b, m: mix(torch.where(m, q @ k.mT, b), v),
    "may not be positive": lambda q, k, v, b, m: mix((q @ k.mT).masked_fill(m, -2.0) * -1, v),
    "capped after a mask": lambda q, k, v, b, m: mix((q @ k.mT).masked_fill(m, LOWEST).tanh(), v),
    "a bias or": lambda q, k, v, b, m: mix((q @ k.mT + b).tanh() * 2, v),
    "another cap": lambda q, k, v, b, m: mix(((q @ k.mT).tanh() * 2).tanh(), v),
    "cap of the scores is not": lambda q, k, v, b, m: mix((q @ k.mT).tanh() * b[0, 0, 0], v),
    "capped at 0": lambda q, k, v, b, m: mix((q @ k.mT).tanh() * 0, v),
    "has a sink": lambda q, k, v, b, m: beside_a_sink(
        (q @ k.mT).masked_fill(m, -2.0), b[:, :1, :1].tanh(), v
    ),
    "rounded": lambda q, k, v, b, m: mix((q @ k.mT).bfloat16().float(), v),
    "several sets of values": lambda q, k, v, b, m: mix(q[0] @ k[0].mT, v),
    "no fast path": lambda q, k, v, b, m: mix(q.double() @ k.double().mT, v.double()),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_near_misses_are_refused(reason):
    report = check(NEAR_MISSES[reason], inputs(), rtol=1e-4, atol=1e-4)
    (refusal,) = report.refused("attention")
    assert reason in refusal
    assert not report.fired("attention")


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v, b, m: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v, b, m: mix(b - q @ k.mT, v),
        lambda q, k, v, b, m: mix((q @ k.mT).clamp_min(-1), v),
        lambda q, k, v, b, m: beside_a_sink(q @ k.mT, b[:, :1, :1].tanh(), v, slice(1, None)),
        lambda q, k, v, b, m: beside_a_sink(q @ k.mT, hiding(m[..., 1:2]), v),
        lambda q, k, v, b, m: mix(q @ k.mT * b, v),
        lambda q, k, v, b, m: mix((q @ k.mT).flatten(2).view(2, 3, 7, 5).mT, v),
    ],
)
def test_other_programs_are_left_alone(fn):
    assert not check(fn, inputs()).fired("attention")


@pytest.mark.parametrize(
    "name",
    [
        "DebertaV2",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("MPNet", "Bert", "GPT2", "Llama")
        ),
    ],
)
def test_transformers_models(name):
    config = getattr(transformers, f"{name}Config")(
        vocab_size=50,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=48,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        use_cache=False,
        attn_implementation="eager",
    )
    model = transformers.AutoModel.from_config(config).eval()
    ids, mask = torch.randint(3, 50, (2, 6)), (torch.arange(6) < torch.tensor([[6], [2]])).long()
    with torch.no_grad():
        report = check(lambda i, m: model(i, attention_mask=m).last_hidden_state, (ids, mask))
    fused = report.graphs[0].steps["attention"]
    (call,) = fused.find_nodes(op="call_function", target=torch.ops.ragged.dense_attention.default)
    assert call.meta["val"].shape == (2, 4, 6, 8)


# The small cap and the large scale make the cap change the result.
GEMMA_2 = {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1}


@pytest.mark.parametrize(
    ("name", "options", "setting", "expected"),
    [
        ("Gemma2", GEMMA_2 | {"attn_implementation": "eager"}, "softcap", 0.5),
        pytest.param("Mistral", {}, "window", 2, marks=pytest.mark.slow),
    ],
)
def test_caps_and_windows_reach_the_packed_call(name, options, setting, expected):
    config = getattr(transformers, f"{name}Config")(
        vocab_size=zoo.VOCABULARY,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        intermediate_size=48,
        sliding_window=3,
        initializer_range=0.2,
        use_cache=False,
        **options,
    )
    model = zoo.Pooled(transformers.AutoModel.from_config(config)).eval()
    report = blocks.check(model, zoo.every_padding(), tolerance=3e-4)
    assert report.fired("padding") and not blocks.padded_products(report.graph)
    (call,) = nodes_named(report, "attention")
    assert call.kwargs[setting] == expected
