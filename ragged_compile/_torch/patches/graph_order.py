"""Keep a function's graphs in the order in which they were compiled.

Dynamo moves a graph to the front of the list whenever it is used, and lets other threads run while
it walks that list. One thread's move can make another skip the graph that it needs. It then waits
for the compiler's lock, and `entries.borrow` lengthens the list for good. The switch is for the
whole process. https://github.com/pytorch/pytorch/pull/195355
"""

from typing import Any

import torch


def keep_graphs_in_order() -> None:
    eval_frame: Any = torch._C._dynamo.eval_frame
    eval_frame._set_lru_cache(False)
