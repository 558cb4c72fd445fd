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


def test_a_packed_row_runs_on_the_kernel_that_skips_hidden_blocks():
    model = tiny("LlamaModel", use_cache=False)

    def hidden(ids, places):
        return model(ids, position_ids=places).last_hidden_state

    calls = [row(3, 70, 5), row(100, 100, 1, 9)]
    assert "packed row" in str(ragged_compile.explain(hidden, *calls[0]).fired("attention"))
    assert_matches_eager(hidden, calls, compiler=ragged_compile.compile, max_graphs=1)


@pytest.mark.parametrize(("compare", "fires"), [(torch.eq, True), (torch.ne, False)])
def test_only_a_mask_of_equal_labels_is_taken(compare, fires):
    def attend(x, labels):
        return F.scaled_dot_product_attention(x, x, x, compare(labels[:, None], labels))

    call = torch.randn(2, 2, 9, 8, requires_grad=True), torch.arange(9) // 4
    assert bool(ragged_compile.explain(attend, *call).fired("attention")) == fires
    assert_matches_eager(attend, [call], compiler=ragged_compile.compile)
