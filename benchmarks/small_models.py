"""Hybrid language models with random weights, beside stock and one read of the weights.

python benchmarks/small_models.py [lfm2 qwen3_5_text gemma4_text]
"""

from __future__ import annotations

import argparse
import copy
from functools import partial
from typing import Any

import torch
from race import machine, race, show
from transformers import AutoConfig, AutoModelForCausalLM

from ragged_compile import hf

# The first two have the published sizes of LFM2-350M and Qwen3.5-0.8B. The third has the layers of
# Gemma 4 E2B, at half its width and with a quarter of its vocabulary.
SIZES: dict[str, dict[str, Any]] = {
    "lfm2": {
        **{"vocab_size": 65536, "hidden_size": 1024, "intermediate_size": 6656},
        **{"num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 8},
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "qwen3_5_text": {
        **{"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584},
        **{"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    },
    "gemma4_text": {
        **{"vocab_size": 65536, "hidden_size": 768, "intermediate_size": 3072},
        **{"num_hidden_layers": 35, "num_attention_heads": 4, "num_key_value_heads": 1},
        **{"vocab_size_per_layer_input": 65536, "hidden_size_per_layer_input": 128},
        "layer_types": [*["sliding_attention"] * 4, "full_attention"] * 7,
        "num_kv_shared_layers": 20,
    },
}
LENGTHS, STEPS = (192, 60, 34, 22), 8  # 40% real tokens


def measure(kind: str, rounds: int) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES[kind], tie_word_embeddings=True, pad_token_id=0)
    stock = AutoModelForCausalLM.from_config(config).eval()
    shared = {id(weight): weight for weight in stock.parameters()}
    models = {
        "stock": stock,
        "frozen": hf.accelerate(copy.deepcopy(stock, shared), freeze=True),
        "int8": hf.accelerate(copy.deepcopy(stock), freeze=True, precision="int8"),
    }
    mask = (torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]).long().flip(1)
    ids = torch.randint(3, config.vocab_size, mask.shape) * mask

    def searches(*inputs: Any, tokens: int, **more: Any) -> dict[str, Any]:
        settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, **more}
        return {name: partial(x.generate, *inputs, **settings) for name, x in models.items()}

    timed = partial(race, rounds=rounds, unchecked=("int8", "read"))
    show(f"{kind}: a padded prefill", timed(searches(ids, tokens=1, attention_mask=mask)), "stock")
    linears = (m.weight.numel() for m in stock.modules() if isinstance(m, torch.nn.Linear))
    as_bytes = torch.ones(sum(linears) // 4)
    runs = searches(ids[-1:, -8:], tokens=STEPS + 1)
    whole = timed(runs | {"read": lambda: [as_bytes.sum() for _ in range(STEPS)]})
    first = timed(searches(ids[-1:, -8:], tokens=1))
    steps = {name: (taken - first.get(name, 0)) / STEPS for name, taken in whole.items()}
    show(f"{kind}: a step, and one read of the weights in int8", steps, "stock")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(machine())
    for kind in arguments.kinds:
        measure(kind, arguments.rounds)


if __name__ == "__main__":
    main()
