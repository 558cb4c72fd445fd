"""Search a file of sentences by meaning: python examples/semantic_search.py [QUERY] [FILE]"""

import argparse
from pathlib import Path

from sentence_transformers import SentenceTransformer

from ragged_compile import hf
from ragged_compile.testing import read_lines

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("query", nargs="?", default="My delivery is late")
parser.add_argument("file", nargs="?", type=Path, default=Path(__file__).with_name("sentences.txt"))
parser.add_argument("--encoding", help="of the file, such as cp1252")
arguments = parser.parse_args()
try:
    sentences = read_lines(arguments.file, arguments.encoding)
except ValueError as error:
    parser.error(str(error))

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
hf.accelerate(model, freeze=True)

# The first call compiles. A server would call hf.warm_up(model) before it takes requests.
vectors = model.encode([arguments.query, *sentences], convert_to_tensor=True)
best = model.similarity(vectors[:1], vectors[1:])[0].topk(min(3, len(sentences)))

print(arguments.query)
for score, index in zip(best.values, best.indices):
    print(f"  {score:.2f}  {sentences[index]}")
