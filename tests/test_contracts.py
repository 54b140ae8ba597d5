"""One contract for each extension point, which every implementation must meet."""

import copy
import json
from functools import partial

import pytest
import torch
from nets import Net, build_conv_block, build_head, make_images
from oracles import assert_same_outputs, count_macs, randomize_constants
from scipy.stats import spearmanr
from tiny_models import TINY, make_text_batch
from torch import nn
from torch.nn import functional

import secateur
from secateur.calibration.reader import BatchReader
from secateur.checkpoint.assembly import TRANSFORMS
from secateur.config import parse_config
from secateur.core.batching import run_forward
from secateur.evaluation.confidence import compute_drop_interval
from secateur.evaluation.scoring import score_models
from secateur.pipeline.isolation import isolate_global_state
from secateur.pipeline.stages import build_context
from secateur.structures.branches import BranchPruner
from secateur.structures.channels import ChannelPruner
from secateur.structures.registry import PRUNERS
from secateur.targets.pytorch import ModuleArtifact
from secateur.targets.registry import TARGETS
from secateur.tasks.registry import TASKS, detect_task


def build_residual_mlp():
    """The second branch has a negligible output, so dropping it costs little accuracy."""
    branches = [nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)) for _ in range(2)]
    branches[1][2].weight.data *= 1e-3

    def run_model(model, inputs):
        hidden = model.stem(inputs)
        hidden = hidden + model.first(hidden)
        return model.head(hidden + model.second(hidden))

    return Net(run_model, stem=nn.Linear(16, 32), first=branches[0], second=branches[1], head=nn.Linear(32, 4))


@pytest.mark.parametrize(
    "name", ["torch", "onnxruntime", "profiled"]
)  # test_llama_cpp.py covers the target of language models
def test_a_target_times_and_reproduces_a_model(name, tmp_path, monkeypatch):
    monkeypatch.setenv("SECATEUR_CACHE", str(tmp_path))
    if name == "profiled":
        TARGETS["torch"].open_latency_table(torch.device("cpu"), torch.float32).save_used_entries(
            name := tmp_path / "table.json"
        )
    model = Net(
        lambda m, x: {"logits": m.body(x)},
        body=randomize_constants(nn.Sequential(build_conv_block(3, 8), build_head(8))),
    ).eval()
    batches = [make_images(5), make_images(2), make_images(3, 12)]
    context = build_context(model, batches[:1], parse_config(runtime=name), reads_one_batch=True)
    builder, target, first_batch = context.builder, context.config.target, context.calibration.first_batch
    assert builder.unpruned is builder.original and (builder.original.file is None) == target.is_eager
    for batch in batches:
        actual = builder.original.run_batch(BatchReader(model).convert_batch(batch))
        torch.testing.assert_close(actual, model(batch), atol=1e-4, rtol=1e-4)
    for artifact in builder.original, builder.build_draft(model, first_batch):
        with artifact.prepare_call(first_batch, False) as call:
            assert call() is not None
    table = target.open_latency_table(torch.device("cpu"), torch.float32)
    assert (table.machine.runtime, table.is_local) == (target.name, name in TARGETS)


def test_scores_come_from_the_target(monkeypatch):
    model, inputs = build_residual_mlp(), torch.randn(64, 16)
    monkeypatch.setattr(ModuleArtifact, "run_batch", lambda _, batch, data_name="": torch.eye(4)[[0] * len(batch)])
    report = secateur.prune(model, [inputs], max_macs=0.5, test_data=[(inputs, torch.arange(64) % 4)]).report
    assert report.before.test_score == report.after.test_score == 0.25


def make_task_case(task):
    """A model of `task`, a batch, and the loss as the model's own library computes it."""
    if task is detect_task(model := TINY["llama"][0]()):
        raw = make_text_batch()
        return model, raw, model(**raw, labels=raw["input_ids"]).loss
    raw = make_text_batch() | {"labels": torch.arange(16) % 2}
    return (model := TINY["bert"][0]()), raw, model(**raw).loss


@pytest.mark.parametrize("task", TASKS, ids=lambda task: type(task).__name__)
def test_a_task_selects_outputs_and_scores_them(task):
    model, raw, expected_loss = make_task_case(task)
    batch = BatchReader(model).convert_batch(raw)
    outputs = run_forward(model, batch)
    assert batch.task is task and task.matches_model(model)
    assert task.select_output(outputs).tensor is outputs.logits and task.select_output(outputs).is_logits
    torch.testing.assert_close(task.compute_loss(outputs, batch), expected_loss)
    logits, labels, sample_indices = task.align_labels(outputs, batch)
    torch.testing.assert_close(functional.cross_entropy(logits, labels), expected_loss)
    assert sample_indices.unique().tolist() == list(range(len(batch)))
    assert (task.get_prompt(batch) is not None) == model.can_generate()
    halves = [batch.select_samples(slice(5)), batch.select_samples(slice(5, None))]
    unsplit, split = (score_models([partial(run_forward, model)], part, "data")[0] for part in ([batch], halves))
    assert unsplit.metric.name == task.create_metric(batch).name and unsplit.value == pytest.approx(split.value)


def test_a_metric_may_be_corpus_level():
    class RankCorrelation:
        name, higher_is_better, needs_dense_outputs, is_bounded = "spearman", True, False, False

        def collect_statistics(self, outputs, dense_outputs, batch):
            return torch.stack([outputs[:, 0], batch.labels, torch.ones(len(batch))], 1).double()

        def compute_value(self, statistics):
            return spearmanr(statistics[:, 0], statistics[:, 1]).statistic

    inputs = torch.randn(60, 2)
    batches = BatchReader(nn.Identity()).read_batches(list(zip(inputs.split(7), inputs[:, 0].split(7), strict=True)))
    runners = [lambda batch: batch.inputs[0][0], lambda batch: batch.inputs[0][0].sum(1, keepdim=True)]
    exact, noisy = score_models(runners, batches, "data", RankCorrelation())
    assert (exact.value, noisy.value) == pytest.approx((1, spearmanr(inputs.sum(1), inputs[:, 0]).statistic))
    low, high = compute_drop_interval(exact, noisy)
    assert 0 < low < 1 - noisy.value < high < 1


PRUNER_FACTORIES = {"+".join(kind.__name__ for kind in kinds): create for kinds, create in PRUNERS.items()}
PRUNER_FACTORIES["Branches"] = lambda context: BranchPruner(ChannelPruner.from_context(context))


@pytest.mark.parametrize("name", PRUNER_FACTORIES)
def test_a_pruner_meets_its_limits_repeatably_and_its_transforms_replay(name, simulated_clock, tmp_path):
    model, inputs = build_residual_mlp(), torch.randn(256, 16)
    original = copy.deepcopy(model.state_dict())
    with isolate_global_state():
        context = build_context(model, [inputs], parse_config(structure="mixed"))
        pruner = PRUNER_FACTORIES[name](context)
        first = pruner.propose_candidate({"macs": 0.4})
        pruner.recover_candidate(pruner.propose_candidate({"macs": 0.2}))
        candidate = pruner.propose_candidate({"macs": 0.4})
        torch.testing.assert_close(candidate.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)
        recovered = pruner.recover_candidate(candidate)
    assert pruner.dense_costs["macs"] == count_macs(model, inputs[:1])
    assert recovered.costs == first.costs and recovered.costs["macs"] <= 0.4 * pruner.dense_costs["macs"]
    assert recovered.costs["params"] == sum(parameter.numel() for parameter in recovered.model.parameters())
    errors = [(item.model(inputs) - model(inputs)).norm() for item in (recovered, first)]
    assert errors[0] < errors[1]
    torch.testing.assert_close(context.dense_model.state_dict(), original, atol=0, rtol=0)

    secateur.save(recovered.model, tmp_path / "out")
    manifest = json.loads((tmp_path / "out/secateur.json").read_text())
    recorded = {key for transform in TRANSFORMS for key in transform.describe_model(model) if manifest[key]}
    assert {"Channels": "tensors", "Blocks": "blocks"}.get(name, "dropped") in recorded
    assert_same_outputs(secateur.load(tmp_path / "out", model=model), recovered.model, inputs, 1e-6)


def test_a_width_that_fails_at_one_budget_of_a_sweep_stays_available_to_the_others():
    def run_model(model, inputs):
        hidden = model.first(inputs)
        assert hidden.shape[1] > 20, "too narrow"
        return model.rest(hidden)

    model, data = (
        Net(run_model, first=build_conv_block(3, 32), rest=nn.Sequential(build_conv_block(32, 64), build_head(64))),
        [make_images()],
    )
    narrow, wide = secateur.sweep(model, data, max_macs=[0.3, 0.7], search="uniform")
    expected = secateur.prune(model, data, max_macs=0.7, search="uniform")
    assert narrow.model.first[0].out_channels == 32 > wide.model.first[0].out_channels
    torch.testing.assert_close(wide.model.state_dict(), expected.model.state_dict(), atol=0, rtol=0)
    assert wide.report.frozen == expected.report.frozen != narrow.report.frozen
