"""The runtimes that a user could pick instead, each as a function of a module's own inputs."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

Runner = Callable[..., Tensor]


def inductor(model: torch.nn.Module, *, frozen: bool = False) -> Runner:
    compiled = torch.compile(copy.deepcopy(model), dynamic=True, isolate_recompiles=True)

    def run(*inputs: Tensor) -> Tensor:
        # Dynamo reads this setting too, so it cannot be passed as an option of the backend.
        with torch._inductor.config.patch(freezing=True):
            return compiled(*inputs)

    return run if frozen else compiled


def ctranslate2_encoder(checkpoint: str) -> Runner:
    """From right-padded ids and their mask to hidden states, in float32. It removes the padding.

    As its documentation advises, one request at a time gets all the cores as intra-op threads.
    """
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(checkpoint).convert(folder, force=True)
        encoder = ctranslate2.Encoder(
            folder, compute_type="float32", inter_threads=1, intra_threads=torch.get_num_threads()
        )

    def run(ids: Tensor, mask: Tensor) -> Tensor:
        texts = [row[:length] for row, length in zip(ids.tolist(), mask.sum(1).tolist())]
        return torch.from_numpy(numpy.asarray(encoder.forward_batch(texts).last_hidden_state))

    return run


def onnx_runtimes(model: torch.nn.Module, example: Sequence[Tensor]) -> dict[str, Runner]:
    """ONNX Runtime and OpenVINO in float32, for a model of ``[batch, length]`` inputs."""
    import onnxruntime
    import openvino

    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        shapes = [sizes] * len(example)
        torch.onnx.export(
            model, tuple(example), path, dynamic_shapes=shapes, external_data=False, verbose=False
        )
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        hints = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        request = openvino.Core().compile_model(path, "CPU", hints).create_infer_request()
    names = [given.name for given in session.get_inputs()]

    def arrays(inputs: Sequence[Tensor]) -> dict[str, Any]:
        return {name: tensor.numpy() for name, tensor in zip(names, inputs)}

    return {
        "ONNX Runtime": lambda *inputs: torch.from_numpy(session.run(None, arrays(inputs))[0]),
        "OpenVINO": lambda *inputs: torch.from_numpy(request.infer(arrays(inputs))[0]),
    }
