"""`VarLenTensor`: sequences of different lengths, stored end to end."""
