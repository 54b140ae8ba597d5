"""Block-sparse replacements for linear layers and convolutions, and conversion back to dense layers."""

import copy
import inspect
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secateur.core.errors import CheckpointError, ModelError, SecateurError, check_count
from secateur.core.models import copy_model
from secateur.sparse import ops
from secateur.sparse.blocks import (
    DTYPES,
    MAX_BLOCK_SIZE,
    Block,
    Shape,
    check_packed,
    get_block_rows,
    get_grid_shape,
    pack_blocks,
    unpack_blocks,
)
from secateur.sparse.weight import LazyWeight

_PACKED_TENSORS = ("values", "columns", "offsets")
_ADDED_ATTRIBUTES = (*_PACKED_TENSORS, "block", "shape", "origin", "weight_shape")


def _copy_module_state(target: nn.Module, source: nn.Module, exclude: tuple[str, ...]) -> None:
    """Give `target` the attributes, hooks and mode of `source`, with its own copies of the tensors."""
    attributes = vars(target)
    for name, value in vars(source).items():
        if name not in exclude:
            attributes[name] = copy.copy(value) if isinstance(value, dict | set | list) else value
    for registry in ("_parameters", "_buffers", "_modules"):
        members = {name: item for name, item in attributes[registry].items() if name not in exclude}
        attributes[registry] = copy.deepcopy(members)
    attributes.pop("_compiled_call_impl", None)


class BlockSparse(nn.Module):
    """A layer whose weight is stored as blocks. `values` is trainable, and the sparsity pattern is fixed."""

    values: nn.Parameter
    columns: Tensor
    offsets: Tensor
    bias: nn.Parameter | None

    def __init__(self, module: nn.Module, block: Block, values: Tensor, columns: Tensor, offsets: Tensor) -> None:
        super().__init__()
        _copy_module_state(self, module, exclude=("weight",))
        weight = module.get_parameter("weight")
        outputs, inputs = self.view_as_matrix(weight).shape
        self.block = block
        self.shape: Shape = (outputs, inputs)
        self.origin, self.weight_shape = type(module), tuple(weight.shape)
        self.values = nn.Parameter(values, weight.requires_grad)
        self.register_buffer("columns", columns)
        self.register_buffer("offsets", offsets)

    @staticmethod
    def view_as_matrix(weight: Tensor) -> Tensor:
        return weight.flatten(1)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # Fall back to attributes of the original class, such as a subclass's own methods.
            if name.startswith("_") or not hasattr(vars(self).get("origin"), name):
                raise
            attribute = inspect.getattr_static(self.origin, name)
            return attribute.__get__(self, self.origin) if hasattr(attribute, "__get__") else attribute

    def _unpack_weight(self) -> Tensor:
        return unpack_blocks(self.values, self.columns, self.offsets, self.shape).reshape(self.weight_shape)

    @property
    def weight(self) -> Tensor:
        """The dense layer's weight, read-only, and computed from `values` whenever its entries are used."""
        if torch.compiler.is_compiling():
            return self._unpack_weight()
        weight = LazyWeight(self._unpack_weight, self.weight_shape, self.values)
        weight.linear = self._run_linear if type(self) is BlockSparseLinear else None
        return weight

    def mask(self) -> Tensor:
        """A boolean tensor of shape (block rows, block columns), which is True for the kept blocks."""
        mask = self.columns.new_zeros(get_grid_shape(self.shape, self.block), dtype=torch.bool)
        mask[get_block_rows(self.columns, self.offsets), self.columns] = True
        return mask

    def to_dense(self) -> nn.Module:
        """A layer of the original class, with zeros in place of the pruned blocks."""
        module = self.origin.__new__(self.origin)
        _copy_module_state(module, self, exclude=_ADDED_ATTRIBUTES)
        weight = self._unpack_weight().detach().clone(memory_format=torch.contiguous_format)
        module._parameters = {"weight": nn.Parameter(weight, self.values.requires_grad)} | module._parameters
        return module

    def extra_repr(self) -> str:
        row_count, column_count = get_grid_shape(self.shape, self.block)
        return f"shape={self.shape}, block={self.block}, kept={len(self.values)} of {row_count * column_count}"

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        tensors = (state_dict.get(prefix + name, getattr(self, name)) for name in _PACKED_TENSORS)
        check_packed(self.shape, self.block, *tensors)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _get_parameter(self, name: str) -> Any:
        # `nn.Module.__getattr__` would take a large fraction of the time of a small matrix product.
        return self._parameters[name] if name in self._parameters else getattr(self, name)

    def _run_operator(self, implementations: ops.Implementations, x: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
        values, buffers = self._get_parameter("values"), self._buffers
        if torch._C._is_any_autocast_enabled():
            x, values, bias = _apply_autocast(x), _apply_autocast(values), _apply_autocast(bias)
        run = implementations.select_implementation(x, values)
        return run(x, values, buffers["columns"], buffers["offsets"], bias, self.shape[0], *args)


def _apply_autocast(tensor: Any) -> Any:
    if tensor is None or not tensor.is_floating_point() or tensor.dtype is torch.float64:
        return tensor
    device = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor


class BlockSparseLinear(BlockSparse):
    def forward(self, input: Tensor) -> Tensor:
        return self._run_linear(input, self._get_parameter("bias"))

    def _run_linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.is_nested:  # nn.TransformerEncoder passes nested tensors, as it does not detect sparse layers.
            outputs = [self._run_linear(sample, bias) for sample in x.unbind()]
            return torch.nested.as_nested_tensor(outputs, layout=x.layout)
        if x.shape[-1] != self.shape[1]:
            raise SecateurError(f"A layer with {self.shape[1]} inputs got a shape of {tuple(x.shape)}.")
        return self._run_operator(ops.LINEAR, x, bias)


class BlockSparseTransposed(BlockSparseLinear):
    """For GPT-2's `Conv1D`: a linear layer whose weight is (inputs, outputs)."""

    @staticmethod
    def view_as_matrix(weight: Tensor) -> Tensor:
        return weight.T

    def _unpack_weight(self) -> Tensor:
        return unpack_blocks(self.values, self.columns, self.offsets, self.shape).T.contiguous()


class BlockSparseConv(BlockSparse):
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...] | str
    padding_mode: str
    _reversed_padding_repeated_twice: list[int]

    def forward(self, input: Tensor) -> Tensor:
        _, channels, *kernel = self.weight_shape
        spatial_ndim, padding = len(kernel), self.padding
        if input.dim() - spatial_ndim not in (1, 2) or input.shape[-spatial_ndim - 1] != channels:
            raise SecateurError(f"A convolution of {channels} channels got a shape of {tuple(input.shape)}.")
        is_batched = input.dim() - spatial_ndim == 2
        x = input if is_batched else input[None]
        channels_last = spatial_ndim == 2 and x.stride(1) < x.stride(3) <= x.stride(2) <= x.stride(0)
        if self.padding_mode != "zeros" or isinstance(padding, str):
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x, padding = F.pad(x, self._reversed_padding_repeated_twice, mode), (0,) * spatial_ndim
        if spatial_ndim == 2:
            window = [*kernel, *self.stride, *padding, *self.dilation]
        else:
            x, window = x[:, :, None], [1, *kernel, 1, *self.stride, 0, *padding, 1, *self.dilation]
        y = self._run_operator(ops.CONV2D, x, self._get_parameter("bias"), window, channels_last)
        y = y if spatial_ndim == 2 else y[:, :, 0]
        return y if is_batched else y[0]


def _find_sparse_class(module: nn.Module) -> type[BlockSparse] | None:
    weight = module._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.dtype not in DTYPES or not weight.numel():
        return None
    if any(hasattr(module, name) for name in _ADDED_ATTRIBUTES) or getattr(module, "groups", 1) != 1:
        return None
    # A model can hold a Conv1D only if its module has been imported.
    conv1d_class = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    sparse_classes: dict[Any, type[BlockSparse]] = {
        nn.Linear: BlockSparseLinear,
        conv1d_class: BlockSparseTransposed,
        nn.Conv1d: BlockSparseConv,
        nn.Conv2d: BlockSparseConv,
    }
    for depth, base in enumerate(type(module).__mro__):
        if base in sparse_classes:
            overrides = set(vars(module)).union(*map(vars, type(module).__mro__[:depth]))
            return None if overrides & {"forward", "_conv_forward", "__call__"} else sparse_classes[base]
    return None


def get_weight_matrix(module: nn.Module) -> Tensor | None:
    """The weight as (outputs, inputs), if the module can be replaced. It is detached, and may be a view."""
    sparse_class = _find_sparse_class(module)
    return sparse_class.view_as_matrix(module.get_parameter("weight").detach()) if sparse_class else None


def _validate_replacement(module: nn.Module, block: Block) -> tuple[type[BlockSparse], Tensor, Block]:
    sparse_class = _find_sparse_class(module)
    if sparse_class is None:
        raise ModelError(f"This {type(module).__name__} cannot be replaced by a block-sparse layer.")
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise SecateurError(f"block={block!r} must be a pair: (outputs, inputs).")
    for size in block:
        check_count("A block's size", size)
        if size > MAX_BLOCK_SIZE:
            raise SecateurError(f"block={block!r} is too large: neither dimension may exceed {MAX_BLOCK_SIZE}.")
    matrix = sparse_class.view_as_matrix(module.get_parameter("weight").detach())
    return sparse_class, matrix, (int(block[0]), int(block[1]))


def sparsify_layer(module: nn.Module, block: Block, mask: Tensor) -> BlockSparse:
    """A replacement that keeps the blocks set in `mask`, and shares no tensor with the module."""
    sparse_class, matrix, block = _validate_replacement(module, block)
    grid_shape = get_grid_shape((matrix.shape[0], matrix.shape[1]), block)
    if mask.dtype is not torch.bool or mask.shape != grid_shape:
        raise SecateurError(f"The mask must be bool of shape {grid_shape}, not {mask.dtype} of {tuple(mask.shape)}.")
    return sparse_class(module, block, *pack_blocks(matrix, block, mask.to(matrix.device)))


def build_from_packed(module: nn.Module, block: Block, values: Tensor, columns: Tensor, offsets: Tensor) -> BlockSparse:
    """A replacement that holds these untrusted tensors, not copies. Only the weight's shape is used."""
    try:
        sparse_class, matrix, block = _validate_replacement(module, block)
    except SecateurError as error:
        raise CheckpointError(str(error)) from error
    check_packed((matrix.shape[0], matrix.shape[1]), block, values, columns, offsets)
    indices = (tensor.to(values.device).contiguous() for tensor in (columns, offsets))
    return sparse_class(module, block, values.detach().contiguous(), *indices)


def densify[Model: nn.Module](model: Model) -> Model:
    """Return a copy of `model` in which each block-sparse layer is dense, with zeros for its pruned blocks.

    Args:
        model: Any module, which is not changed.
    """
    model = copy_model(model)
    for layer in model.modules():
        if isinstance(layer, BlockSparse):
            # Mutated in place, so that every reference to `layer` stays valid, wherever it is stored.
            dense: Any = layer.to_dense()
            dense._parameters |= {name: parameter for name, parameter in layer._parameters.items() if name != "values"}
            layer.__class__, layer.__dict__ = type(dense), vars(dense)
    return model
