"""Replaying a tape under autograd, even if the model modifies activations in place."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from secateur.graph.interpreter import TapeInterpreter
from secateur.graph.rules.recurrent import make_differentiable
from secateur.graph.tape import Op, Tape, get_storage_key

_MULTI_OUTPUT_VIEWS = "split", "split_with_sizes", "unbind"
_CONTIGUOUS_GRADIENT_OPS = "conv_tbc", "grouped_mm"


class DifferentiableInterpreter(TapeInterpreter):
    """A tensor that autograd has saved is copied just before an in-place operator overwrites its storage."""

    def __init__(self, tape: Tape, state: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> None:
        super().__init__(tape, state, inputs)
        self._saved_tensors: defaultdict[int, list[list[Tensor]]] = defaultdict(list)
        """By storage key, the one-element lists that autograd holds in place of its saved tensors."""

    def _is_mutated_later(self, op: Op) -> bool:
        return self.tape.last_writes.get(self.tape.get_base(op.inputs[0]), -1) > op.index

    def execute_op(self, op: Op, arguments: dict[str, Any]) -> Any:
        if op.family in _MULTI_OUTPUT_VIEWS and self._is_mutated_later(op):
            return _slice_separately(op, arguments["self"])
        mutated_keys = {get_storage_key(self[value]) for value in op.mutated_inputs}
        for key in mutated_keys:
            for reference in self._saved_tensors.pop(key, []):
                reference[0] = reference[0].clone()

        def save_tensor(tensor: Tensor) -> list[Tensor]:
            key, reference = get_storage_key(tensor), [tensor.detach()]
            if key in mutated_keys and len(op.inputs) > 1:  # as in x.mul_(x)
                return [reference[0].clone()]
            self._saved_tensors[key].append(reference)
            return reference

        with saved_tensors_hooks(save_tensor, itemgetter(0)):
            result = op.call(**make_differentiable(op, arguments))
        if op.family in _CONTIGUOUS_GRADIENT_OPS and result.requires_grad:
            result.register_hook(Tensor.contiguous)
        return result

    def run_to_end(self) -> list[tuple[str, Tensor]]:
        results = super().run_to_end()
        self._saved_tensors.clear()  # so that the backward pass frees each tensor after its use
        return results


def _slice_separately(op: Op, source: Tensor) -> list[Tensor]:
    """Return the views one by one, since autograd forbids writes to views that one operator returned."""
    dim = op.arguments["dim"]
    if op.family == "unbind":
        return [source.select(dim, index) for index in range(len(op.outputs))]
    sizes = [value.shape[dim] for value in op.outputs]
    return [source.narrow(dim, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]
