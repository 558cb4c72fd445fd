"""The references cost about what the ops that they replace do, by memory and by op counts."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ragged_compile import ops
from ragged_compile.ops import attention_reference
from ragged_compile.ops.attention_call import AttentionCall

LENGTH = 2000


class Allocations(TorchDispatchMode):
    """Records the name of each op, and the bytes of each storage that it makes."""

    def __init__(self):
        super().__init__()
        self.sizes, self.names, self.scores = [0], set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def storages(tree):
            tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
            return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}

        result, old = op(*args, **(kwargs or {})), storages(args)
        self.sizes += [size for address, size in storages(result).items() if address not in old]
        self.names.add(op.overloadpacket.__name__)
        if op is attention_reference.FUSED_ATTENTION:
            self.scores += args[0].shape[2] * args[1].shape[2]
        return result


def one_sequence(dtype=torch.float64, queries=LENGTH, heads=1, **options):
    query, key = (torch.randn(n, h, 8, dtype=dtype) for n, h in ((queries, heads), (LENGTH, 1)))
    offsets = torch.tensor([0, queries]), torch.tensor([0, LENGTH])
    return AttentionCall(query, key, key, *offsets, **options)


def watch_forward_and_backward(call):
    with Allocations() as seen:
        output, stats = attention_reference.forward(call)
        attention_reference.backward(call, output, output, stats, False)
    return seen


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
def test_what_torch_can_fuse_stores_no_scores(dtype):
    seen = watch_forward_and_backward(one_sequence(dtype, mask=torch.rand(1, 1, 1, LENGTH) < 0.9))
    assert max(seen.sizes) <= LENGTH * 8 * 8
    assert not seen.names & {"bmm", "exp_"}


@pytest.mark.parametrize("options", [{"causal": True}, {"softcap": 5.0}, {"fill": -1e9}], ids=str)
def test_other_calls_store_one_tile(options, monkeypatch):
    monkeypatch.setattr(attention_reference, "ELEMENTS_PER_TILE", 1)
    seen = watch_forward_and_backward(one_sequence(**options))
    assert max(seen.sizes) <= attention_reference.FEWEST_QUERIES * LENGTH * 8


@pytest.mark.parametrize(("options", "share"), [({"causal": True}, 0.65), ({"window": 10}, 0.3)])
def test_keys_out_of_reach_are_skipped(options, share):
    assert 0 < watch_forward_and_backward(one_sequence(**options)).scores < share * LENGTH**2


def test_a_decoding_step_does_not_copy_the_cache():
    call = one_sequence(queries=1, heads=4)
    with Allocations() as seen:
        attention_reference.forward(call)
    assert max(seen.sizes) < call.key.nbytes / 4


def test_a_frozen_weight_is_cast_once():
    x, weight = torch.ones(1, 64, dtype=torch.bfloat16), torch.ones(64, 64)

    def run():
        return torch.ops.ragged._linear_reference(x, [weight], [None], "none", False, True)

    def casts():
        with torch.profiler.profile() as profile:
            output = run()
        return sum(event.name == "aten::_to_copy" for event in profile.events()), int(output[0, 0])

    assert [casts(), casts()] == [(1, 64), (0, 64)]
    weight *= 2
    ops.forget_prepacked_weights()
    assert casts() == (1, 128)
