"""Embed a folder of Parquet files with Ray Data, and write Parquet.

python examples/scale_out/embed_parquet.py SOURCE TARGET [--column text] [--address HOST:PORT]

It needs the extra `ray`. Without an address it starts a Ray of its own, which stays on loopback.
"""

import argparse
import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from sentence_transformers import SentenceTransformer

from ragged_compile import hf


class Embedder:
    """One for each actor. The model arrives as a pickle, which carries its compiled programs."""

    def __init__(self, held: list[Any], column: str, cpus: int) -> None:
        import ray

        torch.set_num_threads(cpus)
        self.model, self.column = ray.get(held[0]), column

    def __call__(self, batch: pa.Table) -> pa.Table:
        texts = batch[self.column].to_pylist()
        vectors = iter(self.model.encode([text for text in texts if text is not None]))
        found = [None if text is None else next(vectors) for text in texts]
        return batch.append_column("embedding", pa.array(found, pa.list_(pa.float32())))


@contextlib.contextmanager
def connected(address: str | None, cpus: int) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as home:
        if address is None:
            # Even with its statistics off, Ray asks the clouds' metadata services where it runs,
            # unless this file is in the home folder. The second variable keeps it on loopback.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
            os.environ.update(HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
            os.environ.update(RAY_USAGE_STATS_ENABLED="0")
        import ray

        local = {"address": "local", "num_cpus": cpus, "include_dashboard": False}
        with ray.init(**({"address": address} if address else local)):
            yield ray


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a folder of Parquet files")
    parser.add_argument("target", help="a new folder, for the same rows with an embedding each")
    parser.add_argument("--column", default="text")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--precision", default="full", choices=("full", "bfloat16", "int8"))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="for each worker")
    parser.add_argument("--batch", type=int, default=1024, help="rows that a worker takes at once")
    parser.add_argument("--address", help="of a running cluster")
    return parser.parse_args()


def main() -> None:
    given = parse()
    model = SentenceTransformer(given.model, device="cpu")
    hf.warm_up(hf.accelerate(model, freeze=True, precision=given.precision))
    # One more CPU lets files be read and written beside the actors.
    with connected(given.address, given.workers * given.cpus + 1) as ray:
        rows = ray.data.read_parquet(given.source)
        types = dict(zip(rows.schema().names, rows.schema().types))
        if types.get(given.column) not in (pa.string(), pa.large_string()) or "embedding" in types:
            raise SystemExit(
                f"The files need a column of strings named {given.column!r}, and none named "
                f"'embedding'. They have {', '.join(f'{n} ({t})' for n, t in types.items())}."
            )
        start, count = time.perf_counter(), rows.count()
        # Ray cuts blocks by their bytes, of which text has few for the work that it takes.
        rows.repartition(target_num_rows_per_block=given.batch).map_batches(
            Embedder,
            fn_constructor_args=([ray.put(model)], given.column, given.cpus),
            compute=ray.data.ActorPoolStrategy(size=given.workers),
            num_cpus=given.cpus,
            batch_size=given.batch,
            batch_format="pyarrow",
        ).write_parquet(given.target, mode=ray.data.SaveMode.ERROR)
        seconds = time.perf_counter() - start
    print(f"Embedded {count:,} rows in {seconds:.1f} s, or {count / seconds:,.0f} a second.")


if __name__ == "__main__":
    main()
