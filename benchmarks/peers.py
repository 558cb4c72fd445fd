"""The runtimes that a user could pick instead, each as a function of a module's own inputs."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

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
