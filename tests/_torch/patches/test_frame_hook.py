import dataclasses

import torch
from torch._dynamo.hooks import Hooks

from ragged_compile._torch.patches.frame_hook import set_frame_hook


def test_dynamo_still_has_no_hook_before_a_trace():
    names = {field.name for field in dataclasses.fields(Hooks)}
    assert all(name.startswith("guard_") for name in names), (
        f"if one of {names} runs before a frame is traced, use it and remove the patch"
    )


def test_the_hook_comes_before_the_backend_and_only_for_its_own():
    events = []

    def backend(module, inputs):
        events.append("backend")
        return module.forward

    set_frame_hook(backend, lambda frame: events.append(frame.code.co_name) or frame.trace())
    for chosen in (backend, "eager"):
        assert torch.compile(lambda x: x + 1, backend=chosen)(torch.ones(1)) == 2
    assert events == ["<lambda>", "backend"]
