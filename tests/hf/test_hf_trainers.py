"""Under the libraries' trainers, ``accelerate`` alone removes the padding."""

import copy

import peft
import pytest
import torch
import transformers
from forcing import runner_forced
from hf_models import NO_DROPOUT, TEXTS, batch, is_packed, tiny
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from ragged_compile import cache, hf
from ragged_compile.report import recording


def language_model():
    return tiny("LlamaForCausalLM", vocab_size=5000, use_cache=False).train()


def examples():
    inputs = batch(9, 4, 6)
    is_prompt = (inputs["attention_mask"] == 0) | (torch.arange(9) < 2)
    return inputs | {"labels": inputs["input_ids"].masked_fill(is_prompt, -100)}


class ReadingLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, *_, **given):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **given)
        return loss + outputs.logits.square().mean()


@pytest.mark.parametrize(
    ("kind", "settings", "reads_logits"),
    [
        (transformers.Trainer, {}, False),
        (transformers.Trainer, {"gradient_checkpointing": True}, False),
        (transformers.Trainer, {"label_smoothing_factor": 0.1}, True),
        (ReadingLogits, {}, True),
    ],
)
def test_the_logits_are_computed_only_for_a_trainer_that_reads_them(
    kind, settings, reads_logits, tmp_path
):
    stock = language_model()
    fast = hf.accelerate(copy.deepcopy(stock))
    usual = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **usual, **settings)
    data = {"train_dataset": [{}] * 16, "data_collator": lambda _: examples()}
    kind(stock, arguments, **data).train()
    with recording() as report:
        kind(fast, arguments, **data).train()
    torch.testing.assert_close(fast.state_dict(), stock.state_dict(), rtol=1e-3, atol=1e-4)
    is_fused = any("fused the head" in remark for remark in report.fired("linear"))
    assert is_packed(report) == is_fused == (not reads_logits)
    torch.testing.assert_close(
        fast(**examples()).logits, stock(**examples()).logits, rtol=1e-3, atol=1e-3
    )


def test_a_restart_loads_the_program_of_a_model_with_adapters():
    fates = []
    for seed in range(2):
        torch.compiler.reset()
        model, adapters = language_model(), peft.LoraConfig(r=2, init_lora_weights=False)
        torch.manual_seed(seed)
        stock = peft.get_peft_model(model, adapters)
        fast = hf.accelerate(copy.deepcopy(stock))
        with runner_forced(), cache.outcomes() as found:
            torch.testing.assert_close(fast(**examples()).loss, stock(**examples()).loss)
        fates += [outcome.what for outcome in found]
    assert fates == ["stored", "loaded"]


def test_a_loss_of_sentence_transformers_under_a_trainer(saved, tmp_path):
    settings = {"device": "cpu", "config_kwargs": NO_DROPOUT}
    stock = SentenceTransformer(saved("BertModel"), **settings).train()
    fast = hf.accelerate(copy.deepcopy(stock))
    step = "def training_step(loss, features): return loss(features, None)"
    # The library's own trainer needs the package `datasets`.
    exec(step, trainer := {"__name__": "transformers.trainer"})
    reports = []
    for model, run in ((stock, trainer["training_step"]), (fast, trainer["training_step"])):
        features = [model.preprocess(TEXTS), model.preprocess(TEXTS[::-1])]
        with recording() as report:
            run(MultipleNegativesRankingLoss(model), features).backward()
        reports.append(report)
    assert is_packed(reports[1])
    gradients = [[weight.grad for weight in model.parameters()] for model in (fast, stock)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    # Any other caller may look at what the model has left in the features.
    MultipleNegativesRankingLoss(fast)(features, None)
    assert "token_embeddings" in features[0]
