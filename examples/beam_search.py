"""Beam search with a Hugging Face model, before and after ``hf.accelerate``.

python examples/beam_search.py [CHECKPOINT]

Without a checkpoint, such as HuggingFaceTB/SmolLM2-135M-Instruct, it uses a tiny random Llama.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import ragged_compile

torch.manual_seed(0)
if len(sys.argv) > 1:
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
    prompt, show = (
        tokenizer("The sky is blue because", return_tensors="pt").input_ids,
        tokenizer.decode,
    )
    options = {"freeze": True}
else:
    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    prompt, show = torch.randint(3, 100, (1, 12)), torch.Tensor.tolist
    options = {"codegen": "aten"}  # starts sooner, as Inductor has nothing to compile

settings = {"num_beams": 4, "num_return_sequences": 2, "max_new_tokens": 16}
expected = model.generate(prompt, **settings)

ragged_compile.hf.accelerate(model, **options)
sequences = model.generate(prompt, **settings)
ragged_compile.hf.restore(model)

assert torch.equal(sequences, expected)
for sequence in sequences:
    print(show(sequence))
