"""Every documented option of `prune`, on timm, torchvision and transformers models."""

import copy
import inspect
from dataclasses import fields
from functools import cache
from itertools import product
from math import inf
from types import SimpleNamespace

import pytest
import timm
import torch
import transformers
from cli_fixtures import build_tokenizer
from oracles import call_with_batch, count_macs, count_params, randomize_constants
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune as torch_prune
from torchvision.models.mobilenetv2 import MobileNetV2

import secateur
from secateur import Blocks, Channels, Curve, Genetic, Minkowski, Threshold, Training
from secateur.export.timing import measure_interleaved

CLASS_COUNT, VOCABULARY_SIZE, BATCH_SIZE = 3, 24, 16
TRANSFORMER_CONFIG = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "initializer_range": 0.2,
}
MODEL_BUILDERS = {
    "timm": lambda: timm.models.VisionTransformer(
        img_size=16, patch_size=8, embed_dim=32, depth=1, num_heads=4, num_classes=CLASS_COUNT
    ),
    "torchvision": lambda: MobileNetV2(CLASS_COUNT, 0.5, [[2, 32, 1, 2]]),
    "classifier": lambda: transformers.BertForSequenceClassification(
        transformers.BertConfig(**TRANSFORMER_CONFIG, max_position_embeddings=16, num_labels=CLASS_COUNT)
    ),
    "causal_lm": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**TRANSFORMER_CONFIG, num_key_value_heads=2)
    ),
}
KEPT_MODULES = {
    "timm": "blocks.0.attn.qkv",
    "torchvision": "features.0.0",
    "classifier": "bert.pooler.dense",
    "causal_lm": "model.layers.0.self_attn.q_proj",
}


def get_logits(outputs):
    return getattr(outputs, "logits", outputs)


def compute_loss(outputs, labels):
    logits = get_logits(outputs)
    if logits.ndim == 3:
        logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return functional.cross_entropy(logits, labels)


def compute_score(outputs, labels):
    return -compute_loss(outputs, labels).item()


def call_model(model, batch):
    return call_with_batch(model, batch[0])


def count_bytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@cache
@torch.no_grad()
def build_workload(model_name):
    """A model, and batches of (inputs, labels). A classifier's labels are its own predictions."""
    torch.manual_seed(0)
    model, batches = randomize_constants(MODEL_BUILDERS[model_name]()), []
    for _ in range(6):
        inputs = torch.randn(BATCH_SIZE, 3, 16, 16)
        if isinstance(model, transformers.PreTrainedModel):
            token_ids = torch.randint(1, VOCABULARY_SIZE, (BATCH_SIZE, 6))
            inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
        predictions = get_logits(call_with_batch(model, inputs)).argmax(-1)
        batches.append((inputs, inputs["input_ids"] if model_name == "causal_lm" else predictions))
    return SimpleNamespace(model=model, data=batches[:2], val_data=batches[2:])


def create_masks(model):
    layers = {name: module for name, module in model.named_modules() if type(module) in (nn.Linear, nn.Conv2d)}
    return {name: torch.rand_like(layer.weight) > 0.5 for name, layer in layers.items()}


def create_genetic(**settings):
    sizes = {"population": 3, "survivors": 2, "offspring": 1, "generations": 1}
    return Genetic(**sizes, adapt_samples=16, score_samples=16, **settings)


BLOCKS = {"sizes": [(4, 1), (4, 4)], "survivors": 1, "offspring": 1, "generations": 1}
BUDGETS = "max_macs", "max_params", "max_bytes", "min_speedup", "max_latency_ms", "max_drop"
FROM_FIXTURE = object()
"""Marks a value that depends on the model or on the test's directory: see `resolve_options`."""

# Options that do not interact share a case. A case without a budget gets max_macs=0.7.
CASES = {
    "size_budgets": {"max_macs": 0.8, "max_params": 0.8, "max_bytes": 0.7, "test_data": FROM_FIXTURE},
    "general": {
        "max_params": 0.9,
        "samples": 32,
        "preprocessor": build_tokenizer(),
        "seed": 1,
        "device": "cpu",
        "distributed": False,
        "progress": False,
        "keep": FROM_FIXTURE,
        "importance": Minkowski("activation", 3),
        "search": "auto",
        "metric": "relative error",
        "test_data": FROM_FIXTURE,
    },
    "speed": {
        "min_speedup": 1.2,
        "max_latency_ms": 1000,
        "runtime": "torch",
        "importance": Minkowski("gradient", 1),
        "search": "uniform",
    },
    "profile": {
        "min_speedup": {"prefill": 1.2},
        "runtime": FROM_FIXTURE,
        "importance": Minkowski("fisher", inf),
        "recover": "none",
    },
    "onnxruntime": {
        "runtime": "onnxruntime",
        "quantize": "int8",
        "importance": Minkowski(lambda name, weight: weight.square()),
        "recover": "none",
    },
    "max_drop": {
        "max_drop": 0.5,
        "forward": call_model,
        "metric": compute_score,
        "val_data": FROM_FIXTURE,
        "importance": Minkowski("taylor", 2),
        "search": "threshold",
    },
    "align": {
        "structure": Channels(align=4),
        "importance": FROM_FIXTURE,
        "recover": "bn",
        "metric": "accuracy",
        "val_data": FROM_FIXTURE,
    },
    "stock_config": {"structure": Channels(stock_config=True), "metric": "perplexity", "val_data": FROM_FIXTURE},
    "blocks": {"structure": Blocks(**BLOCKS, max_area=16, max_latency=0.9), "max_params": 0.8, "epochs": 1},
    "mixed": {
        "structure": (Channels(), Blocks(**BLOCKS)),
        "max_bytes": 0.7,
        "importance": Minkowski("magnitude"),
        "recover": "none",
    },
    "threshold_value": {"search": Threshold(0), "importance": Minkowski("mask", 0), "max_params": 1.0},
    "genetic": {
        "search": create_genetic(mutation=0.2, random_start=True, fitness=compute_score, adapt_steps=1),
        "val_data": FROM_FIXTURE,
        "workdir": FROM_FIXTURE,
    },
    "fitness_selection": {"search": create_genetic(fitness="select", reference_lists=3, reference_epochs=0.25)},
    "training": {"epochs": 1, "val_data": FROM_FIXTURE, "metric": compute_score, "workdir": FROM_FIXTURE}
    | {"training": Training(learning_rate=0.001, augment=False, train_mode=True, mixed_precision=False)},
    "curve": {
        "search": Curve(max_epochs=1, interval=0.5, window=2, tolerance=0.5),
        "epochs": 1,
        "training": Training(
            outputs=0,
            features=0,
            task=1,
            sparsity=True,
            loss=compute_loss,
            optimizer=lambda parameters: torch.optim.SGD(parameters, 1e-3),
        ),
    },
}
SLOW_PAIRS = set(product(["onnxruntime"], ["timm", "classifier", "causal_lm"]))


def resolve_options(case_name, model_name, directory):
    workload, options = build_workload(model_name), CASES[case_name]
    if options.get("runtime") is FROM_FIXTURE:
        secateur.profile(workload.model, workload.data, directory / "table.json")
    values = {
        "val_data": workload.val_data,
        "test_data": workload.val_data,
        "keep": KEPT_MODULES[model_name],
        "workdir": directory / "work",
        "runtime": directory / "table.json",
        "importance": Minkowski(create_masks(workload.model), 0),
    }
    options = {name: values[name] if value is FROM_FIXTURE else value for name, value in options.items()}
    return options if options.keys() & BUDGETS else options | {"max_macs": 0.7}


def mask_output_channels(model):
    for name in create_masks(model):
        if len((layer := model.get_submodule(name)).weight) >= 32:
            mask = torch.ones_like(layer.weight)
            mask[::2] = 0
            torch_prune.custom_from_mask(layer, "weight", mask)


def compute_mean_score(model, batches):
    return sum(compute_score(call_with_batch(model, inputs), labels) for inputs, labels in batches) / len(batches)


@pytest.mark.parametrize(
    ("case_name", "model_name"),
    # Each ONNX conversion takes seconds, and test_int8.py quantises transformers.
    [pair for pair in product(CASES, MODEL_BUILDERS) if pair not in SLOW_PAIRS],
)
def test_option_meets_its_budget(case_name, model_name, simulated_clock, monkeypatch, tmp_path):
    workload, options = build_workload(model_name), resolve_options(case_name, model_name, tmp_path)
    model, inputs = copy.deepcopy(workload.model), workload.val_data[0][0]
    if case_name == "threshold_value":
        mask_output_channels(model)
    if case_name == "onnxruntime":  # a session does not report simulated time
        monkeypatch.setattr("secateur.cost.workload.measure_interleaved", measure_interleaved)
    if case_name == "stock_config" and not isinstance(model, transformers.PreTrainedModel):
        with pytest.raises(secateur.SecateurError, match="stock_config"):
            secateur.prune(model, workload.data, **options)
        return
    expected_state, expected_logits = copy.deepcopy(model.state_dict()), get_logits(call_with_batch(model, inputs))

    result = secateur.prune(model, workload.data, **options)

    torch.testing.assert_close(model.state_dict(), expected_state, rtol=0, atol=0)
    assert torch.equal(get_logits(call_with_batch(model, inputs)), expected_logits)
    pruned, logits = result.model, get_logits(call_with_batch(result.model, inputs))
    assert type(pruned) is type(model) and not pruned.training
    assert logits.shape == expected_logits.shape and logits.isfinite().all()
    assert count_params(pruned) < count_params(model)
    counters = {
        "max_macs": lambda network: count_macs(network, inputs),
        "max_params": count_params,
        "max_bytes": count_bytes,
    }
    for budget in counters.keys() & options.keys():
        assert counters[budget](pruned) <= options[budget] * counters[budget](model)
    if "min_speedup" in options:
        dense_ms, pruned_ms = (simulated_clock.measure_ms(network, inputs) for network in (model, pruned))
        assert dense_ms >= 1.2 * pruned_ms
    if options.get("metric") is compute_score:
        dense_score, score = (compute_mean_score(network, workload.val_data) for network in (model, pruned))
        reported = result.report.after
        assert (reported.val_score or reported.test_score) == pytest.approx(score, abs=1e-4)
        assert dense_score - score <= options.get("max_drop", inf)
    if "keep" in options:
        assert len({network.get_submodule(options["keep"]).weight.shape for network in (model, pruned)}) == 1


def test_the_matrix_covers_every_option():
    """A setting of a class counts as covered if some case gives it a value other than its default."""
    keywords = {name for options in CASES.values() for name in options}
    assert keywords == inspect.signature(secateur.prune).parameters.keys() - {"model", "data"}
    values = [value for options in CASES.values() for value in options.values()]
    for settings_class in Blocks, Channels, Curve, Genetic, Training:
        instances = [value for value in values if isinstance(value, settings_class)]
        for field in fields(settings_class):
            assert any(getattr(instance, field.name) != field.default for instance in instances), field.name
