"""The ops of ``VarLenTensor``, by family. Importing a module adds its handlers to the table."""

from ragged_compile.tensors.varlen.handlers import (  # noqa: F401
    attention,
    copies,
    features,
    indexing,
    joining,
    losses,
    pointwise,
    products,
    reductions,
    transformer,
    views,
)
