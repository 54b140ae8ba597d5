"""A model's call on a batch, captured by torch.export as a function from tensors to tensors."""

import builtins
import inspect
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from keyword import iskeyword
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental import _config as fx_config
from torch.nn.attention import SDPBackend, sdpa_kernel

from secateur.core.batch import Batch, call_with_arguments
from secateur.core.models import get_forward_parameters, preserve_model_state
from secateur.core.nested import list_named_tensors, list_tensors, map_tensors
from secateur.export.rewrites import GuardFreeOperators
from secateur.export.shapes import Extent, Lengths, is_pixel_mask, resize_axis, resize_batch


def deduplicate_names(names: Iterable[str], reserved: Iterable[str] = ()) -> list[str]:
    """`names`, with a numeric suffix on each that repeats or is in `reserved`."""
    names = list(names)
    counts, seen = Counter([*names, *reserved]), Counter[str]()
    unique_names = []
    for name in names:
        unique_names.append(f"{name}_{seen[name]}" if counts[name] > 1 else name)
        seen[name] += 1
    return unique_names


def _make_identifier(key: str) -> str:
    name = re.sub(r"\W", "_", key, flags=re.ASCII)
    return f"input_{name}" if name[0].isdigit() or iskeyword(name) or name == "self" else name


def _list_tensor_names(model: nn.Module, batch: Batch) -> list[str]:
    inputs = batch.inputs
    if batch.forward is call_with_arguments:
        parameters = get_forward_parameters(model).values()
        positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        named_inputs = [{name: item} for name, item in zip(positional, inputs[0], strict=False)]
        inputs = [named_inputs, inputs[0][len(named_inputs) :], inputs[1]]
    return deduplicate_names(_make_identifier(key or "input") for key, _ in list_named_tensors(inputs))


def _tie_masks_to_images(tensors: Collection[Tensor], examples: Collection[Tensor]) -> None:
    """Give each pixel mask the size symbols of the first image that has its height and width in `examples`."""
    pairs = list(zip(tensors, examples, strict=True))
    for mask, example_mask in pairs:
        images = [image for image, example in pairs if image.ndim == 4 and example.shape[2:] == example_mask.shape[1:]]
        for dim in (-2, -1) if is_pixel_mask(mask) and images else ():
            if is_symbolic(images[0].shape[dim]):
                torch._check(mask.shape[dim] == images[0].shape[dim])


class ExportWrapper(nn.Module):
    """Takes and returns plain containers, so that a saved program needs none of the model's classes."""

    def __init__(self, model: nn.Module, batch: Batch, unused: Collection[str] = ()) -> None:
        super().__init__()
        self.model, self.batch, self.training = model, batch, False
        self.tensor_names = _list_tensor_names(model, batch)
        self.input_names = [name for name in self.tensor_names if name not in unused]
        is_default_call = batch.forward is call_with_arguments
        self.uses_keywords = not batch.inputs[0] if is_default_call else isinstance(batch.inputs, Mapping)
        # The checks that torch.export writes on shapes cannot refer to *args or **kwargs.
        forward: Any = partial(ExportWrapper.forward, self)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        forward.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in self.input_names])
        vars(self)["forward"] = forward

    def build_feeds(self, batch: Batch) -> dict[str, Tensor]:
        tensors = dict(zip(self.tensor_names, list_tensors(batch.copy_to_model(self.model).inputs), strict=True))
        return {name: tensors[name].contiguous() for name in self.input_names}

    def build_arguments(self, batch: Batch) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        feeds = self.build_feeds(batch)
        return ((), feeds) if self.uses_keywords else (tuple(feeds.values()), {})

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        feeds, names = dict(zip(self.input_names, args, strict=False)) | kwargs, iter(self.tensor_names)
        inputs = map_tensors(lambda tensor: feeds.get(next(names), tensor), self.batch.inputs)
        _tie_masks_to_images(list_tensors(inputs), list_tensors(self.batch.inputs))
        with GuardFreeOperators():
            outputs = self.batch.forward(self.model, inputs)
        if isinstance(outputs, Tensor):
            return outputs
        named_outputs = list_named_tensors(outputs)
        if isinstance(outputs, list | tuple):
            return tuple(tensor for _, tensor in named_outputs)
        keys = deduplicate_names(key for key, _ in named_outputs)
        return dict(zip(keys, (tensor for _, tensor in named_outputs), strict=True))


@dataclass(frozen=True, eq=False)
class Program:
    call: ExportWrapper
    exported: ExportedProgram
    lengths: Lengths
    """The extents that are dynamic, with the lengths that they were traced at."""

    @property
    def inputs(self) -> dict[str, torch.fx.Node]:
        nodes = {node.name: node for node in self.exported.graph.nodes}
        ordered = (nodes[str(name)] for name in self.exported.graph_signature.user_inputs)
        return dict(zip(self.call.input_names, ordered, strict=True))

    def resize_inputs(self, sizes: Mapping[tuple[str, int], int]) -> Batch:
        """The traced batch with other `sizes`, which are keyed by input name and dimension."""
        batch, names = resize_batch(self.call.batch, self.lengths), iter(self.call.tensor_names)

        def resize_input(tensor: Tensor) -> Tensor:
            name = next(names)
            for dim in range(tensor.ndim):
                if (name, dim) in sizes:
                    tensor = resize_axis(tensor, dim, sizes[name, dim])
            return tensor

        return replace(batch, inputs=map_tensors(resize_input, batch.inputs))


def use_math_attention() -> AbstractContextManager[None]:
    """Fused attention returns other strides, so a graph traced with it may contain an invalid `view`."""
    return sdpa_kernel(SDPBackend.MATH)


def trace_program(call: ExportWrapper, lengths: Lengths, batch: Batch | None = None) -> Program:
    """Trace `call` on its batch at `lengths`, or on `batch` if given. An axis of size 1 is static."""
    dynamic_dims = [
        [extent.dim % tensor.ndim for extent in lengths if extent.is_in(tensor)]
        for tensor in call.build_feeds(call.batch).values()
    ]
    exported = export_call(call, resize_batch(call.batch, lengths) if batch is None else batch, dynamic_dims)
    return Program(call, exported, lengths)


def export_call(call: ExportWrapper, batch: Batch, dynamic_dims: Sequence[Collection[int]]) -> ExportedProgram:
    """Trace `call` on `batch`. `dynamic_dims` has one entry per input."""
    args, kwargs = call.build_arguments(batch)
    shapes = ShapesCollection()
    for tensor, dims in zip(list_tensors([args, kwargs]), dynamic_dims, strict=True):
        shapes[tensor] = {dim: Dim.AUTO for dim in dims if tensor.shape[dim] > 1}
    with (
        preserve_model_state(call.model),
        torch.no_grad(),
        use_math_attention(),
        warnings.catch_warnings(action="ignore"),
        # By default a dynamic size is assumed to exceed 1, so a branch on size 1 would record no guard.
        fx_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
    ):
        return torch.export.export(call, args, kwargs, dynamic_shapes=shapes if any(dynamic_dims) else None)


@contextmanager
def _use_symbolic_len() -> Iterator[None]:
    """`len` can return only a plain integer, so `x.view(len(x), -1)` would fix the size of the batch."""
    builtin_len = builtins.len
    vars(builtins)["len"] = lambda item: item.shape[0] if isinstance(item, FakeTensor) else builtin_len(item)
    try:
        yield
    finally:
        vars(builtins)["len"] = builtin_len


@contextmanager
def use_symbolic_recurrence() -> Iterator[None]:
    """Trace recurrent layers as loops, as PyTorch's ONNX exporter does, instead of unrolling them."""
    from torch.export import _patches

    with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
        yield


def _find_static_extents(program: Program) -> set[Extent]:
    feeds = program.call.build_feeds(program.call.batch)
    return {
        extent
        for extent in program.lengths
        for name, node in program.inputs.items()
        if extent.is_in(feeds[name]) and not is_symbolic(node.meta["val"].shape[extent.dim])
    }


def capture_program(model: nn.Module, batch: Batch, lengths: Lengths) -> Program:
    """Trace with dynamic `lengths`. Those that the code fixes, as a Python loop does, stay as in `batch`."""
    program = trace_program(ExportWrapper(model, batch), lengths)
    if batch.forward is not call_with_arguments:  # a custom forward receives the entire batch, labels included
        unused = [name for name, node in program.inputs.items() if not node.users]
        program = trace_program(ExportWrapper(model, batch, unused), lengths) if unused else program
    if not _find_static_extents(program):
        return program
    with _use_symbolic_len():
        program = trace_program(program.call, lengths)
        dynamic = {extent: lengths[extent] for extent in sorted(lengths.keys() - _find_static_extents(program))}
        return program if dynamic == lengths else trace_program(program.call, dynamic)


def is_symbolic(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number
