import pytest
import torch


@pytest.fixture
def threads(request):
    """Run with this many threads: the kernels cut their work by that number."""
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)
