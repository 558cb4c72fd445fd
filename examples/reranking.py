"""Rank passages for a question with a cross-encoder, and show what was packed."""

from sentence_transformers import CrossEncoder

from ragged_compile import hf

QUESTION = "How long does a refund take?"
PASSAGES = [
    "We are closed on Sundays.",
    "Refunds reach your account three to five working days after the return arrives.",
    "To change your password, open Settings, choose Security, and follow the link that we send to "
    "the address on your account. The link works once and expires after an hour.",
    "Delivery takes two days.",
]

model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
hf.accelerate(model, freeze=True)

print(QUESTION)
for hit in model.rank(QUESTION, PASSAGES):
    print(f"  {hit['score']:6.2f}  {PASSAGES[hit['corpus_id']][:80]}")

print()
print(hf.report(model, [(QUESTION, passage) for passage in PASSAGES]))
