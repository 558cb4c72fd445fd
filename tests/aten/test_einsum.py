"""The parsed equation means what torch takes the written one to mean."""

import pytest
import torch

from ragged_compile.aten.einsum import parse_einsum


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk->ik", [(2, 3), (3, 4)]),
        ("kj, jB", [(2, 3), (3, 4)]),
        ("...ij,...jk", [(5, 6, 2, 3), (6, 3, 4)]),
        ("i...j,j->...i", [(2, 5, 6, 3), (3,)]),
        ("...j,j->j", [(5, 6, 3), (3,)]),
        ("...j,j...", [(3,), (3,)]),
        ("iij", [(2, 2, 3)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_the_labels_give_the_same_result(equation, shapes):
    tensors = [torch.randn(shape) for shape in shapes]
    einsum = parse_einsum(equation, [tensor.dim() for tensor in tensors])
    letters = str.maketrans("12", "yz")
    spelled = ",".join(map("".join, einsum.operands)) + "->" + "".join(einsum.result)
    torch.testing.assert_close(
        torch.einsum(spelled.translate(letters), *tensors), torch.einsum(equation, *tensors)
    )
    assert einsum.has_diagonal == (equation == "iij")
