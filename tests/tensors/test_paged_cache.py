import copy
import pickle
import random
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from ragged_compile import PagedCache
from ragged_compile.ops import paged as paging
from ragged_compile.ops.page_pool import PagePool
from ragged_compile.ops.scoring import Scoring
from ragged_compile.tensors.paged import rebuild_cache

BEAMS = torch.tensor([2, 0, 0])


def assert_stands_for(cache, dense):
    assert isinstance(cache, PagedCache)
    assert (cache.shape, cache.dtype, cache.numel()) == (dense.shape, dense.dtype, dense.numel())
    assert torch.equal(cache.to_dense(), dense)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((3, 2, 5, 4), {}),
        ((3, 5, 2, 4), {"length_dim": 1}),
        ((3, 2, 4, 5), {"length_dim": -1}),
        ((3, 5, 4), {}),
        ((5, 4), {}),
        ((2, 3, 2, 5, 4), {}),
        ((3, 2, 2, 5, 4), {"heads_dim": 1}),
        ((2, 3, 5, 4), {"heads_dim": None}),
        ((3, 2, 0, 4), {}),
        ((0, 2, 5, 4), {}),
    ],
)
def test_to_and_from_dense(shape, dims, dtype):
    dense = torch.randn(shape, dtype=dtype)
    cache = PagedCache.from_dense(dense, **dims)
    assert_stands_for(cache, dense)
    assert cache.to_dense().is_contiguous()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.index_select(0, BEAMS),
        lambda x: torch.index_select(x, dim=0, index=BEAMS.int()),
        lambda x: x[BEAMS],
        lambda x: x[BEAMS, ...],
        lambda x: x[[1, -1]],
        lambda x: x[torch.tensor([True, False, True])],
        lambda x: x[BEAMS, :, 1:],
        lambda x: x[1, :, BEAMS],
        lambda x: x[..., -2:, :],
        lambda x: x[:, :, ::2],
        lambda x: x[-1],
        lambda x: x.narrow(2, 1, 3),
        lambda x: x.repeat_interleave(3, dim=0),
        lambda x: x[:1].expand(4, -1, -1, -1),
        lambda x: x.transpose(1, 2).contiguous(),
        lambda x: torch.permute(x, (2, 3, 0, 1)),
        lambda x: x.split(2, dim=2)[1],
        lambda x: torch.stack(x.unbind(0), 1),
        lambda x: torch.cat([x, torch.ones(3, 2, 2, 4)], dim=-2),
        lambda x: torch.cat((x[:, :, :1], x[:, :, -2:]), 2),
        lambda x: torch.concat([torch.ones(1, 2, 5, 4), x]),
        lambda x: x.to(torch.float32),
    ],
)
def test_moving_whole_tokens_stays_paged(change):
    dense = torch.randn(3, 2, 5, 4)
    assert_stands_for(change(PagedCache.from_dense(dense)), change(dense))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x[:, 1],
        lambda x: x[:, :, None],
        lambda x: x[BEAMS, :, BEAMS],
        lambda x: x.chunk(2, -1)[0],
        lambda x: x.repeat_interleave(2, 1),
        lambda x: x.reshape(3, -1).double(),
        lambda x: 2 - x * 3 / (x + 9),
        lambda x: torch.ones(4, 5) @ x @ x.mT,
        lambda x: x == x[0],
        lambda x: x.new_ones(2),
        lambda x: torch.cat([x, x], 1),
        lambda x: torch.cat([x, torch.ones(3, 2, 1, 4, dtype=torch.float64)], 2),
        lambda x: F.scaled_dot_product_attention(torch.ones(3, 2, 1, 4), key=x, value=x),
    ],
)
def test_any_other_use_sees_the_dense_tensor(use):
    dense = torch.randn(3, 2, 5, 4)
    torch.testing.assert_close(use(PagedCache.from_dense(dense)), use(dense))


def test_new_tokens_keep_their_gradient():
    new = torch.randn(1, 2, 1, 4, requires_grad=True)
    torch.cat([PagedCache.from_dense(torch.randn(1, 2, 5, 4)), new], 2).sum().backward()
    assert torch.equal(new.grad, torch.ones_like(new))


def test_a_tangent_is_kept_or_refused():
    dense, new = torch.randn(1, 2, 5, 4), torch.randn(1, 2, 1, 4)
    cache = PagedCache.from_dense(dense)
    found, expected = (
        torch.func.jvp(lambda new, past=past: torch.cat([past, new], 2), (new,), (new,))
        for past in (cache, dense)
    )
    torch.testing.assert_close(found, expected)
    with pytest.raises(ValueError, match="no gradient or tangent"):
        torch.func.jvp(PagedCache.from_dense, (dense,), (dense,))


def test_equal_prefixes_are_stored_once():
    dense = torch.randn(2, 2, 10, 4).repeat_interleave(3, 0)
    dense[1, 0, 7] += 1
    cache = PagedCache.from_dense(dense)
    assert_stands_for(cache, dense)
    assert cache.pages_in_use == 10 + 3 + 3 + 10
    assert cache.repeat_interleave(50, 0).pages_in_use == cache.pages_in_use


def test_pages_of_dead_beams_are_reused():
    cache = PagedCache.from_dense(torch.randn(8, 2, 1, 4), max_pages=220)
    for _ in range(200):
        cache = torch.cat([cache[[3] * 8], torch.randn(8, 2, 1, 4)], 2)
    assert cache.pages_in_use == 200 + 8


def test_a_full_cache_raises_and_stays_whole():
    dense = torch.randn(2, 2, 4, 4)
    cache = PagedCache.from_dense(dense, max_pages=10)
    with pytest.raises(RuntimeError, match=r"8 pages are in use and 4 more .* max_pages is 10"):
        torch.cat([cache, torch.randn(2, 2, 2, 4)], 2)
    new = torch.randn(2, 2, 1, 4)
    assert_stands_for(torch.cat([cache, new], 2), torch.cat([dense, new], 2))
    with pytest.raises(RuntimeError, match="max_pages is 7"):
        PagedCache.from_dense(dense, max_pages=7)


def branch_at_random(root, dense, seed, steps):
    rng, alive = random.Random(seed), [(root, dense)]
    for _ in range(steps):
        pair = rng.choice(alive)
        beams = torch.tensor(rng.choices(range(len(pair[1])), k=rng.randint(1, 4)))
        new, kept = torch.randn(len(beams), 2, rng.randint(0, 3), 4), rng.randint(1, 12)
        alive.append([torch.cat([past[beams], new], 2)[:, :, -kept:] for past in pair])
        if len(alive) > 5:
            assert_stands_for(*alive.pop(rng.randrange(len(alive))))
    return alive


def test_any_older_past_can_be_stepped_again_and_memory_stays_flat():
    dense = torch.randn(2, 2, 3, 4)
    root = PagedCache.from_dense(dense)
    for pair in branch_at_random(root, dense, seed=0, steps=1000):
        assert_stands_for(*pair)
    assert root.nbytes < 200 * dense[0, :, 0].nbytes


def test_threads_can_step_from_one_past():
    dense, results = torch.randn(2, 2, 3, 4), []
    root = PagedCache.from_dense(dense)
    threads = [
        threading.Thread(
            target=lambda s=seed: results.append(branch_at_random(root, dense, s, 200))
        )
        for seed in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 3


def test_a_cache_from_inference_mode_works_outside_it():
    dense, new = torch.randn(2, 2, 3, 4), torch.randn(2, 2, 1, 4)
    with torch.inference_mode():
        cache = PagedCache.from_dense(dense)
    assert_stands_for(torch.cat([cache, new], 2), torch.cat([dense, new], 2))


def test_copies_and_pickles_keep_the_sharing():
    dense = torch.randn(1, 5, 2, 4)
    cache = PagedCache.from_dense(dense, length_dim=1)[[0, 0, 0]]
    for other in (copy.copy(cache), copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        assert_stands_for(other, dense.expand(3, -1, -1, -1))
        assert other.pages_in_use == 5


def test_the_saved_format_still_loads():
    with torch.serialization.safe_globals([rebuild_cache]):
        cache = torch.load(Path(__file__).with_name("paged_cache_format_1.pt"))
    assert_stands_for(cache, torch.arange(24.0).view(1, 2, 3, 4).expand(2, -1, -1, -1))
    with pytest.raises(ValueError, match="saved in format 2"):
        rebuild_cache(2, None, None, "", None)


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.copy_(x[BEAMS]),
        lambda x: x.__setitem__(0, 1.0),
        lambda x: torch.relu_(x),
        lambda x: F.relu(x, inplace=True),
        lambda x: torch.add(x, 1, out=x),
    ],
)
def test_edits_in_place_are_refused(edit):
    with pytest.raises(TypeError, match="would change a PagedCache in place"):
        edit(PagedCache.from_dense(torch.randn(3, 2, 5, 4)))


@pytest.mark.parametrize(
    ("dense", "keywords", "error", "message"),
    [
        ((torch.ones(2, 2), torch.ones(2, 2)), {}, TypeError, "one floating-point tensor"),
        (torch.ones(2, 2, dtype=torch.int64), {}, TypeError, "but got torch.int64"),
        (torch.ones(2), {}, ValueError, "a length and a width"),
        (torch.ones(2, 2, requires_grad=True), {}, ValueError, "no gradient"),
        (torch.ones(2, 2), {"length_dim": 2}, ValueError, "length_dim must be one of"),
        (torch.ones(2, 2, 2), {"heads_dim": 1}, ValueError, "the length or the width"),
        (torch.ones(2, 2), {"max_pages": 0}, ValueError, "max_pages must be a positive"),
    ],
)
def test_bad_input_is_named(dense, keywords, error, message):
    with pytest.raises(error, match=message):
        PagedCache.from_dense(dense, **keywords)


def test_bad_steps_raise_as_dense_ones_do():
    cache = PagedCache.from_dense(torch.randn(3, 2, 5, 4))
    with pytest.raises(IndexError):
        cache[torch.tensor([3])]
    with pytest.raises(RuntimeError, match="Sizes must match"):
        torch.cat([cache, torch.randn(2, 2, 1, 4)], 2)


def test_the_ops_pass_opcheck():
    pool = PagePool(torch.device("cpu"))
    new, query = torch.randn(2, 3, 2, 4), torch.randn(2, 1, 4, 4)
    pool.add_buffer(new)
    table = paging.WRITE(pool.handle, new)
    view = paging.PageView(0, 2, 4, 4, 3, 0, [2, 3], [3, 1]).flatten()
    pages = ([pool.handle] * 2, [table] * 2, view, view)
    torch.library.opcheck(paging.KEEP, (pool.handle, table, [table]))
    torch.library.opcheck(paging.READ, (new[0, :0], pool.handle, table))
    settings = Scoring().settings.values()
    torch.library.opcheck(paging.ATTEND, (query, *pages, None, None, *settings))
    # Which pages a write takes is its own choice, so two runs of it cannot be compared.
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    torch.library.opcheck(paging.WRITE, (pool.handle, new), test_utils=checks)
