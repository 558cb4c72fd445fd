"""The Ray Data example on a real local Ray, which it keeps on loopback and without statistics."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hf_models import TEXTS, save
from sentence_transformers import SentenceTransformer

EXAMPLE = Path(__file__).parents[2] / "examples" / "scale_out" / "embed_parquet.py"
FILES, ROWS = 12, 1500


def actors_of(job):
    for child in psutil.Process(job.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "Embedder" in " ".join(child.cmdline()):
                yield child


@pytest.mark.slow
def test_every_row_comes_out_once_although_a_worker_is_killed(tmp_path):
    model, source, target = (
        str(save("BertModel", tmp_path / "m")),
        tmp_path / "in",
        tmp_path / "out",
    )
    texts = [f"{TEXTS[at % 5]} {TEXTS[at // 5 % 5]}" if at else None for at in range(FILES * ROWS)]
    table = pa.table({"number": range(len(texts)), "text": texts})
    source.mkdir()
    for file in range(FILES):
        pq.write_table(table.slice(file * ROWS, ROWS), source / f"{file}.parquet")

    command = [sys.executable, EXAMPLE, source, target, "--model", model]
    # With no cache, only the pickle can spare a worker its trace.
    settings = {"RAGGED_COMPILE_CACHE_MB": "0", "CXX": "none", "TORCH_LOGS": "dynamo"}
    with open(tmp_path / "log", "w") as log:
        job = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)
    try:
        while not any(target.glob("*.parquet")) or len(actors := list(actors_of(job))) < 2:
            assert job.poll() is None, (tmp_path / "log").read_text()[-3000:]
            time.sleep(0.05)
        listening = {
            socket.laddr.ip
            for process in psutil.Process(job.pid).children(recursive=True)
            for socket in process.net_connections("tcp")
            if socket.status == psutil.CONN_LISTEN
        }
        actors[0].kill()
        written = len(list(target.glob("*.parquet")))
        assert job.wait(timeout=300) == 0, (tmp_path / "log").read_text()[-3000:]
    finally:
        job.terminate()

    assert len(actors) == 2 and written < len(list(target.glob("*.parquet")))
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    traces = [
        line for line in (tmp_path / "log").read_text().splitlines() if "start tracing" in line
    ]
    assert traces and not any("Embedder" in line for line in traces)
    found = pq.read_table(target).sort_by("number")
    assert found.select(["number", "text"]).equals(table)
    vectors = found["embedding"].to_pylist()
    assert vectors[0] is None
    expected = SentenceTransformer(model, device="cpu").encode(texts[1:], batch_size=512)
    np.testing.assert_allclose(vectors[1:], expected, atol=1e-5)
