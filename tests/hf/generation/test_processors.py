import pytest
import torch
import transformers as stock

from ragged_compile.hf.generation import processors

IDS = torch.zeros(3, 1, dtype=torch.long)


def scores_of(kind, generator):
    scores = torch.randn(3, 5000, generator=generator)
    if kind == "ties":
        return (scores * 4).round()
    if kind == "after top-k":
        return stock.TopKLogitsWarper(50)(IDS, scores * 3)
    if kind == "bfloat16":
        return (scores * 4).bfloat16()
    return scores * {"flat": 0.1, "peaked": 4, "certain": 100}[kind]


@pytest.mark.parametrize("kind", ["flat", "peaked", "certain", "ties", "after top-k", "bfloat16"])
def test_top_p_keeps_the_tokens_that_stock_keeps(kind):
    generator = torch.Generator().manual_seed(0)
    for top_p in (0.0, 0.1, 0.5, 0.9, 0.95, 0.999, 1.0):
        for least in (1, 2, 40):
            own = stock.LogitsProcessorList([stock.TopPLogitsWarper(top_p, -1e9, least)])
            scores = scores_of(kind, generator)
            assert torch.equal(processors.quicker(own)(IDS, scores), own(IDS, scores))


def test_top_p_does_not_sort_the_vocabulary():
    quick = processors.quicker(stock.LogitsProcessorList([stock.TopPLogitsWarper(0.9)]))
    with torch.profiler.profile(record_shapes=True) as profile:
        quick(IDS, scores_of("peaked", torch.Generator().manual_seed(0)))
    sorts = [event.input_shapes[0][-1] for event in profile.events() if event.name == "aten::sort"]
    assert sorts and max(sorts) < 1000


def test_a_processor_that_takes_more_arguments_gets_them():
    def shift(input_ids, scores, amount):
        return scores + amount

    class Shift(stock.LogitsProcessor):
        __call__ = staticmethod(shift)

    quick = processors.quicker(stock.LogitsProcessorList([Shift()]))
    assert quick(IDS, torch.zeros(3, 2), amount=2).unique().tolist() == [2]
