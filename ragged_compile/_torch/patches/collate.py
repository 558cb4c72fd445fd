"""Let a ``DataLoader`` batch a wrapper subclass.

In a worker, torch's default stacks into a dense tensor in shared memory, whatever the class. The
map is torch's documented extension point. No upstream issue was found.
"""

import torch
from torch.utils.data._utils.collate import default_collate_fn_map


def collate_by_stacking(cls: type) -> None:
    default_collate_fn_map[cls] = lambda batch, **options: torch.stack(list(batch))
