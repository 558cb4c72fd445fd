"""A torch.compile backend for variable-length data."""
