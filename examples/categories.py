"""Embed a column of categories whose batches each bring their own vocabulary, in one graph."""

import torch
from torch import nn

import ragged_compile
from ragged_compile import CategoricalTensor, StringTensor
from ragged_compile.testing import assert_max_graphs

BATCHES = [
    ["Oslo", "Lima", "Oslo", None],
    ["Kraków", "Perth", "Lima", "Lima", "Accra", "Kraków"],
    ["東京", "Oslo", "Quito"],
]


def main():
    torch.manual_seed(0)
    known = StringTensor.from_list(["Accra", "Kraków", "Lima", "Oslo", "東京"])
    # Row 0 stands for a city that is missing or unknown.
    table = nn.Embedding(len(known) + 1, 4, padding_idx=0)

    # codegen="aten" starts in seconds. Leave it out for Inductor's kernels.
    @ragged_compile.compile(fullgraph=True, codegen="aten")
    def embed(cities):
        aligned = cities.align(known)
        return table(aligned.codes + 1), aligned

    with assert_max_graphs(1):
        for batch in BATCHES:
            vectors, aligned = embed(CategoricalTensor.from_list(batch))
            print(f"{batch!a} -> codes {aligned.codes.tolist()}, vectors {list(vectors.shape)}")
            assert torch.equal(vectors.any(1), ~aligned.is_missing())


if __name__ == "__main__":
    main()
