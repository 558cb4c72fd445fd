"""One compiled graph that multiplies ``x @ a @ b`` in a different order for few and many rows."""

import torch

import ragged_compile

a, b = torch.randn(32, 256) / 8, torch.randn(256, 32) / 8


def project(x):
    return x @ a @ b


print(ragged_compile.explain(project, torch.randn(2, 32), dynamic=True))

compiled = ragged_compile.compile(project, codegen="aten")  # starts sooner than Inductor
with ragged_compile.testing.assert_max_graphs(1):
    compiled(torch.randn(5, 32))
    for rows in (2, 20_000):
        x = torch.randn(rows, 32)
        with torch.profiler.profile(record_shapes=True) as profile:
            result = compiled(x)
        torch.testing.assert_close(result, project(x), rtol=1e-4, atol=1e-4)
        products = [
            event.input_shapes[:2] for event in profile.events() if event.name == "aten::mm"
        ]
        print(f"{rows} rows:", ", then ".join(f"{left} @ {right}" for left, right in products))
