"""Facts about ATen ops, which the passes and the tensor classes share."""
