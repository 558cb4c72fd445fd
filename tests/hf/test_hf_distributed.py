"""Two gloo processes on loopback, whose batches differ in size and in token count."""

import contextlib
import os
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hf_models import NO_DROPOUT, batch, is_packed, tiny
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from ragged_compile import hf
from ragged_compile.report import recording

BATCHES = [
    {**batch(9, 2, 5), "labels": torch.tensor([0, 1, 1])},
    {**batch(3, 14), "labels": torch.tensor([1, 0])},
]


def classifier(route):
    """Its weights fill more than one bucket."""
    settings = {"intermediate_size": 2**14, "initializer_range": 0.05, **NO_DROPOUT}
    settings |= {"num_hidden_layers": 7} if route == "a few layers" else {}
    return tiny("BertForSequenceClassification", **settings).train()


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def run_rank(rank, folder, route):
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        name for _, name in socket.if_nameindex() if name.startswith("lo")
    )
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=20), world_size=2, rank=rank)
    model = classifier(route)
    if route != "the plain backend":
        hf.accelerate(model, codegen="auto" if route == "a few layers" else route)
    parallel = DistributedDataParallel(model, bucket_cap_mb=1)
    if route == "the plain backend":
        parallel = torch.compile(parallel, backend="ragged")
    with contextlib.nullcontext() if route == "a few layers" else recording() as report:
        parallel(**BATCHES[rank]).loss.backward()
    if report is None:
        assert model.forward.shelves["unknown, short"].count == 1
    elif route == "the plain backend":
        assert len(report.graphs) > 1
    else:
        assert len(report.graphs) == 1 and is_packed(report)
    torch.save(gradients_of(model), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("route", ["auto", "inductor", "aten", "a few layers", "the plain backend"])
def test_two_processes_give_the_gradients_of_one(route, tmp_path):
    model = classifier(route)
    (sum(model(**inputs).loss for inputs in BATCHES) / 2).backward()
    torch.multiprocessing.spawn(run_rank, (tmp_path, route), nprocs=2)
    for rank in range(2):
        found = torch.load(tmp_path / f"{rank}.pt")
        assert_close(found, gradients_of(model), rtol=1e-4, atol=1e-5)
