import pytest
import torch
from stock_wrapper import StockWrapper

from ragged_compile.tensors import VarLenTensor


def test_a_stock_wrapper_hands_out_its_null_pointer():
    stock, dense = StockWrapper(torch.ones(3)), torch.ones(3)
    try:
        dense.data = stock
        addresses = [stock.data_ptr(), dense.data_ptr()]
    except RuntimeError:
        addresses = []
    del dense  # printing it in a failure's report would crash
    assert addresses == [0, 0], "torch now guards the pointer: remove the patch"


def test_ours_does_not():
    ours, dense = VarLenTensor.from_list([[1.0]]), torch.ones(1, 1)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        dense.data = ours
    with torch._C.DisableTorchFunctionSubclass(), pytest.raises(RuntimeError, match="data pointer"):
        ours.data_ptr()


def test_nested_tensors_still_take_new_data():
    first, second = (torch.nested.nested_tensor([torch.full((2,), n)]) for n in (1.0, 2.0))
    first.data = second
    assert first[0].tolist() == [2, 2]
