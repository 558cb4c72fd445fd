"""The peak memory of a process that embeds one batch: python benchmarks/memory.py TEXT_FILE

Each contender gets a new process, which imports only what it needs and starts from token ids. Ours
run twice, and the second figure is that of a restart. It reads /proc, so it needs Linux.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy

CONTENDERS = ("eager", "ragged, full", "ragged, int8", "ONNX Runtime, int8", "CTranslate2, int8")


def prepare(arguments: argparse.Namespace, folder: Path) -> None:
    import ctranslate2
    import peers
    import transformers
    from encoder import MeanPooled, make_batches

    from ragged_compile._text import read_lines

    texts = read_lines(arguments.texts, arguments.encoding)
    batch = make_batches(arguments.model, texts, "shuffled", 32)[0]
    numpy.save(folder / "batch.npy", numpy.stack(batch))
    model = MeanPooled(transformers.AutoModel.from_pretrained(arguments.model)).eval()
    peers.quantised(peers.exported(model, batch, folder))
    ctranslate2.converters.TransformersConverter(arguments.model).convert(str(folder / "ct2"))


def embed(name: str, checkpoint: str, folder: Path) -> None:
    ids, mask = numpy.load(folder / "batch.npy")
    if name.startswith("ONNX"):
        import onnxruntime

        session = onnxruntime.InferenceSession(folder / "int8.onnx")
        session.run(None, {"input_ids": ids, "attention_mask": mask})
    elif name.startswith("CTranslate2"):
        sys.modules["torch"] = None  # which its converters import wherever it is installed
        import ctranslate2

        encoder = ctranslate2.Encoder(str(folder / "ct2"), compute_type="int8")
        encoder.forward_batch([row[real != 0].tolist() for row, real in zip(ids, mask)])
    else:
        import torch
        import transformers
        from encoder import MeanPooled

        import ragged_compile

        model = MeanPooled(transformers.AutoModel.from_pretrained(checkpoint)).eval()
        if precision := name.partition(", ")[2]:
            model = ragged_compile.compile(model, freeze=True, precision=precision)
        with torch.no_grad():
            model(torch.from_numpy(ids), torch.from_numpy(mask))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts")
    parser.add_argument("--encoding", help="of the text file")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        name, folder = arguments.child
        embed(name, arguments.model, Path(folder))
        (peak,) = re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
        print(f"{int(peak) / 1024:.0f} MiB", flush=True)
        return
    with tempfile.TemporaryDirectory() as folder:
        prepare(arguments, Path(folder))
        variables = os.environ | {"RAGGED_COMPILE_CACHE_DIR": f"{folder}/cache"}
        for name in CONTENDERS:
            for state in (", empty caches", ", a restart") if name.startswith("ragged") else ("",):
                print(f"{name}{state}:", end=" ", flush=True)
                command = [sys.executable, *sys.argv, "--child", name, folder]
                subprocess.run(command, env=variables, check=True)


if __name__ == "__main__":
    main()
