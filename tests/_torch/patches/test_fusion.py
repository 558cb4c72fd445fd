"""A cache that is written, and then reordered in place, under Inductor."""

import pytest
import torch

from ragged_compile.testing import assert_matches_eager


def write_then_reorder(caches, token, position, beams):
    for cache in caches:
        cache.index_copy_(2, position, token)
    gathered, assigned, flipped, rolled, transposed, blended, scaled = caches
    gathered.copy_(gathered.index_select(0, beams))
    assigned[:] = assigned[beams]
    flipped.copy_(flipped.flip(0))
    rolled.copy_(rolled.roll(1, 2))
    transposed.copy_(transposed.mT.clone())
    blended.add_(blended[beams] * 0.5)
    earlier = scaled[beams] + 1
    scaled.mul_(2)
    return earlier


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_row_is_read_after_it_was_replaced(dynamic):
    caches = [torch.randn(3, 2, 4, 4) for _ in range(7)]
    call = (caches, torch.randn(3, 2, 1, 4), torch.tensor([1]), torch.tensor([1, 2, 0]))
    assert_matches_eager(
        write_then_reorder, [call], dynamic=dynamic, options={"codegen": "inductor"}
    )


@pytest.mark.skipif(torch.__version__ >= "2.15", reason="it is right in 2.16")
def test_inductor_alone_still_gets_it_wrong():
    def reorder(cache, token, position, beams):
        cache.index_copy_(2, position, token)
        cache.copy_(cache.index_select(0, beams))

    call = torch.randn(3, 2, 1, 4), torch.tensor([1]), torch.tensor([1, 2, 0])
    compiled = torch.randn(3, 2, 4, 4)
    eager = compiled.clone()
    torch.compile(reorder)(compiled, *call)
    reorder(eager, *call)
    assert not compiled.equal(eager), "Inductor is right now: remove the patch"
