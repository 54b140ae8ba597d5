"""The two operators, `secateur::block_linear` and `secateur::block_conv2d`, and their kernels."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from secateur.core.errors import SecateurError
from secateur.sparse.blocks import (
    CPU_DTYPES,
    HALF_DTYPES,
    INDEX_DTYPE,
    get_block_rows,
    has_gpu_kernel,
    split_into_blocks,
    unpack_blocks,
)


@cache
def _import_kernels(name: str) -> Any:
    """Numba and Triton are slow to import."""
    return import_module(f"secateur.sparse.{name}")


def _check_operands(
    x: Tensor, values: Tensor, columns: Tensor, offsets: Tensor, bias: Tensor | None, outputs: int
) -> None:
    """The kernels take raw pointers, so shapes, dtypes and devices are checked here. The kernels check the indices."""
    block_count, height, _ = values.shape
    dtype, device = x.dtype, x.device
    if values.dtype is not dtype or values.device != device:
        raise SecateurError(
            f"A block-sparse layer of {values.dtype} on {values.device} got an input of {dtype} on {device}."
        )
    if not (
        columns.dtype is offsets.dtype is INDEX_DTYPE
        and columns.device == offsets.device == device
        and columns.shape == (block_count,)
        and offsets.shape == (-(-outputs // height) + 1,)
        and (bias is None or (bias.dtype is dtype and bias.device == device and bias.shape == (outputs,)))
    ):
        raise SecateurError("A block-sparse layer's values, columns, offsets and bias have mismatched shapes or types.")


def _upcast_operands(
    x: Tensor, values: Tensor, columns: Tensor, offsets: Tensor, bias: Tensor | None
) -> tuple[Any, ...]:
    """The CPU kernels compute in float32, and upcast bfloat16 `values` themselves."""
    values = values.float() if values.dtype is torch.float16 else values
    return x.float(), values, columns, offsets, None if bias is None else bias.float()


def run_dense_linear(
    x: Tensor, values: Tensor, columns: Tensor, offsets: Tensor, bias: Tensor | None, outputs: int
) -> Tensor:
    return F.linear(x, unpack_blocks(values, columns, offsets, (outputs, x.shape[-1])), bias)


def run_linear(
    x: Tensor, values: Tensor, columns: Tensor, offsets: Tensor, bias: Tensor | None, outputs: int
) -> Tensor:
    """`F.linear` with a packed weight."""
    _check_operands(x, values, columns, offsets, bias, outputs)
    if x.is_cpu and x.dtype is torch.float32:
        return _import_kernels("cpu.launch").run_linear(x, values, columns, offsets, bias, outputs)
    if x.is_cpu and x.dtype in HALF_DTYPES:
        operands = _upcast_operands(x, values, columns, offsets, bias)
        return _import_kernels("cpu.launch").run_linear(*operands, outputs).to(x.dtype)
    if has_gpu_kernel(x.device, x.dtype, (values.shape[1], values.shape[2])):
        return _import_kernels("gpu").run_linear(x, values, columns, offsets, bias, outputs)
    return run_dense_linear(x, values, columns, offsets, bias, outputs).contiguous()


def _allocate_conv_output(x: Tensor, outputs: int, window: list[int], channels_last: bool) -> Tensor:
    kernel, stride, padding, dilation = _split_window(window)
    size = [
        (x.shape[2 + axis] + 2 * padding[axis] - dilation[axis] * (kernel[axis] - 1) - 1) // stride[axis] + 1
        for axis in (0, 1)
    ]
    if size[0] < 1 or size[1] < 1:
        raise SecateurError(f"An input of shape {tuple(x.shape)} is smaller than the convolution's kernel.")
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty((x.shape[0], outputs, *size), dtype=x.dtype, device=x.device, memory_format=memory_format)


def _split_window(window: list[int]) -> list[list[int]]:
    return [window[0:2], window[2:4], window[4:6], window[6:8]]


def _unpack_filters(
    x: Tensor, values: Tensor, columns: Tensor, offsets: Tensor, outputs: int, window: list[int]
) -> Tensor:
    matrix = unpack_blocks(values, columns, offsets, (outputs, x.shape[1] * window[0] * window[1]))
    return matrix.reshape(outputs, x.shape[1], window[0], window[1])


def _unfold_patches(x: Tensor, window: list[int]) -> Tensor:
    """(images, rows, columns, features), with the features in the order of `F.unfold`."""
    kernel, stride, padding, dilation = _split_window(window)
    x = F.pad(x, (padding[1], padding[1], padding[0], padding[0])) if any(padding) else x
    for axis in (0, 1):
        x = x.unfold(2 + axis, dilation[axis] * (kernel[axis] - 1) + 1, stride[axis])[..., :: dilation[axis]]
    return x.movedim(1, 3).flatten(3)


def run_dense_conv2d(
    x: Tensor, values: Tensor, columns: Tensor, offsets: Tensor, bias: Tensor | None, *settings: Any
) -> Tensor:
    outputs, window, _ = settings
    _, stride, padding, dilation = _split_window(window)
    return F.conv2d(x, _unpack_filters(x, values, columns, offsets, outputs, window), bias, stride, padding, dilation)


def run_conv2d(
    x: Tensor, values: Tensor, columns: Tensor, offsets: Tensor, bias: Tensor | None,
    outputs: int, window: list[int], channels_last: bool,
) -> Tensor:  # fmt: skip
    """`F.conv2d` with a packed weight. `window` is the kernel, stride, padding and dilation, in pairs."""
    _check_operands(x, values, columns, offsets, bias, outputs)
    y = _allocate_conv_output(x, outputs, window, channels_last)
    if x.is_cpu and x.dtype in CPU_DTYPES:
        y = y if y.dtype is torch.float32 else torch.empty_like(y, dtype=torch.float32)
        _import_kernels("cpu.launch").run_conv2d(*_upcast_operands(x, values, columns, offsets, bias), y, window)
        return y.to(x.dtype)
    if has_gpu_kernel(x.device, x.dtype, (values.shape[1], values.shape[2])):
        result = run_linear(_unfold_patches(x, window), values, columns, offsets, bias, outputs).movedim(3, 1)
    else:
        result = run_dense_conv2d(x, values, columns, offsets, bias, outputs, window, channels_last)
    return result if result.stride() == y.stride() else y.copy_(result)


block_linear = torch.library.custom_op("secateur::block_linear", run_linear, mutates_args=())
block_conv2d = torch.library.custom_op("secateur::block_conv2d", run_conv2d, mutates_args=())
block_linear.register_fake(lambda x, values, columns, offsets, bias, outputs: x.new_empty(*x.shape[:-1], outputs))
block_conv2d.register_fake(lambda x, values, columns, offsets, bias, *settings: _allocate_conv_output(x, *settings))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[5:]


def _gather_kept_blocks(gradient: Tensor, values: Tensor, columns: Tensor, offsets: Tensor) -> Tensor:
    """The kept blocks of a dense gradient. Their padding has zero gradient, so it stays zero in training."""
    return split_into_blocks(gradient, (values.shape[1], values.shape[2]))[get_block_rows(columns, offsets), columns]


def _compute_linear_gradients(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    x, values, columns, offsets = ctx.saved_tensors
    needs_grad, rows = ctx.needs_input_grad, grad_y.reshape(-1, grad_y.shape[-1])
    outputs, inputs = grad_y.shape[-1], x.shape[-1]
    grad_x = grad_y @ unpack_blocks(values, columns, offsets, (outputs, inputs)) if needs_grad[0] else None
    grad_values = None
    if needs_grad[1]:
        grad_values = _gather_kept_blocks(rows.T @ x.reshape(-1, inputs), values, columns, offsets)
    return grad_x, grad_values, None, None, rows.sum(0) if needs_grad[4] else None, None


def _compute_conv2d_gradients(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    x, values, columns, offsets = ctx.saved_tensors
    (outputs, window, _), needs_grad = ctx.settings, ctx.needs_input_grad
    filters = _unpack_filters(x, values, columns, offsets, outputs, window)
    output_mask = [needs_grad[0], needs_grad[1], needs_grad[4]]
    grad_x, grad_filters, grad_bias = torch.ops.aten.convolution_backward(
        grad_y, x, filters, [outputs], *_split_window(window)[1:], False, [0, 0], 1, output_mask
    )
    grad_values = _gather_kept_blocks(grad_filters.flatten(1), values, columns, offsets) if needs_grad[1] else None
    return grad_x, grad_values, None, None, grad_bias if needs_grad[4] else None, None, None, None


block_linear.register_autograd(_compute_linear_gradients, setup_context=_setup_context)
block_conv2d.register_autograd(_compute_conv2d_gradients, setup_context=_setup_context)


class Implementations(NamedTuple):
    """Equivalent functions: the kernel, the registered operator around it, and a dense fallback."""

    direct: Callable[..., Tensor]
    operator: Callable[..., Tensor]
    dense: Callable[..., Tensor]

    def select_implementation(self, x: Tensor, values: Tensor) -> Callable[..., Tensor]:
        # Custom operators have no forward-mode derivative, and under `torch.func.jvp` they give zeros.
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            return self.dense
        # Dispatch takes longer than a small product, and is needed only if the call is traced or intercepted.
        needs_dispatcher = (
            torch.compiler.is_compiling()
            or torch.is_grad_enabled()
            or type(x) is not Tensor
            or type(values) not in (torch.nn.Parameter, Tensor)
            or torch._C._len_torch_dispatch_stack()
            or torch._C._is_torch_function_mode_enabled()
            or torch._C._get_tracing_state()
            or torch.autograd.profiler._is_profiler_enabled
            or x.is_neg()
        )
        return self.operator if needs_dispatcher else self.direct


LINEAR = Implementations(run_linear, block_linear, run_dense_linear)
CONV2D = Implementations(run_conv2d, block_conv2d, run_dense_conv2d)
