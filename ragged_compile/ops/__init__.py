"""Custom ops, each with a plain PyTorch reference, a fake, a backward and a C++ kernel."""

from ragged_compile.kernels.build import kernels_available, start_build
from ragged_compile.ops.attention_op import attention, batched_attention, dense_attention
from ragged_compile.ops.linear_op import ACTIVATIONS, forget_prepacked_weights, linear

__all__ = [
    "ACTIVATIONS",
    "attention",
    "batched_attention",
    "dense_attention",
    "forget_prepacked_weights",
    "kernels_available",
    "linear",
    "start_build",
]
