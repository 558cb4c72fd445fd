"""Steps of beam search, in which one cache is copied once and the other not at all."""

import torch
import torch.nn.functional as F

import ragged_compile


def step(token, past, parents, encoded, sources):
    past = torch.cat([past.index_select(0, parents), token], dim=2)
    hidden = F.scaled_dot_product_attention(token, past, past)
    memory = encoded[sources]
    return F.scaled_dot_product_attention(hidden, memory, memory), past


past = torch.randn(4, 3, 5, 16)  # 4 beams of 5 tokens so far
encoded, sources = torch.randn(2, 3, 30, 16), torch.tensor([0, 0, 1, 1])  # 2 beams for each input
token = torch.randn(4, 3, 1, 16)
print(ragged_compile.explain(step, token, past, torch.arange(4), encoded, sources))

compiled = ragged_compile.compile(step, codegen="aten")  # starts sooner than Inductor
with ragged_compile.testing.assert_max_graphs(1):
    for parents in ([1, 0, 2, 2], [0, 0, 3, 2], [1, 1, 2, 3]):
        given = (torch.randn(4, 3, 1, 16), past, torch.tensor(parents), encoded, sources)
        output, past = compiled(*given)
        torch.testing.assert_close((output, past), step(*given))
print(f"One graph ran three steps, and the cache now holds {past.shape[2]} tokens.")
