"""Torch-Pruning and NVIDIA Model Optimizer's FastNAS, each with the settings to try on one model."""

import copy
import io
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from itertools import product
from unittest.mock import patch

import data
import torch
import torch_pruning as tp
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

from secateur.calibration.reader import BatchReader
from secateur.core.batching import take_leading_batches
from secateur.recovery.batchnorm import adapt_batchnorm
from secateur.tasks.registry import detect_task

_BISECTION_STEPS = 7
_IMPORTANCES = {"magnitude": tp.importance.GroupMagnitudeImportance, "Taylor": tp.importance.GroupTaylorImportance}
_TAYLOR_SAMPLES, _FASTNAS_SAMPLES = 128, 64
_FASTNAS_MACS = 2.6e11
"""The most that scoring one candidate may take. A large model has hundreds of them."""
_QUERIES = "q_lin", "q_proj", "query"
_KEYS_AND_VALUES = "k_lin", "v_lin", "k_proj", "v_proj", "key", "value"


@torch.no_grad()
def count_macs(model, batch):
    """By PyTorch's own counter, which sees attention only with the math backend."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        batch.run_model(model)
    return counter.get_total_flops() / 2


class TimedCache:
    """Caches results that several settings need. The time to compute each is charged to every setting."""

    def __init__(self):
        self.entries, self.saved_seconds = {}, 0

    def get_or_compute(self, key, compute):
        if key in self.entries:
            self.saved_seconds += self.entries[key][1]
        else:
            self.entries[key] = data.time_call(compute)
        return self.entries[key][0]


def _read_batches(model, raw_batches):
    return list(BatchReader(model).read_batches(raw_batches))


def _compute_loss(model, batch):
    return batch.task.compute_loss(batch.run_model(model), batch)


def _has_batchnorm(model):
    return any(isinstance(module, nn.BatchNorm2d) for module in model.modules())


def _copy_with_standard_layers(model):
    """Replaces GPT-2's `Conv1D` and timm's `BatchNormAct2d`, which the peers do not support."""
    model = copy.deepcopy(model)
    if hasattr(model, "config"):
        model.config.use_cache = False  # Torch-Pruning cannot trace the cache's concatenations
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear = nn.Linear(*module.weight.shape)
            linear.weight.data, linear.bias.data = module.weight.data.T.contiguous(), module.bias.data
            model.set_submodule(name, linear)
        elif isinstance(module, BatchNormAct2d):
            norm = nn.BatchNorm2d(module.num_features, module.eps).eval()
            norm.load_state_dict(module.state_dict())
            model.set_submodule(name, nn.Sequential(norm, module.act))
    return model


def _count_heads(model):
    """The number of heads in each projection of separate queries, keys and values."""
    head_counts = {}
    for attention in model.modules():
        if head_size := getattr(attention, "head_dim", None) or getattr(attention, "attention_head_size", None):
            for name, layer in attention.named_children():
                if name in _QUERIES + _KEYS_AND_VALUES:
                    head_counts[layer] = layer.out_features // head_size
    return head_counts


def _list_ignored_layers(model, scope, heads):
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv1d | nn.Conv2d)}
    *_, classifier = layers.values()
    if scope == "everything":
        return [classifier]
    if _has_batchnorm(model):
        # The last convolution of a block writes to the residual stream.
        blocks = {name.rpartition(".")[0]: m for name, m in layers.items() if ".se." not in name}
        return [classifier, *blocks.values()]
    width = model.config.hidden_size
    inner = [m for name, m in layers.items() if len(m.weight) > width and "attn" not in name]
    return [classifier, *(m for m in layers.values() if m not in inner and m not in heads)]


def _prune_at_ratio(dense, example, ratio, importance, allocation, scope):
    model = copy.deepcopy(dense)
    for parameter, dense_parameter in zip(model.parameters(), dense.parameters(), strict=True):
        parameter.grad = dense_parameter.grad
    heads = _count_heads(model) if scope == "heads and neurons" else {}
    tp.pruner.BasePruner(
        model,
        example,
        _IMPORTANCES[importance](),
        global_pruning=allocation == "isomorphic",
        isomorphic=allocation == "isomorphic" and not heads,  # heads are ranked separately, and fail with it
        pruning_ratio=ratio,
        ignored_layers=_list_ignored_layers(model, scope, heads),
        num_heads=heads,
        prune_num_heads=bool(heads),
        prune_head_dims=False,
        head_pruning_ratio=ratio if heads else 0.0,
        forward_fn=lambda model, batch: batch.select_output(batch.run_model(model)),
    ).step()
    for attention in model.modules():
        # Torch-Pruning leaves this attribute to its caller.
        if heads and hasattr(attention, "num_heads") and hasattr(attention, "q_proj"):
            attention.num_heads = attention.q_proj.out_features // attention.head_dim
    model.zero_grad()
    return model


def _copy_with_gradients(model, batches):
    model = _copy_with_standard_layers(model)
    for batch in take_leading_batches(batches, _TAYLOR_SAMPLES):
        _compute_loss(model, batch).backward()
    return model


def _run_torch_pruning(dense, raw_batches, budget, cache, importance, allocation, scope, count_cost):
    """Torch-Pruning takes a channel pruning ratio, so the ratio that meets `budget` is found by bisection."""
    batches = _read_batches(dense, raw_batches)
    example = batches[0].select_samples(slice(1))
    if importance == "Taylor":
        dense = cache.get_or_compute("gradients", partial(_copy_with_gradients, dense, batches))
    else:
        dense = _copy_with_standard_layers(dense)
    max_cost, low, high, model = budget * count_cost(dense, example), 0, 1, dense
    for _ in range(_BISECTION_STEPS):
        trial = _prune_at_ratio(dense, example, ratio := (low + high) / 2, importance, allocation, scope)
        low, high, model = (low, ratio, trial) if count_cost(trial, example) <= max_cost else (ratio, high, model)
    if _has_batchnorm(model):
        adapt_batchnorm(model, batches)
    return model


def list_torch_pruning_settings(model, count_cost=count_macs):
    scopes = ("everything", "inner widths") if _has_batchnorm(model) else ("heads and neurons", "neurons")
    for settings in product(_IMPORTANCES, ["uniform", "isomorphic"], scopes):
        yield ", ".join(settings), lambda *args, settings=settings: _run_torch_pruning(*args, *settings, count_cost)


class _PositionalWrapper(nn.Module):
    """FastNAS traces with plain tensors in and out, which a transformers model does not offer."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs):
        return detect_task(self.model).select_output(self.model(**dict(zip(self.names, inputs, strict=True)))).tensor


def _build_fastnas_config(model):
    from modelopt.torch.prune.fastnas import FastNASConfig

    config = FastNASConfig()
    if any(isinstance(m, nn.Conv2d) and m.out_channels < 32 for m in model.modules()):
        # Its default step of 32 channels leaves a narrow network nothing to choose from.
        config["nn.Conv2d"]["*"]["channel_divisor"] = config["nn.BatchNorm2d"]["*"]["feature_divisor"] = 8
    if not _has_batchnorm(model):
        config["nn.Linear"]["*"]["features_ratio"] = tuple(eighths / 8 for eighths in range(1, 9))
    return config


def _run_fastnas(model, raw_batches, budget, cache, score):
    from modelopt.torch.nas.patch import prep_for_eval
    from modelopt.torch.nas.utils import get_subnet_config, inference_flops
    from modelopt.torch.prune import prune

    model, batches = _copy_with_standard_layers(model), _read_batches(model, raw_batches)
    example = batches[0].select_samples(slice(1))
    dense_macs = count_macs(model, example)
    sample_count = min(_FASTNAS_SAMPLES, _FASTNAS_MACS // (dense_macs * (2 if _has_batchnorm(model) else 1)))
    adaptation_batches = take_leading_batches(batches, sample_count)
    scoring_batches = take_leading_batches(batches[::-1], sample_count)
    args, keywords = example.inputs
    traced = _PositionalWrapper(model, list(keywords)).eval() if keywords else model

    def run_adaptation(_):
        for batch in adaptation_batches:
            batch.run_model(model)

    @torch.no_grad()
    def compute_scores():
        prep_for_eval(traced, run_adaptation)  # by default, FastNAS adapts only if it was given 50 batches
        rows = (batch.task.align_labels(batch.run_model(model), batch)[:2] for batch in scoring_batches)
        pairs = [
            (-F.cross_entropy(scores, labels, reduction="none"), (scores.argmax(1) == labels).float())
            for scores, labels in rows
        ]
        means = (float(torch.cat(values).mean()) for values in zip(*pairs, strict=True))
        return dict(zip(["loss", "accuracy"], means, strict=True))

    config = {"score_func": lambda _: cache.get_or_compute(str(get_subnet_config(traced)), compute_scores)[score]}
    inputs = (tuple(keywords.values()),) if keywords else args
    # Its counter misses attention, so it is told how much to remove rather than what fraction to keep.
    limit = {"flops": inference_flops(traced, inputs, unit=1) - 2 * (1 - budget) * dense_macs}
    mode = [("fastnas", _build_fastnas_config(model))]
    with redirect_stdout(io.StringIO()):
        prune(traced, mode, limit, inputs, config | {"forward_loop": run_adaptation, "verbose": False})  # in place
    adapt_batchnorm(model.eval(), batches if _has_batchnorm(model) else [])
    return model


def list_fastnas_settings(_):
    # Imported here, a broken install stops the benchmark instead of counting as a failed setting. Only its
    # quantiser calls `torch.jit.script`, which PyTorch no longer has.
    with patch.object(torch.jit, "script", lambda function: function, create=True):
        import_module("modelopt.torch.prune")
    for score in "accuracy", "loss":
        yield f"scored by {score}", partial(_run_fastnas, score=score)
