"""BatchNorm folding, for faster scoring of candidates, where rounding differences do not matter."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from secateur.graph.rules.contract import CONVOLUTIONS, is_transposed
from secateur.graph.tape import Op, Tape

_CONVOLUTIONS = torch.conv1d, torch.conv2d, torch.conv3d


def find_foldable_pairs(tape: Tape) -> list[tuple[Op, Op]]:
    """Convolutions whose output only a BatchNorm reads, where neither shares its tensors."""
    pairs = []
    for op in tape.ops[: tape.end]:
        readers = tape.readers.get(op.outputs[0], []) if op.family in CONVOLUTIONS - {"convolution"} else []
        if len(readers) == 1 and readers[0].family == "batch_norm" and not is_transposed(op):
            weights = op.inputs[1:] + readers[0].inputs[1:]
            if readers[0].arguments["running_mean"] and all(v.name and len(tape.readers[v]) == 1 for v in weights):
                pairs.append((op, readers[0]))
    return pairs


class FoldedBatchNorm(TorchFunctionMode):
    """Runs each pair as one convolution, which saves a pass over its output."""

    def __init__(self, pairs: list[tuple[Op, Op]], state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.folded_weights: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self.folded_outputs: set[Tensor] = set()
        for convolution, norm in pairs:
            weight, bias = (_get_tensor(convolution, name, state) for name in ("weight", "bias"))
            mean, variance = (_get_tensor(norm, name, state) for name in ("running_mean", "running_var"))
            affine = [_get_tensor(norm, name, state) for name in ("weight", "bias")]
            eps = norm.arguments["eps"]
            self.folded_weights[weight] = nn.utils.fuse_conv_bn_weights(weight, bias, mean, variance, eps, *affine)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CONVOLUTIONS and len(args) > 2 and args[1] in self.folded_weights:
            output = func(args[0], *self.folded_weights[args[1]], *args[3:], **(kwargs or {}))
            self.folded_outputs.add(output)
            return output
        if func in (functional.batch_norm, torch.batch_norm) and args[0] in self.folded_outputs:
            self.folded_outputs.remove(args[0])
            return args[0]
        return func(*args, **(kwargs or {}))


def _get_tensor(op: Op, argument: str, state: Mapping[str, Tensor]) -> Any:
    return state[op.arguments[argument].name] if op.arguments[argument] else None
