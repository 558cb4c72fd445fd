import torch
from report_models import WIDTH, Encoder, batch
from torch import nn
from work import eager_multiply_adds, measured_share


@torch.no_grad()
def test_the_measure_is_exact():
    def by_hand(*lengths):
        return sum(4 * WIDTH * WIDTH * n + 2 * WIDTH * n * n for n in lengths)

    assert measured_share(Encoder(), batch(7, 2, 3)) == by_hand(7, 2, 3) / by_hand(7, 7, 7)
    strided = nn.Conv1d(4, 6, 3, stride=2, padding=1, groups=2)
    assert eager_multiply_adds(strided, (torch.ones(5, 4, 9),)) == 5 * 5 * 6 * 2 * 3
