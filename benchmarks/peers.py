"""The runtimes that a user could pick instead, each as a function of a module's own inputs."""

from __future__ import annotations

import contextlib
import copy
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from ragged_compile._torch.versions import ISOLATION

Runner = Callable[..., Tensor]


def inductor(model: torch.nn.Module, *, frozen: bool = False) -> Runner:
    compiled = torch.compile(copy.deepcopy(model), dynamic=True, **ISOLATION)

    def run(*inputs: Tensor) -> Tensor:
        # Dynamo reads this setting too, so it cannot be passed as an option of the backend.
        with torch._inductor.config.patch(freezing=True):
            return compiled(*inputs)

    return run if frozen else compiled


def ctranslate2_encoder(checkpoint: str, dtype: str = "float32") -> Runner:
    """From right-padded ids and their mask to hidden states. It removes the padding.

    As its documentation advises, one request at a time gets all the cores as intra-op threads.
    """
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(checkpoint).convert(folder, force=True)
        encoder = ctranslate2.Encoder(
            folder, compute_type=dtype, inter_threads=1, intra_threads=torch.get_num_threads()
        )

    def run(ids: Tensor, mask: Tensor) -> Tensor:
        texts = [row[:length] for row, length in zip(ids.tolist(), mask.sum(1).tolist())]
        return torch.from_numpy(numpy.asarray(encoder.forward_batch(texts).last_hidden_state))

    return run


def onnx_runtimes(
    model: torch.nn.Module,
    example: Sequence[Tensor],
    calibration: Sequence[Sequence[Tensor]] = (),
) -> dict[str, Runner]:
    """ONNX Runtime and OpenVINO in float32, for a model of ``[batch, length]`` inputs.

    Given batches to calibrate on, also in int8, as their docs advise for transformers: ONNX Runtime
    with dynamic quantisation and with its more accurate MatMulNBits, and OpenVINO with NNCF's
    static one and its own choice of floats.
    """
    import openvino

    with tempfile.TemporaryDirectory() as folder:
        path = exported(model, example, Path(folder))
        graph = openvino.Core().read_model(path)
        found = {
            "ONNX Runtime": _session(path),
            "OpenVINO": _request(graph, INFERENCE_PRECISION_HINT="f32"),
        }
        if calibration:
            import nncf

            found["ONNX Runtime, int8"] = _session(quantised(path))
            found["MatMulNBits, int8"] = _session(_in_blocks(path))
            samples = nncf.Dataset([_arrays(batch) for batch in calibration])
            nncf.disable_logging()
            with contextlib.redirect_stdout(sys.stderr):  # its progress bars
                calibrated = nncf.quantize(graph, samples, model_type=nncf.ModelType.TRANSFORMER)
            found["OpenVINO, int8"] = _request(calibrated)
    return found


def exported(model: torch.nn.Module, example: Sequence[Tensor], folder: Path) -> Path:
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    path, shapes = folder / "model.onnx", [sizes] * len(example)
    torch.onnx.export(
        model, tuple(example), path, dynamic_shapes=shapes, external_data=False, verbose=False
    )
    return path


def _arrays(inputs: Sequence[Tensor]) -> list[Any]:
    return [tensor.numpy() for tensor in inputs]


def _session(path: Path) -> Runner:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return lambda *inputs: torch.from_numpy(session.run(None, dict(zip(names, _arrays(inputs))))[0])


def _request(graph: Any, **hints: str) -> Runner:
    import openvino

    settings = {**hints, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.Core().compile_model(graph, "CPU", settings).create_infer_request()
    return lambda *inputs: torch.from_numpy(request.infer(_arrays(inputs))[0])


def quantised(path: Path) -> Path:
    from onnxruntime import quantization

    prepared, result = path.with_stem("prepared"), path.with_stem("int8")
    quantization.quant_pre_process(path, prepared, skip_symbolic_shape=True)
    has_vnni = bool(torch.cpu.get_capabilities().get("avx512_vnni"))
    quantization.quantize_dynamic(prepared, result, per_channel=True, reduce_range=not has_vnni)
    return result


def _in_blocks(path: Path) -> Path:
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    settings = {"bits": 8, "block_size": 128, "is_symmetric": True, "accuracy_level": 4}
    quantiser = nbits.MatMulNBitsQuantizer(str(path), **settings)
    quantiser.process()
    quantiser.model.save_model_to_file(str(result := path.with_stem("blocks")))
    return result
