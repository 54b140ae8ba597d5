"""Q8_0 and Q4_0, with searched scales and error-compensated rounding."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secateur.core.statistics import split_rows
from secateur.quantization.rounding import round_with_compensation

BLOCK_SIZE = 32
_RANGES = {"Q8_0": (-127, 127), "Q4_0": (-8, 7)}
_PEAK_LEVELS = {"Q8_0": (127.0,), "Q4_0": (7.0, 7.5, 8.0, 8.25, 8.5, 9.0)}
"""The levels tried for a block's largest weight. Above the range it is clipped, which makes the step finer."""


def _choose_scales(blocks: Tensor, importance: Tensor, type_name: str) -> Tensor:
    """The float16 scale of each block that gives the least error, weighted by `importance`."""
    peaks = blocks.take_along_dim(blocks.abs().argmax(2, keepdim=True), 2)
    candidates = torch.stack([(peaks / -level).half().float() for level in _PEAK_LEVELS[type_name]])
    candidates = candidates.where(candidates != 0, 1.0)
    if len(candidates) == 1:
        return candidates[0]
    errors = [
        (((blocks / scales).round_().clamp_(*_RANGES[type_name]) * scales - blocks).square_() * importance).sum(2, True)
        for scales in candidates
    ]
    return candidates.take_along_dim(torch.stack(errors).argmin(0, keepdim=True), 0)[0]


def quantize_matrix(matrix: Tensor, type_name: str, gram: Tensor | None) -> NDArray[np.uint8]:
    """The bytes of each row of `matrix`. `gram` is that of its inputs: without it, rounding is to nearest."""
    importance = torch.ones_like(matrix[0]) if gram is None else gram.diagonal()
    parts = []
    for rows in split_rows(*matrix.shape):
        blocks = matrix[rows].unflatten(1, (-1, BLOCK_SIZE))
        scales = _choose_scales(blocks, importance.view(-1, BLOCK_SIZE), type_name)
        values, steps = blocks.flatten(1)[None], scales.expand_as(blocks).flatten(1)[None]
        lower, upper = (values.new_full((), bound).expand_as(values) for bound in _RANGES[type_name])
        if gram is None:
            integers = (values / steps).round_().clamp_(lower, upper)
        else:
            integers = round_with_compensation(values, steps, lower, upper, gram[None])
        codes = integers.reshape(blocks.shape).to("cpu", torch.int8)
        if type_name == "Q4_0":  # each byte holds weights i and i + 16
            low, high = (codes + 8).view(torch.uint8).chunk(2, 2)
            codes = low | high << 4
        parts.append(
            torch.cat([scales.half().cpu().contiguous().view(torch.uint8), codes.view(torch.uint8)], 2).flatten(1)
        )
    return torch.cat(parts).numpy()
