"""Checks that share no logic with Secateur's graph: a zero-masked dense model, and PyTorch's FLOP counter."""

import copy
import math
import re

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from secateur.checkpoint.history import get_history
from secateur.core.models import copy_model
from secateur.core.nested import list_named_tensors, list_tensors

CACHE_KEYS = "keys", "values"
CROSS_CHANNEL_NORMS = re.compile("(layer|group|rms|response)norm|grn", re.IGNORECASE)


def call_with_batch(model, batch):
    if isinstance(batch, dict):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple) else model(batch)


def _restrict_norm_to_kept(norm, axis, pruned_norm):
    """Make the dense `norm` normalize only the channels in `axis.kept`, with the dense weights."""
    kept, narrow_norm = torch.tensor(axis.kept), copy.deepcopy(pruned_norm)
    for name, parameter in narrow_norm.named_parameters():
        parameter.data = norm.get_parameter(name).data.index_select(axis.dim, kept)
    channels_first = isinstance(norm, nn.GroupNorm) or "2d" in type(norm).__name__

    def forward(x):
        dim = 1 if channels_first or x.shape[-1] != axis.size else x.ndim - 1
        return torch.zeros_like(x).index_copy(dim, kept, narrow_norm(x.index_select(dim, kept)))

    norm.forward = forward
    norm.register_forward_hook(lambda *_: None)  # or a fused transformer layer would bypass it


def build_masked_dense(dense, pruned):
    """Return a copy of `dense` with every pruned slice of its parameters set to zero."""
    masked, cuts = copy_model(dense), get_history(pruned).tensors
    for name, module in masked.named_modules():
        module_cuts = [cuts[key] for key, _ in module.named_parameters(name, recurse=False) if key in cuts]
        if module_cuts and CROSS_CHANNEL_NORMS.search(type(module).__name__):
            _restrict_norm_to_kept(module, module_cuts[0][0], pruned.get_submodule(name))
    for name, parameter in masked.named_parameters():
        for axis in cuts.get(name, []):
            removed = torch.tensor(sorted(set(range(axis.size)) - set(axis.kept)))
            # A normalised weight cannot be zero throughout, so its direction is only made negligible.
            is_weight_direction = name.endswith(("original1", "weight_v"))
            parameter.data.index_fill_(axis.dim, removed, 1e-12 if is_weight_direction else 0)
    return masked.eval()


@torch.no_grad()
def assert_same_outputs(first, second, batch, tolerance=1e-4):
    actual_outputs, expected_outputs = (
        [
            t
            for key, t in list_named_tensors(call_with_batch(model, batch))
            if t.is_floating_point() and key not in CACHE_KEYS
        ]
        for model in (first.eval(), second.eval())
    )
    assert actual_outputs and len(actual_outputs) == len(expected_outputs)
    for a, b in zip(actual_outputs, expected_outputs, strict=True):
        torch.testing.assert_close(a, b, atol=tolerance * float(b.abs().max()), rtol=0)


def get_missing_formulas():
    """Return FLOP formulas for the operators that FlopCounterMode counts as zero."""

    def count_per_output(reduction_size):
        return lambda *shapes, out_shape, **_: 2 * math.prod(out_shape) * reduction_size(*shapes)

    aten = torch.ops.aten
    formulas = {
        aten._grouped_mm: count_per_output(lambda left, *_: left[-1]),
        aten.addbmm: count_per_output(lambda bias, left, *_: left[0] * left[2]),
        aten.addmv: count_per_output(lambda bias, matrix, vector: vector[0]),
        aten.conv_tbc: count_per_output(lambda source, weight, *_: weight[0] * weight[1]),
        **dict.fromkeys([aten.mv, aten.dot, aten.vdot], count_per_output(lambda left, right: right[0])),
    }
    if hasattr(torch.ops.torchvision, "deform_conv2d"):
        formulas[torch.ops.torchvision.deform_conv2d] = count_per_output(
            lambda source, weight, *_: math.prod(weight[1:])
        )
    return formulas


def count_macs(model, batch):
    """Count over all of `batch`. Fused kernels are disabled, since FlopCounterMode does not count them."""
    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(False, allow_tf32=None),
        FlopCounterMode(display=False, custom_mapping=get_missing_formulas()) as flops,
    ):
        call_with_batch(model.eval(), batch)
    return flops.get_total_flops() // 2


def count_params(model):
    return sum(parameter.numel() for parameter in model.parameters())


@torch.no_grad()
def compute_relative_error(model, dense, batch):
    output, dense_output = (
        list_tensors(call_with_batch(network.eval(), batch))[0].float() for network in (model, dense)
    )
    return float(F.mse_loss(output, dense_output) / dense_output.var())


@torch.no_grad()
def randomize_constants(model):
    """Randomize constant tensors, such as newly initialized norms, which would hide a wrong channel index."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.is_floating_point() and tensor.numel() > 1 and tensor.min() == tensor.max():
            positive = name.endswith("var") or tensor.min() > 0
            tensor.uniform_(0.5, 1.5) if positive else tensor.uniform_(-0.3, 0.3)
    return model.eval()
