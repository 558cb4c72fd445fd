"""Sequences that share a row, as ``position_ids`` can pack them, attend only within themselves."""

import pytest
import torch
import torch.nn.functional as F
from hf_models import tiny

import ragged_compile
from ragged_compile.testing import assert_matches_eager


def row(*lengths):
    places = torch.cat([torch.arange(length) for length in lengths])[None]
    return torch.randint(5, 12, places.shape), places


def test_a_packed_row_needs_no_mask():
    model = tiny("LlamaModel", use_cache=False)

    def hidden(ids, places):
        return model(ids, position_ids=places).last_hidden_state

    calls = [row(3, 70, 5), row(100, 100, 1, 9)]
    report = ragged_compile.explain(hidden, *calls[0])
    assert "packed row" in str(report.fired("attention"))
    values = [node.meta.get("val") for node in [*report.graphs[0].steps.values()][-1].nodes]
    assert not any(x.shape[-2:] == (78, 78) for x in values if isinstance(x, torch.Tensor))
    assert_matches_eager(hidden, calls, compiler=ragged_compile.compile, max_graphs=1)


def _by_position(places):
    return (places <= places[:, None]) & (places > places[:, None] - 3)


MASKS = {
    "equal labels": lambda labels: labels[:, None] == labels,
    "in a window": lambda labels: (
        (labels[:, None] == labels) & (torch.ones(9, 9, dtype=torch.bool).tril().triu(-2))
    ),
    "by positions": lambda labels: (labels[:, None] == labels) & _by_position(labels.cumsum(0) - 5),
    "other labels": lambda labels: labels[:, None] != labels,
    "two sets of labels": lambda labels: labels[:, None] == labels.flip(0),
    "a second mask": lambda labels: (labels[:, None] == labels) & (labels > 0),
}


@pytest.mark.parametrize("mask", MASKS)
def test_only_a_mask_of_equal_labels_is_taken(mask):
    def attend(x, labels):
        return F.scaled_dot_product_attention(x, x, x, MASKS[mask](labels))

    call = torch.randn(2, 2, 9, 8, requires_grad=True), torch.tensor([2, 2, 0, 0, 0, 2, 1, 1, 0])
    fired = "packed row" in str(ragged_compile.explain(attend, *call).fired("attention"))
    assert fired == (mask in ("equal labels", "in a window", "by positions"))
    assert_matches_eager(attend, [call], compiler=ragged_compile.compile)
