"""Search a file of sentences by meaning: python examples/semantic_search.py [QUERY] [FILE]"""

import argparse
from pathlib import Path

from sentence_transformers import SentenceTransformer

from ragged_compile import hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("query", nargs="?", default="My delivery is late")
parser.add_argument("file", nargs="?", type=Path, default=Path(__file__).with_name("sentences.txt"))
arguments = parser.parse_args()
sentences = [line for line in arguments.file.read_text("utf-8-sig").splitlines() if line.strip()]

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
hf.accelerate(model, freeze=True)

# The first call compiles. A server would call hf.warm_up(model) before it takes requests.
vectors = model.encode([arguments.query, *sentences], convert_to_tensor=True)
best = model.similarity(vectors[:1], vectors[1:])[0].topk(min(3, len(sentences)))

print(arguments.query)
for score, index in zip(best.values, best.indices):
    print(f"  {score:.2f}  {sentences[index]}")
