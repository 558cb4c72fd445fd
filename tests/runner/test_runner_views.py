import random

import pytest
import torch
import torch.nn.functional as F

MATRIX = torch.nn.Parameter(torch.randn(24, 5))


def calls():
    return [(torch.randn(rows, length, 5),) for rows, length in ((2, 3), (4, 6))]


def test_a_chain_of_views_is_one_call(ops_run):
    def heads(x):
        _, key, value = F.linear(x, MATRIX).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return key.sin() + value.transpose(1, 2).flatten(0, 1)[1:].sum()

    names = ops_run(heads, *calls(), tolerance=1e-4)
    assert names.count("as_strided") == 2 and not {"permute", "reshape", "unbind"} & set(names)


def test_views_that_cancel_are_dropped(ops_run):
    assert ops_run(lambda x: F.linear(x, MATRIX).mT[None][0].mT.sin(), *calls()) == [
        "_linear",
        "sin",
    ]


STEPS = [
    lambda x: x.transpose(0, -1),
    lambda x: x.movedim(0, -1),
    lambda x: x.unsqueeze(x.dim() // 2),
    lambda x: x.flatten(0, min(1, x.dim() - 1)),
    lambda x: x.flatten(max(x.dim() - 2, 0)),
    lambda x: x.unflatten(-1, (2, -1)) if x.shape[-1] % 2 == 0 else x,
    lambda x: x[..., x.shape[-1] // 3 :],
    lambda x: x[..., ::2],
    lambda x: x[-1:],
    lambda x: x[None][:, x.shape[0] // 2],
    lambda x: x.chunk(2, -1)[-1],
    lambda x: x[None].unbind(-1)[-1],
    lambda x: x.squeeze()[None],
]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_random_chains_of_views(dynamic, ops_run):
    rng = random.Random(0)
    chains = [rng.choices(STEPS, k=rng.randint(2, 5)) for _ in range(60)]

    def follow_all(x):
        product, found = F.linear(x, MATRIX), []
        for chain in chains:
            view = product
            for step in chain:
                view = step(view)
            found.append(-view)
        return found

    names = ops_run(follow_all, *calls()[: 1 + dynamic], tolerance=1e-5, dynamic=dynamic)
    assert names.count("as_strided") > 20


def test_a_view_that_may_be_out_of_range_still_raises(programs):
    def third_kept(x, keep):
        return F.linear(x[keep], MATRIX).t()[:, 2].sin()

    compiled, x = torch.compile(third_kept, backend="ragged", fullgraph=True), torch.randn(4, 5)
    torch.testing.assert_close(compiled(x, x[:, 0] < 9), third_kept(x, x[:, 0] < 9))
    with pytest.raises((IndexError, RuntimeError)):
        compiled(x, torch.arange(4) < 2)
    assert programs
