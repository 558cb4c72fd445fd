"""Which of our ops runs on which device and dtype. A pass asks here, and names no device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Support:
    # For each type of device that has a kernel, the dtypes that the kernel is tuned for.
    dtypes: Mapping[str, tuple[torch.dtype, ...]]

    def runs_on(self, device: torch.device) -> bool:
        return device.type in self.dtypes

    def is_tuned_for(self, tensor: torch.Tensor) -> bool:
        return tensor.dtype in self.dtypes.get(tensor.device.type, ())


ATTENTION = Support({"cpu": (torch.float32, torch.bfloat16, torch.float16)})
EQUAL_ROWS = Support({"cpu": ()})
LINEAR = Support({"cpu": (torch.float32, torch.bfloat16)})
