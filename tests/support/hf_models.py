"""Tiny checkpoints, and texts for them."""

import torch
import transformers

TEXTS = ["the and to of in is for on that", "it", "with the", "of in is", "on that with it to"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*" ".join(TEXTS).split()})]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    # Large enough that a pad which leaks moves the result.
    "initializer_range": 0.3,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tiny(kind, **settings):
    model_class = getattr(transformers, kind)
    torch.manual_seed(0)
    return model_class(model_class.config_class(**SIZES | settings)).eval()


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    return transformers.BertTokenizer(vocab=vocabulary, model_max_length=64)


def save(kind, folder):
    tiny(kind).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def batch(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = 5 + (torch.arange(mask.numel()).view(mask.shape) * 7) % (len(WORDS) - 5)
    return {"input_ids": ids * mask, "attention_mask": mask}


def is_packed(report):
    """Whether the work on padding is gone from every graph of a report."""
    shares = [graph.details.packed_share for graph in report.graphs]
    return bool(shares) and all(share is not None and share < 1 for share in shares)
