import itertools
import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from ragged_compile import ops
from ragged_compile.ops import attention_reference
from ragged_compile.ops.attention_call import CALL_DEFAULTS

MIN = torch.finfo(torch.float32).min
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}


def offsets_of(lengths, start=0):
    return torch.tensor([0, *itertools.accumulate(lengths)]) + start


def written_out(
    query,
    key,
    value,
    query_offsets,
    key_offsets,
    key_rows=None,
    value_rows=None,
    query_positions=None,
    key_positions=None,
    mask=None,
    bias=None,
    fill=-math.inf,
    scale=None,
    causal=False,
    softcap=None,
    window=None,
    sink=False,
):
    """The contract, one sequence at a time."""
    query, key, value = (t.flatten(0, -3).double() for t in (query, key, value))
    heads = query.shape[1]
    key, value = (t.repeat_interleave(heads // t.shape[1], 1) for t in (key, value))
    output = query.new_zeros(len(query), heads, value.shape[2])
    for b in range(len(query_offsets) - 1):
        queries = torch.arange(query_offsets[b], query_offsets[b + 1])
        entries = torch.arange(key_offsets[b], key_offsets[b + 1])
        rows = entries if key_rows is None else key_rows[entries]
        i = torch.arange(len(queries)) if query_positions is None else query_positions[queries]
        j = torch.arange(len(entries)) if key_positions is None else key_positions[entries]

        def read(t, b=b, i=i, j=j):
            t = t[b if len(t) > 1 else 0]
            return t[:, i * (t.shape[1] > 1)][:, :, j * (t.shape[2] > 1)]

        scores = torch.einsum("qhd,khd->hqk", query[queries], key[rows])
        scores = scores * (query.shape[2] ** -0.5 if scale is None else scale)
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        if bias is not None:
            scores = scores + read(bias)
        if mask is not None:
            scores = scores.masked_fill(~read(mask), fill)
        if causal:
            scores = scores.masked_fill(j > i[:, None], -math.inf)
        if window is not None:
            scores = scores.masked_fill((j - i[:, None]).abs() > window, -math.inf)
        empty = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(empty, 0).softmax(-1) * ~empty
        if sink:
            weights = torch.nn.functional.pad(scores, (0, 1)).softmax(-1)[..., :-1]
        values = value[rows if value_rows is None else value_rows[entries]]
        output[queries] = torch.einsum("hqk,khd->qhd", weights, values)
    return output


def random_rows(rng, count, heads, width, dtype):
    layout = rng.choice(["plain", "slice", "heads first", "pool", "dense cache", "wide steps"])
    page = rng.choice([n for n in (1, 2, 3, 4, 16) if count % n == 0])
    if layout == "slice":
        return torch.randn(count, heads + 2, width + 1, dtype=dtype)[:, 1:-1, 1:]
    if layout == "heads first":
        return torch.randn(heads, count, width, dtype=dtype).transpose(0, 1)
    if layout == "pool":
        return torch.randn(count // page, 2, page, heads, width, dtype=dtype)[:, 1]
    if layout == "dense cache":
        return torch.randn(count // page, heads, page, width, dtype=dtype).transpose(1, 2)
    step = 2 if layout == "wide steps" else 1
    return torch.randn(count, heads, width * step, dtype=dtype)[..., ::step]


def random_call(seed, dtype):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sequences = rng.choice([1, 2, 3, 5])
    decoding = rng.random() < 0.4
    queries = [
        rng.choice([1, 1, 2, 0] if decoding else [0, 1, 3, 17, 33, 101]) for _ in range(sequences)
    ]
    keys = [rng.choice([0, 1, 3, 17, 33, 130, 600 if decoding else 260]) for _ in range(sequences)]
    heads, key_heads, value_heads = rng.choice(
        [(1, 1, 1), (3, 3, 3), (4, 1, 1), (6, 2, 2), (12, 2, 3)]
    )
    width, value_width = rng.choice([(1, 1), (3, 17), (17, 3), (32, 32), (33, 33), (80, 72)])
    query_offsets, key_offsets = (offsets_of(n, rng.choice([0, 2])) for n in (queries, keys))
    query_count, entries = (int(o[-1]) + rng.choice([0, 3]) for o in (query_offsets, key_offsets))

    options, rows = {}, entries
    if rng.random() < 0.5:
        rows = 48
        options["key_rows"] = table = torch.randint(rows, (entries,))
        prefix = torch.randint(rows, (max(keys),))
        for start, count in zip(key_offsets.tolist(), keys):
            shared = max(count - rng.choice([0, 1, 20]), 0)
            table[start : start + shared] = prefix[:shared]
    length = max(queries + keys) + 5
    for name, offsets, count in (
        ("query", query_offsets, query_count),
        ("key", key_offsets, entries),
    ):
        kind = rng.choice(["none", "shifted", "holes"])
        if kind != "none":
            options[f"{name}_positions"] = positions = torch.full((count,), -1)
            for start, end in itertools.pairwise(offsets.tolist()):
                chosen = torch.randperm(length) if kind == "holes" else torch.arange(5, length)
                positions[start:end] = chosen[: end - start].sort().values

    def over_scores():
        shape = [rng.choice([1, full, full]) for full in (sequences, heads, length, length)]
        return (
            torch.randn(shape)
            if rng.random() < 0.7
            else torch.randn(shape[::-1]).permute(3, 2, 1, 0)
        )

    def pattern(noise):
        if rng.random() < 0.5:
            return noise > rng.choice([-1, 2])
        i, j = torch.arange(noise.shape[2])[:, None], torch.arange(noise.shape[3])
        return (noise > -9) & ((i - j).abs() < 20) & (j >= rng.choice([0, 40]))

    if rng.random() < 0.6:
        options |= {"mask": pattern(over_scores()), "fill": rng.choice([-math.inf, MIN, -1e4, 0.5])}
    if rng.random() < 0.5:
        bias = over_scores().to(rng.choice([dtype, torch.float32]))
        options["bias"] = (
            bias.masked_fill(~pattern(bias), -math.inf) if rng.random() < 0.4 else bias
        )
    options |= {"causal": rng.random() < 0.3, "scale": rng.choice([None, 0.1])}
    query = random_rows(rng, query_count, heads, width, dtype)
    key = random_rows(rng, rows, key_heads, width, dtype)
    if rng.random() < 0.2:
        rows = 36
        options["value_rows"] = options.get("key_rows", torch.arange(entries)) % rows
        options["value_rows"][::50] = torch.randint(rows, options["value_rows"][::50].shape)
    value = random_rows(rng, rows, value_heads, value_width, dtype)
    options["softcap"] = rng.choice([None, None, None, 0.7, 30.0])
    options["window"] = rng.choice([None, None, None, 0, 9, 140])
    options["sink"] = seed % 5 == 4
    return (query, key, value, query_offsets, key_offsets), options


def with_gradients(run, arguments, options):
    leaves = [t.requires_grad_() for t in (*arguments[:3], options.get("bias")) if t is not None]
    torch.manual_seed(0)
    output = run(*arguments, **options)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad(output, leaves, upstream.to(output.dtype))


def assert_all_close(actual, expected, tolerance):
    # One scale for all: the gradient of a broadcast bias is a sum of large terms that cancel.
    size = max([1, *(float(want.detach().abs().max()) for want in expected if want.numel())])
    for got, want in zip(actual, expected, strict=True):
        torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=tolerance * size)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("dtype", "seeds", "threads"),
    [
        (torch.float32, range(120), 1),
        (torch.float32, range(120, 160), 3),
        (torch.bfloat16, range(200, 230), 1),
        (torch.float16, range(300, 315), 1),
        (torch.float64, range(400, 430), 1),
    ],
    indirect=["threads"],
    ids=str,
)
def test_random_calls_match_the_written_out_form(dtype, seeds, threads):
    for seed in seeds:
        print("seed", seed)
        arguments, options = random_call(seed, dtype)
        inferred = ops.attention(*arguments, **options)
        assert inferred.dtype == dtype and inferred.is_contiguous()
        expected = with_gradients(written_out, arguments, options)
        actual = with_gradients(ops.attention, arguments, options)
        tolerance = max(TOLERANCE[dtype], 1e-6 if "bias" in options else 0)
        assert_all_close([inferred], expected[:1], tolerance)
        assert_all_close(actual, expected, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_reference_is_right_in_small_tiles(dtype, monkeypatch):
    monkeypatch.setattr(attention_reference, "ELEMENTS_PER_TILE", 1)
    monkeypatch.setattr(attention_reference, "FEWEST_QUERIES", 20)
    for name in ("_attention_with_stats", "_attention_backward"):
        monkeypatch.setattr(torch.ops.ragged, name, getattr(torch.ops.ragged, f"{name}_reference"))
    for seed in range(800, 840):
        print("seed", seed)
        arguments, options = random_call(seed, dtype)
        if seed % 2:  # a call that torch can fuse
            arguments = (*arguments[:2], torch.randn_like(arguments[1]), *arguments[3:])
            options |= {"fill": -math.inf, "softcap": None, "value_rows": None, "bias": None}
            options["sink"] = False
        expected = with_gradients(written_out, arguments, options)
        actual = with_gradients(ops.attention, arguments, options)
        assert_all_close(actual, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("cap", [0.01, 1.0, 50.0, 1e6])
def test_a_cap_is_accurate_for_small_and_large_scores(cap):
    # Each query has one key, so its peak is its score.
    scores = torch.cat([torch.logspace(-6, 4, 500), -torch.logspace(-6, 4, 500)])[:, None, None]
    offsets = torch.arange(len(scores) + 1)
    operands = (scores, torch.ones_like(scores), scores, offsets, offsets)
    _, stats = torch.ops.ragged._attention_with_stats(*operands, **CALL_DEFAULTS | {"softcap": cap})
    expected = ((scores.double() / cap).tanh() * cap).float()
    torch.testing.assert_close(stats[..., :1], expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("threads", [1, 3], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_beams_read_a_shared_prefix_and_their_own_tails(threads, dtype):
    shapes = [(1, 1, 16), (1, 4, 128), (4, 3, 64), (5, 1, 48), (7, 1, 80), (4, 7, 32), (3, 3, 17)]
    for beams, group, width in shapes:
        key, value = torch.randn(2, 700, 2, width, dtype=dtype)
        prompts = [torch.randperm(700)[:length] for length in (531, 17)]
        tables = [torch.cat([p, torch.randint(700, (b,))]) for p in prompts for b in range(beams)]
        query = torch.randn(len(tables), 2 * group, width, dtype=dtype)
        offsets = offsets_of([1] * len(tables)), offsets_of(map(len, tables))
        options = {"key_rows": torch.cat(tables), "mask": torch.rand(len(tables), 1, 1, 540) > 0.2}
        actual, expected = (
            run(query, key, value, *offsets, **options) for run in (ops.attention, written_out)
        )
        assert_all_close([actual], [expected], TOLERANCE[dtype])


def test_a_damaged_table_is_refused_or_read_as_the_reference_reads_it():
    refused = 0
    for seed in range(600, 750):
        print("seed", seed)
        arguments, options = random_call(seed, torch.float32)
        rng = random.Random(seed)
        tables = [*arguments[3:], *(v for k, v in options.items() if k.endswith(("rows", "tions")))]
        table = rng.choice([table for table in tables if len(table)])
        table[rng.randrange(len(table))] = rng.choice([-1, 0, 36, 48, 700, 2**63 - 1, -(2**63)])
        try:
            wide = (*(t.double() for t in arguments[:3]), *arguments[3:])
            expected = with_gradients(ops.attention, wide, options)
        except (ValueError, IndexError) as error:
            refused += 1
            with pytest.raises(type(error)):
                ops.attention(*arguments, **options)
        else:
            assert_all_close(with_gradients(ops.attention, arguments, options), expected, 2e-5)
    assert 30 < refused < 120


def test_the_kernel_takes_ordinary_calls(monkeypatch):
    assert ops.kernels_available()
    monkeypatch.delattr(attention_reference, "_batches")
    x, offsets = torch.randn(5, 2, 8), offsets_of([2, 3])
    with_gradients(ops.attention, (x, x, x, offsets, offsets), {})


def test_kernel_and_reference_drop_the_same_weights():
    for seed in range(500, 520):
        arguments, options = random_call(seed, torch.float32)
        options["dropout_p"] = 0.3
        wide = (*(t.double() for t in arguments[:3]), *arguments[3:])
        expected = with_gradients(ops.attention, wide, options)
        assert_all_close(with_gradients(ops.attention, arguments, options), expected, 2e-5)


@pytest.mark.parametrize("rate", [0.1, 0.5, 1.0])
def test_dropout_keeps_its_share_independently(rate):
    torch.manual_seed(0)
    query, value = torch.zeros(256, 2, 4), torch.eye(256)[:, None]
    offsets = offsets_of([256])
    first, second = (
        ops.attention(query, query, value, offsets, offsets, dropout_p=rate) * 256 for _ in range(2)
    )
    kept = first != 0
    torch.testing.assert_close(first[kept] * (1 - rate), torch.ones(int(kept.sum())))
    assert kept.float().mean() == pytest.approx(1 - rate, abs=0.01)
    for other in (second != 0, kept.roll(1, 0), kept.roll(1, 1), kept.roll(1, 2)):
        assert (kept & other).float().mean() == pytest.approx((1 - rate) ** 2, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("keys", [5, 300])
def test_rows_that_see_nothing(dtype, keys):
    query, key = torch.randn(3, 2, 8, dtype=dtype), torch.randn(keys, 2, 8, dtype=dtype)
    arguments = (query, key, key, offsets_of([1, 1]), offsets_of([keys, 0]))
    hidden = torch.zeros(1, 1, 1, keys, dtype=torch.bool)
    assert not ops.attention(*arguments, mask=hidden).any()
    poisoned = ops.attention(*arguments, mask=hidden, nan_if_empty=True)
    assert poisoned[:2].isnan().all() and not poisoned[2].any()
    lowest = torch.finfo(dtype).min
    for options in (
        {"mask": hidden, "fill": lowest},
        {"bias": query.new_full(hidden.shape, lowest)},
    ):
        torch.testing.assert_close(ops.attention(*arguments, **options)[0], key.mean(0))


def test_nan_reaches_only_the_rows_that_read_it():
    query, key, value = torch.randn(3, 6, 1, 8)
    key[1, 0, 0] = math.nan
    offsets = offsets_of([3, 3])
    output = ops.attention(query, key, value, offsets, offsets, causal=True)
    assert output.isnan().all(-1).flatten().tolist() == [False, True, True, False, False, False]


@pytest.mark.parametrize("batch", [None, [2, 2, 0, 1]])
def test_dense_attention_matches_sdpa(batch):
    key_batch = None if batch is None else torch.tensor(batch)
    query = torch.randn(3 if batch is None else 4, 6, 5, 17)
    key, value = torch.randn(2, 3, 2, 33, 17)
    mask = torch.rand(5, 33) > 0.3
    rows = slice(None) if batch is None else key_batch
    expected = F.scaled_dot_product_attention(query, key[rows], value[rows], mask, enable_gqa=True)
    actual = ops.dense_attention(query, key, value, key_batch=key_batch, mask=mask)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 2, 0, 4)])
def test_dense_attention_takes_empty_inputs(shape):
    x = torch.randn(shape, requires_grad=True)
    ops.dense_attention(x, x, x).sum().backward()
    assert x.grad.shape == shape


@pytest.mark.parametrize("width", [2, 8, 64])
def test_a_query_that_is_sure_of_its_key_gets_no_gradient(width):
    torch.manual_seed(0)
    query, key, value = ((torch.randn(3, 2, 7, width) * 1000).requires_grad_() for _ in range(3))
    ops.dense_attention(query, key, value).backward(torch.randn(3, 2, 7, width))
    assert query.grad.abs().max() < 1e-6


def test_gradcheck():
    query, key, value = (torch.randn(5, h, 3, dtype=torch.float64) for h in (4, 2, 1))
    bias, offsets = torch.randn(1, 4, 3, 3, dtype=torch.float64), offsets_of([3, 0, 2])

    def run(query, key, value, bias):
        torch.manual_seed(0)
        return ops.attention(query, key, value, offsets, offsets, bias=bias, dropout_p=0.2)

    leaves = [t.requires_grad_() for t in (query, key, value, bias)]
    assert torch.autograd.gradcheck(run, leaves, fast_mode=True)


def test_gradcheck_through_a_beam_index():
    leaves = [torch.randn(2, h, 3, 2, dtype=torch.float64, requires_grad=True) for h in (4, 2, 2)]
    attend = partial(ops.dense_attention, key_batch=torch.tensor([1, 1]), causal=True)
    assert torch.autograd.gradcheck(attend, leaves, fast_mode=True)


T = torch.tensor
BAD_CALLS = [
    ({"query_offsets": T([0, 4, 2])}, ValueError, "query_offsets must never decrease"),
    ({"query_offsets": T([-1, 2, 5])}, ValueError, "between 0 and 5"),
    ({"key_offsets": T([0, 2, 2**40])}, ValueError, "key_offsets must"),
    ({"key_offsets": T([0, 5])}, ValueError, "they have 3 and 2"),
    ({"key_offsets": T([0, 2, 5]).int()}, TypeError, "key_offsets must be a 1-D int64"),
    ({"query_offsets": T([]).long(), "key_offsets": T([]).long()}, ValueError, "one more entry"),
    ({"key_rows": T([0, 1, 2, 3, 5])}, IndexError, "index 5 in key_rows"),
    ({"key_rows": T([0, -1, 2, 3, 4])}, IndexError, "index -1 in key_rows"),
    ({"value_rows": T([0, 1, 2, 3, 9])}, IndexError, "index 9 in value_rows"),
    ({"value_rows": T([0, 1])}, ValueError, "value_rows needs 5 entries"),
    ({"key_rows": T([0, 1])}, ValueError, "between 0 and 2"),
    ({"key_positions": T([0, 1])}, ValueError, "key_positions needs 5 entries"),
    ({"mask": torch.ones(1, 1, 3, 2).bool()}, IndexError, "dimension 3 of mask"),
    ({"mask": torch.ones(3, 1, 3, 3).bool()}, ValueError, "mask must have shape"),
    ({"mask": torch.ones(1, 1, 3, 3)}, TypeError, "mask must be bool"),
    (
        {"bias": torch.ones(1, 1, 3, 3), "query_positions": T([0, 1, -1, 1, 2])},
        IndexError,
        "index -1 in query_positions",
    ),
    ({"key": torch.ones(5, 3, 8)}, ValueError, "key has 3 heads"),
    ({"key": torch.ones(5, 2, 7)}, ValueError, "8 wide, but key heads 7"),
    ({"value": torch.ones(4, 2, 8)}, ValueError, "key has 5 rows, but value has 4"),
    ({"value": torch.ones(5, 2, 8).half()}, TypeError, "one floating-point dtype"),
    ({"query": torch.ones(5, 8)}, ValueError, "query must be"),
    ({"softcap": 0.0}, ValueError, "softcap must be positive"),
    ({"window": -1}, ValueError, "window must not be negative"),
    ({"is_causal": True}, TypeError, "is_causal"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p must be"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS)
def test_bad_input_is_named(change, error, message):
    call = dict.fromkeys(["query", "key", "value"], torch.ones(5, 2, 8))
    call |= dict.fromkeys(["query_offsets", "key_offsets"], T([0, 2, 5]))
    with pytest.raises(error, match=message):
        ops.attention(**(call | change))
