"""Score the answers to a question with a language model. The question is computed only once."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ragged_compile

NAME = "distilbert/distilgpt2"
QUESTION = (
    "Q: What do bees make?\nA: honey\n\n"
    "Q: What do cows drink?\nA: water\n\n"
    "Q: What is the capital of France?\nA:"
)
ANSWERS = [" Paris", " a kind of cheese", " the river Thames", " Tuesday"]

model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token


def mean_log_probability(ids, mask, is_answer):
    logits = model(ids, attention_mask=mask, use_cache=False).logits
    scores = logits.log_softmax(-1).gather(2, ids.roll(-1, 1)[..., None])[..., 0]
    weights = is_answer.roll(-1, 1)
    return (scores * weights).sum(1) / weights.sum(1)


batch = tokenizer([QUESTION + answer for answer in ANSWERS], padding=True, return_tensors="pt")
ids, mask = batch["input_ids"], batch["attention_mask"]
is_answer = mask * (torch.arange(ids.shape[1]) >= len(tokenizer(QUESTION).input_ids))

with torch.no_grad():
    scores = ragged_compile.compile(mean_log_probability)(ids, mask, is_answer)
    torch.testing.assert_close(
        scores, mean_log_probability(ids, mask, is_answer), atol=1e-3, rtol=0
    )
    report = ragged_compile.explain(mean_log_probability, ids, mask, is_answer, dynamic=False)

for answer, score in zip(ANSWERS, scores):
    print(f"{score:7.2f} {answer}")
print(f"{report.work_left:.0%} of eager's work was left.")
