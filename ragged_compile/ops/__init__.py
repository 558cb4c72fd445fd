"""The custom ops that rewritten graphs call. Linear and attention have C++ kernels."""

from ragged_compile.kernels.build import kernels_available, start_build
from ragged_compile.ops.attention_op import attention, batched_attention, dense_attention
from ragged_compile.ops.fused import NORM, ROTARY
from ragged_compile.ops.grouped_linear import GROUPED_LINEAR
from ragged_compile.ops.linear_op import ACTIVATIONS, forget_prepacked_weights, linear

__all__ = [
    "ACTIVATIONS",
    "GROUPED_LINEAR",
    "NORM",
    "ROTARY",
    "attention",
    "batched_attention",
    "dense_attention",
    "forget_prepacked_weights",
    "kernels_available",
    "linear",
    "start_build",
]
