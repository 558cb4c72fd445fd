"""The multiply-adds that a call really runs, as torch's profiler sees them.

Nothing here uses the reports' own formulas, so that the two can check each other.
"""

import contextlib
import math
from unittest import mock

import pytest
import torch

import ragged_compile

_PACKED = ("_attention", "_attention_with_stats")
# Where the left factor is among each product's arguments. The right one follows it.
_LEFT_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_addmm_activation": 1}


def _shapes(event):
    """Torch 2.11 gives none for a list of tensors."""
    return getattr(event, "structured_input_shapes", event.input_shapes)


def _convolution(event):
    (batch, _, *extents), weight = _shapes(event)[:2]
    strides, paddings, dilations, is_transposed = event.concrete_inputs[3:7]
    if not is_transposed:
        settings = (list(each) * len(extents) for each in (strides, paddings, dilations))
        extents = [
            (extent + 2 * padding - dilation * (width - 1) - 1) // stride + 1
            for extent, width, stride, padding, dilation in zip(extents, weight[2:], *settings)
        ]
    return batch * math.prod(extents) * math.prod(weight)


def _own_work(event, pair_counts):
    """None for an op that is no product itself, though its children may be."""
    library, _, name = event.name.partition("::")
    shapes = _shapes(event)
    if library == "ragged" and name == "_linear":
        if not shapes[1]:
            pytest.skip("this torch's profiler does not see the shapes of the weights")
        return math.prod(shapes[0]) * sum(weight[0] for weight in shapes[1])
    if library == "ragged" and name == "_grouped_linear":
        return math.prod(shapes[0]) * shapes[1][1]
    if library == "ragged" and name in _PACKED:
        query, key, value, offsets = shapes[:4]
        sequences = max(offsets[0] - 1, 1)
        pairs = next(pair_counts, math.prod(query[:-2]) * math.prod(key[:-2]) / sequences)
        return pairs * query[-2] * (query[-1] + value[-1])
    if library != "aten":
        return None
    if name in _LEFT_FACTOR:
        left, right = shapes[_LEFT_FACTOR[name] :][:2]
        return math.prod(left) * right[-1]
    if name in ("addmv_", "dot"):
        return math.prod(shapes[1])
    if name == "convolution":
        return _convolution(event)
    if name == "mkldnn_rnn_layer":
        return math.prod(shapes[0][:-1]) * (math.prod(shapes[1]) + math.prod(shapes[2]))
    if name == "_scaled_dot_product_flash_attention_for_cpu":
        query, key, value = shapes[:3]
        return math.prod(query[:-1]) * key[-2] * (key[-1] + value[-1])
    return None


@contextlib.contextmanager
def _counting_pairs():
    """The profiler sees the offsets' shapes, but not their values."""
    counts, depth = [], 0

    def watch(op):
        def watched(query, key, value, query_offsets, key_offsets, *rest, **keywords):
            nonlocal depth
            if not depth:
                counts.append(int((query_offsets.diff() * key_offsets.diff()).sum()))
            depth += 1
            try:
                return op(query, key, value, query_offsets, key_offsets, *rest, **keywords)
            finally:
                depth -= 1

        return watched

    with contextlib.ExitStack() as patches:
        for packet in (getattr(torch.ops.ragged, name) for name in _PACKED):
            patches.enter_context(mock.patch.object(packet, "default", watch(packet.default)))
        yield counts


def multiply_adds(function, call):
    """Call ``function`` once. If it is compiled, its graph for this call must exist already.

    The count is exact, with one exception. The runner calls packed attention from C++, which is
    then counted as if its sequences were equally long.
    """
    with _counting_pairs() as counts, torch.autograd.profiler.profile(record_shapes=True) as seen:
        function(*call)
    pair_counts = iter(counts)

    def total(event):
        own = _own_work(event, pair_counts)
        return sum(map(total, event.cpu_children)) if own is None else own

    return sum(total(event) for event in seen.function_events if event.cpu_parent is None)


def eager_multiply_adds(model, call):
    """Without the path on which nn.TransformerEncoder removes the padding by itself."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        return multiply_adds(model, call)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def measured_share(model, call, compiled=None, **options):
    """The share of eager's multiply-adds that the forward pass runs on the arguments ``call``.

    ``options`` are those of ``ragged_compile.compile``, unless the model is ``compiled`` already.
    """
    if compiled is None:
        compiled = ragged_compile.compile(model, **{"codegen": "aten", **options})
    compiled(*call)
    return multiply_adds(compiled, call) / eager_multiply_adds(model, call)
