import contextlib

import torch
from torch._C._dynamo.eval_frame import set_guard_complete_hook
from torch._dynamo import convert_frame, on_compile_start

from ragged_compile._torch.patches.compile_events import watch


def call_three_times():
    compiled = torch.compile(lambda x: x * 2, backend="eager")
    for size in (2, 2, 3):
        compiled(torch.ones(size))


def test_dynamos_own_callback_sees_neither_the_frame_nor_a_cache_hit():
    events = []
    on_compile_start(events.append)
    call_three_times()
    torch.compiler.reset()
    call_three_times()
    assert [set(vars(event)) for event in events] == [{"callback_trigger", "compile_id"}] * 2, (
        "Dynamo's callbacks have changed: if they give the frame and cache hits, remove the patch"
    )


def test_the_patch_sees_both_and_is_undone():
    trace, hits, attempts = convert_frame._compile, [], []
    with watch(hits.append, lambda attempt: contextlib.nullcontext(attempts.append(attempt))):
        call_three_times()
    assert hits.count(True) == 1
    assert [len(attempt.failed_guards) for attempt in attempts] == [0, 1]
    assert convert_frame._compile is trace and set_guard_complete_hook(None) is None
