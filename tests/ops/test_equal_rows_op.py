import random

import pytest
import torch

from ragged_compile import ops
from ragged_compile.ops.equal_rows import EQUAL_ROWS

YES, NO = torch.ones(1, 1, dtype=torch.bool), torch.zeros(1, 1, dtype=torch.bool)


def owners(ids, is_open=NO):
    ids = torch.tensor(ids)
    return EQUAL_ROWS(ids != 0, YES, is_open, NO, [ids[..., None]], []).tolist()


def test_prefixes_form_a_tree():
    found = owners([[1, 2, 3], [4, 2, 3], [1, 2, 5], [0, 1, 2], [1, 0, 2]])
    assert found == [[0, 1, 2], [3, 4, 5], [0, 1, 8], [-1, 0, 1], [0, -1, 14]]


def test_rows_that_see_later_ones_need_the_whole_sequence():
    assert owners([[1, 2, 3], [1, 2, 0], [1, 2, 3]], YES) == [[0, 1, 2], [3, 4, -1], [0, 1, 2]]


@pytest.mark.parametrize("seed", range(4))
def test_the_kernel_equals_the_reference(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    assert ops.kernels_available()
    for _ in range(100):
        batch, length = rng.randint(0, 7), rng.randint(0, 5)

        def drawn(chance, *sizes):
            return torch.rand([rng.choice([size, size, 1]) for size in sizes]) < chance

        dtypes = [torch.bool, torch.int64, torch.float32, torch.bfloat16]
        call = (
            torch.rand(batch, length) < 0.9,
            *(drawn(chance, batch, length) for chance in (0.9, rng.choice([0, 0.1, 1]), 0.03)),
            [drawn(0.1, batch, length, 2).to(rng.choice(dtypes)) for _ in range(rng.randint(0, 2))],
            [drawn(0.02, batch, 2, length, length).mT for _ in range(rng.randint(0, 1))],
        )
        assert torch.equal(EQUAL_ROWS(*call), torch.ops.ragged._equal_rows_reference(*call))
