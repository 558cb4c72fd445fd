"""A mask's structure becomes a setting of the attention call only where the graph proves it."""

import math

import pytest
import torch
from rewriting import attention, check, largest_storage, nodes_named, tensors

LOWEST = torch.finfo(torch.float32).min


def inputs(queries=9, keys=9):
    keep = torch.rand(2, 1, 1, keys) < 0.7
    return *tensors((2, 2, queries, 4), (2, 2, keys, 4), (2, 2, keys, 4)), keep


def ones(i, j):
    return torch.ones(len(i), len(j), dtype=torch.bool)


def edited(i, j, keep):
    mask = j <= i
    mask[0, 5] = True
    return mask


def reversed_in_place(i, j, keep):
    return j.neg_().add_(8) <= i


def attend_under(make_mask, fill=None):
    """By SDPA, or written out if there is a fill."""

    def attend(q, k, v, keep):
        mask = make_mask(torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2]), keep)
        if fill is None:
            return attention(q, k, v, mask)
        return (q @ k.mT).masked_fill(~mask, fill).softmax(-1) @ v

    return attend


def structure(report):
    (call,) = nodes_named(report, "dense_attention", "scaled_dot_product_attention")
    return call.kwargs.get("causal", False), call.kwargs.get("window")


PLAIN = (False, None)
MASKS = {
    "comparison": (lambda i, j, keep: j <= i, (True, None)),
    "tril": (lambda i, j, keep: ones(i, j).tril()[None], (True, None)),
    "not triu": (lambda i, j, keep: ~ones(i, j).triu(1), (True, None)),
    "distance": (lambda i, j, keep: (i - j).abs() < 3, (False, 2)),
    "not far": (lambda i, j, keep: ~((i - j).abs() > 3), (False, 3)),
    "sliding": (lambda i, j, keep: (i >= j) & (j > i - 4), (True, 3)),
    "neither": (lambda i, j, keep: ~((j > i) | (i - j >= 2)), (True, 1)),
    "band": (lambda i, j, keep: ones(i, j).tril(2).triu(-2), (False, 2)),
    "shifted alike": (lambda i, j, keep: j + 5 <= i + 5, (True, None)),
    "one ahead": (lambda i, j, keep: j <= i + 1, PLAIN),
    "transposed": (lambda i, j, keep: (j <= i).T, PLAIN),
    "backwards": (lambda i, j, keep: j >= i, PLAIN),
    "lopsided": (lambda i, j, keep: (i - j + 1).abs() <= 2, PLAIN),
    "far": (lambda i, j, keep: (i - j).abs() > 2, PLAIN),
    "either": (lambda i, j, keep: (j <= i) | keep, PLAIN),
    "sum": (lambda i, j, keep: i + j <= 8, PLAIN),
    "steps of two": (lambda i, j, keep: torch.arange(0, 18, 2) <= i, PLAIN),
    "one row": (lambda i, j, keep: ones(i[:1], j).tril(), PLAIN),
    "edited": (edited, PLAIN),
    "positions edited": (reversed_in_place, PLAIN),
}


@pytest.mark.parametrize("name", MASKS)
def test_structure_is_proven_or_left_in_the_mask(name):
    make_mask, expected = MASKS[name]
    assert structure(check(attend_under(make_mask, -math.inf), inputs())) == expected


def window_and_padding(i, j, keep):
    return ((i - j).abs() <= 2) & keep


def test_a_window_leaves_a_mask_of_the_keys_only():
    report = check(attend_under(window_and_padding), inputs(40, 40))
    assert structure(report) == (False, 2)
    assert largest_storage(report) < 40 * 40


def test_one_graph_serves_every_length():
    calls = inputs(5, 7), inputs(140, 131), inputs(3, 300)
    assert structure(check(attend_under(window_and_padding), *calls, dynamic=True)) == (False, 2)


@pytest.mark.parametrize(
    ("make_mask", "fill", "queries", "expected"),
    [
        (MASKS["distance"][0], LOWEST, 9, (False, 2)),
        (MASKS["distance"][0], -3.0, 9, PLAIN),
        (MASKS["distance"][0], LOWEST, 20, PLAIN),
        (window_and_padding, LOWEST, 9, PLAIN),
    ],
)
def test_a_finite_fill_needs_a_visible_key_for_every_query(make_mask, fill, queries, expected):
    assert structure(check(attend_under(make_mask, fill), inputs(queries))) == expected
