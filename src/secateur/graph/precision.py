"""float64 arithmetic for tensors on any device."""

import torch
from torch import Tensor


def get_float64_device(device: torch.device) -> torch.device:
    """Return `device`, or the CPU in place of MPS, which has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def to_float64(tensor: Tensor) -> Tensor:
    return tensor.to(get_float64_device(tensor.device)).double()
