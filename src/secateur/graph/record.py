"""Recording a tape."""

import os
import sys
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils.weak import WeakIdKeyDictionary

from secateur.core.batch import Batch
from secateur.core.batching import run_forward
from secateur.core.errors import ModelError, describe_error
from secateur.core.models import get_state
from secateur.core.nested import list_named_tensors, list_tensors
from secateur.graph.dispatch_mode import OpInterceptor
from secateur.graph.tape import Op, Tape, Value, flatten_items, get_storage_key, map_argument, name_arguments

type Rename = Callable[[str], str]
"""Maps a module's name to the one that it has in the dense model, where removing layers has renumbered it."""
_TORCH_DIRECTORY, _GRAPH_DIRECTORY = f"{Path(torch.__file__).parent}{os.sep}", str(Path(__file__).parent)
VALUE_READS = {"local_scalar_dense", "equal", "allclose"}
_FINITENESS_CHECKS = {"isfinite", "isnan", "isinf"}
_SHAPE_ONLY_OPS = {"new_zeros", "new_ones", "new_full", "new_empty", "zeros_like", "ones_like", "full_like"}
_DYNAMIC_SHAPE_OPS = {"torchvision::nms"}
_HINTS = {
    "cond": "Replace torch.cond with torch.where, which runs both branches",
    "flex_attention": "Use scaled_dot_product_attention instead: attn_implementation='sdpa' in transformers",
}
_DEFAULT_HINT = "Use tensor operations, or pass forward=lambda model, batch: ... that does not call it"


class _DataDependentBranch(BaseException):
    """Not an `Exception`, so that handlers in the model's code do not catch it."""


class _HigherOrderCall(BaseException):
    """The model called an operator that takes functions as arguments. `args[0]` is the error message."""


def _get_call_site() -> tuple[Hashable, str]:
    """Return the call stack up to the nearest frame outside PyTorch, and that frame's file and line."""
    call_stack = []
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code is not OpInterceptor.run_model.__code__:
        path = frame.f_code.co_filename
        if not path.startswith(_GRAPH_DIRECTORY):
            call_stack.append((id(frame.f_code), frame.f_lineno))
            if not path.startswith(_TORCH_DIRECTORY):
                is_model_code = not path.startswith(_GRAPH_DIRECTORY.removesuffix("graph") + "core")
                return tuple(call_stack), f"{Path(path).name}:{frame.f_lineno}" if is_model_code else ""
        frame = frame.f_back
    return tuple(call_stack), ""


class _Recorder(OpInterceptor):
    def __init__(self, dry_run: bool) -> None:
        super().__init__()
        self.dry_run = dry_run
        self.tape = Tape()
        self.scope: tuple[str, ...] = ()
        self.values = WeakIdKeyDictionary()
        # By storage key, since a write through a view changes its base. Masks and token ids are not activations.
        self.activation_flags: dict[int, bool] = {}

    def on_start(self, model: nn.Module, inputs: Any) -> None:
        for name, tensor in get_state(model).items():
            self.values[tensor] = Value(tuple(tensor.shape), tensor.dtype, name=name)
        for position, tensor in enumerate(list_tensors(inputs)):
            self.values[tensor] = Value(tuple(tensor.shape), tensor.dtype, position=position, from_input=True)
            is_mask = not tensor.is_floating_point() or bool(((tensor == 0) | (tensor == 1)).all())
            self.activation_flags[get_storage_key(tensor)] = not is_mask

    def get_value(self, tensor: Tensor) -> Value:
        if tensor not in self.values:
            self.values[tensor] = Value(tuple(tensor.shape), tensor.dtype, constant=tensor.clone())
            self.activation_flags[get_storage_key(tensor)] = False
        return self.values[tensor]

    def is_activation(self, tensor: Tensor) -> bool:
        return self.activation_flags.get(get_storage_key(tensor), False)

    def on_escape(self, tensor: Tensor) -> None:
        if tensor in self.values:
            self.tape.escapes.append((self.tape.ops[-1] if self.tape.ops else None, self.values[tensor]))
            if self.is_activation(tensor) and self.tape.dynamic_start is None:
                raise _DataDependentBranch(f"takes an activation out of PyTorch at {_get_call_site()[1]}")

    def on_higher_order_op(self, name: str) -> Any:
        module = f"'{self.scope[-1]}'" if any(self.scope) else "the model's forward"
        raise _HigherOrderCall(
            f"Cannot trace the model: {module} ({_get_call_site()[1]}) calls the higher-order operator {name}, "
            f"whose function arguments are not traced. {_HINTS.get(name, _DEFAULT_HINT)}."
        )

    def on_op(self, target: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names = list(name_arguments(target, (), {}))
        arguments = dict(zip(names, args, strict=False)) | kwargs
        recorded = {name: map_argument(item, Tensor, self.get_value) for name, item in arguments.items()}
        op = Op(len(self.tape.ops), target, recorded, self.scope, *_get_call_site())
        reads_activations = self._reads_activations(op, arguments)
        if reads_activations and self.tape.dynamic_start is None:
            if op.family in VALUE_READS:
                raise _DataDependentBranch(f"reads the value of an activation in {op.location}")
            if self._has_dynamic_shape(op, arguments):
                self.tape.dynamic_start = op.index
        result = _create_placeholder(op, arguments) if self.dry_run else None
        if result is None:
            result = target(*args, **kwargs)
        from_input = any(value.from_input for value in op.inputs)
        for tensor in flatten_items(result, Tensor):
            self.values[tensor] = Value(tuple(tensor.shape), tensor.dtype, op, from_input=from_input)
            op.outputs.append(self.values[tensor])
            is_length = op.family.endswith("_sequence") and not tensor.is_floating_point()
            self.activation_flags[get_storage_key(tensor)] = reads_activations and not is_length
        self.tape.ops.append(op)
        return result

    def _reads_activations(self, op: Op, arguments: dict[str, Any]) -> bool:
        if op.family in _FINITENESS_CHECKS or op.family in _SHAPE_ONLY_OPS:
            return False
        operands = list(flatten_items(list(arguments.values()), Tensor))
        if op.family == "type_as":
            operands = operands[:1]
        if any(self.is_activation(tensor) for tensor in operands):
            return True
        # An operator on token ids and a parameter, such as an embedding, produces activations.
        has_parameter = any(isinstance(tensor, nn.Parameter) for tensor in operands)
        return has_parameter and any(value.from_input for value in op.inputs)

    def _has_dynamic_shape(self, op: Op, arguments: dict[str, Any]) -> bool:
        if op.family == "index":
            masks = [index for index in flatten_items(arguments["indices"], Tensor) if index.dtype == torch.bool]
            return any(self.is_activation(mask) for mask in masks)
        return torch.Tag.dynamic_output_shape in op.target.tags or op.family in _DYNAMIC_SHAPE_OPS

    def push_scope(self, name: str, *_: Any) -> None:
        self.scope += (name,)

    def pop_scope(self, *_: Any) -> None:
        self.scope = self.scope[:-1]


def _create_placeholder(op: Op, arguments: dict[str, Any]) -> Tensor | None:
    if op.family == "linear" and arguments["weight"].ndim == 2:
        return arguments["input"].new_zeros(*arguments["input"].shape[:-1], len(arguments["weight"]))
    if op.family == "addmm":
        return arguments["mat1"].new_zeros(len(arguments["mat1"]), arguments["mat2"].shape[1])
    return None


def record_tape(
    model: nn.Module, batch: Batch, *, training: bool = False, dry_run: bool = False, rename: Rename = str
) -> Tape:
    """Run `model` on `batch` and record its operators. `dry_run` skips the arithmetic of linear layers."""
    recorder = _Recorder(dry_run)
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            push_scope = partial(recorder.push_scope, rename(name))
            hooks.enter_context(module.register_forward_pre_hook(push_scope, prepend=True))
            hooks.enter_context(module.register_forward_hook(recorder.pop_scope, always_call=True))
        try:
            outputs = recorder.run_model(model, batch, training)
        except _HigherOrderCall as call:
            raise ModelError(str(call)) from None
        except _DataDependentBranch as branch:
            raise ModelError(
                f"Cannot trace the model: it {branch}, so other inputs could take a path that the trace "
                "never saw. Write that line with tensor operations such as torch.where, or pass "
                "forward=lambda model, batch: ... that returns before that line."
            ) from None
        except Exception as error:
            run_forward(model, batch, training=training)  # raises an error about the batch if it also fails untraced
            location = recorder.tape.ops[-1].location if recorder.tape.ops else "the start of forward"
            raise ModelError(
                f"Cannot trace the model after {location}: {describe_error(error)}. Its forward must run under "
                "torch.inference_mode(); pass forward=lambda model, batch: ... to call a part that does."
            ) from error
    recorder.tape.outputs = [(key, recorder.get_value(tensor)) for key, tensor in list_named_tensors(outputs)]
    return recorder.tape
