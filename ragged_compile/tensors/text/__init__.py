"""`StringTensor` and `CategoricalTensor`."""
