import copy
import math

import pytest
import torch
from nets import NETS, build_plain_cnn, build_residual_blocks, make_images
from oracles import compute_relative_error, count_macs, randomize_constants
from tiny_models import TINY
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import secateur
from secateur import Training
from secateur.calibration.reader import BatchReader
from secateur.core.serialization import deserialize_tree, serialize_tree
from secateur.graph.dependency_graph import build_graph
from secateur.recovery.adam import ScaledAdam
from secateur.recovery.augment import augment_batch
from secateur.recovery.features import find_taps
from secateur.recovery.optimizer import ScheduledOptimizer


@pytest.fixture(scope="module")
def dense():
    torch.manual_seed(0)
    return randomize_constants(build_residual_blocks())


@pytest.fixture(scope="module")
def data():
    return list(torch.randn(16, 8, 3, 8, 8, generator=torch.Generator().manual_seed(0)))


def add_labels(data):
    return [(batch, (batch.mean((1, 2, 3)) > 0).long()) for batch in data]


def have_equal_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values(), strict=True))


@pytest.mark.parametrize("training", [Training(), Training(features=0), Training(outputs=0)])
def test_distillation_needs_no_labels(dense, data, training):
    before = copy.deepcopy(dense)
    untrained = secateur.prune(dense, data, max_macs=0.5, recover="none").model
    result = secateur.prune(dense, data, max_macs=0.5, recover="none", epochs=4, training=training)
    test_batch = make_images(64)
    errors = [
        F.mse_loss(network(test_batch).softmax(1), dense(test_batch).softmax(1))
        for network in (result.model, untrained)
    ]
    assert errors[0] < 0.6 * errors[1]
    assert [entry["epoch"] for entry in result.report.training["history"]] == [1, 2, 3, 4]
    assert have_equal_weights(dense, before) and not result.model.training


@pytest.mark.parametrize("name", ["bert", "llama", "t5"])
def test_transformers_train_with_the_defaults(name):
    model, make_batch = TINY[name][0](), TINY[name][1]
    data, test_batch = [make_batch() for _ in range(8)], make_batch()
    untrained, trained = (secateur.prune(model, data, max_macs=0.6, recover="none", epochs=n).model for n in (0, 5))
    assert compute_relative_error(trained, model, test_batch) < compute_relative_error(untrained, model, test_batch)


def test_a_dead_filter_behind_a_batchnorm_stays_dead(data):
    model = randomize_constants(build_plain_cnn())
    model[0][0].weight.data[:4], model[0][1].running_var[:4], model[0][1].running_mean[:4] = 0, 0, 0
    model[0][1].bias.data[:4] = 0.5
    trained = secateur.prune(model, data, max_macs=0.7, epochs=1, keep="0").model
    assert not trained[0][0].weight[:4].any()
    assert not torch.equal(trained[0][0].weight[4:], model[0][0].weight[4:])


def test_training_on_labels_exceeds_the_teachers_accuracy(dense, data):
    training = Training(outputs=0, features=0, learning_rate=0.1)
    report = secateur.prune(
        dense, add_labels(data), max_macs=0.7, epochs=8, training=training, test_data=add_labels(data)
    ).report
    assert report.before.test_score < 0.6 and report.after.test_score > 0.75


def test_a_custom_loss_and_optimizer():
    model, inputs = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1)), torch.randn(256, 4)
    training = Training(
        loss=F.mse_loss, outputs=0, features=0, task=1, optimizer=lambda p: torch.optim.SGD(p, 0.05, 0.9)
    )
    targets = inputs.sum(1, keepdim=True)
    pruned = secateur.prune(model, [(inputs, targets)], max_macs=0.5, epochs=10, training=training).model
    assert F.mse_loss(pruned(inputs), targets) < 0.1


def test_an_epoch_reads_all_of_a_loader_but_only_the_buffered_samples_of_a_stream(dense, data):
    label_batches = []
    training = Training(loss=lambda outputs, labels: label_batches.append(labels) or outputs.mean() * 0)
    loader = DataLoader(TensorDataset(torch.cat(data), torch.arange(128)), 16, shuffle=True)
    secateur.prune(dense, loader, max_macs=0.5, samples=32, epochs=2, training=training)
    assert torch.cat(label_batches).bincount().tolist() == [2] * 128
    assert not torch.equal(label_batches[0], label_batches[8])
    label_batches.clear()
    secateur.prune(dense, iter(loader), max_macs=0.5, samples=32, epochs=2, training=training)
    assert len(torch.cat(label_batches)) == 2 * (32 - 4)  # four are held out


@pytest.mark.parametrize("sparsity", [False, True])
def test_validation_keeps_the_initial_weights_when_training_worsens_the_score(dense, data, sparsity):
    diverging_training = Training(
        outputs=0, features=0, loss=lambda out, _: -out.square().mean().log(), sparsity=sparsity
    )
    untrained = secateur.prune(dense, data, max_macs=0.5).model
    result = secateur.prune(
        dense, data, max_macs=0.5, epochs=2, training=diverging_training, val_data=iter([make_images(16)])
    )
    assert result.report.training["kept_epoch"] == 0
    assert have_equal_weights(result.model, untrained)
    assert result.report.metrics["val"]["used_for_selection"]


def test_validation_keeps_the_best_epoch(dense, data):
    report = secateur.prune(dense, data, max_macs=0.5, recover="none", epochs=3, val_data=[make_images(16)]).report
    scores = [entry["val"] for entry in report.training["history"]]
    assert report.after.val_score == pytest.approx(min(scores))
    assert scores[report.training["kept_epoch"] - 1] == min(scores)


def test_dtype_and_frozen_parameters_are_preserved(data):
    model = randomize_constants(build_plain_cnn()).bfloat16().requires_grad_(False)
    untrained, trained = (secateur.prune(model, data, max_macs=0.5, recover="none", epochs=n).model for n in (0, 2))
    assert {(p.dtype, p.requires_grad, p.grad) for p in trained.parameters()} == {(torch.bfloat16, False, None)}
    assert compute_relative_error(trained, model, data[0].bfloat16()) < compute_relative_error(
        untrained, model, data[0].bfloat16()
    )


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("arguments", "killed_at"),
    [
        ({}, 40),
        ({"training": Training(sparsity=True)}, 20),
        ({"training": Training(sparsity=True)}, 50),
        ({"search": secateur.Curve(max_epochs=3)}, 40),
    ],
)
def test_killed_training_resumes_to_the_same_model(data, tmp_path, monkeypatch, arguments, killed_at):
    model = randomize_constants(NETS["group_norm"][0]())
    arguments = arguments | {"max_macs": 0.6, "epochs": 4}
    monkeypatch.setattr("secateur.recovery.training._SAVE_TIME_FRACTION", math.inf)
    take_step, steps = ScheduledOptimizer.take_step, []

    def count_step(*args):
        steps.append(take_step(*args))
        if len(steps) == limit:
            raise Killed

    monkeypatch.setattr(ScheduledOptimizer, "take_step", count_step)
    limit = None
    uninterrupted, total = secateur.prune(model, data, **arguments), len(steps)
    steps, limit = [], killed_at
    with pytest.raises(Killed):
        secateur.prune(model, data, workdir=tmp_path, **arguments)
    steps, limit = [], None
    resumed = secateur.prune(model, data, workdir=tmp_path, **arguments)
    assert len(steps) == total - killed_at // 16 * 16
    assert have_equal_weights(resumed.model, uninterrupted.model)
    assert resumed.report.search == uninterrupted.report.search
    with pytest.raises(secateur.CheckpointError, match="other settings"):
        secateur.prune(model, data, workdir=tmp_path, **arguments | {"epochs": 5})


def test_a_loss_that_becomes_nan_leaves_the_last_finite_state(dense, data, tmp_path, monkeypatch):
    monkeypatch.setattr("secateur.recovery.training._SAVE_TIME_FRACTION", math.inf)
    calls = iter(range(100))
    training = Training(loss=lambda outputs, _: outputs.mean() * (math.nan if next(calls) == 20 else 0))
    with pytest.raises(secateur.ModelError, match=r"NaN at step 20.*recovery\.safetensors"):
        secateur.prune(dense, data, max_macs=0.5, epochs=3, training=training, workdir=tmp_path)
    state = deserialize_tree((tmp_path / "recovery.safetensors").read_bytes())["state"]
    assert state["course"]["step"] == 16
    assert all(tensor.isfinite().all() for tensor in state["model"].values())


def test_a_corrupt_snapshot_is_named(dense, data, tmp_path):
    secateur.prune(dense, data, max_macs=0.5, epochs=1, workdir=tmp_path)
    path = tmp_path / "recovery.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(secateur.CheckpointError, match="cannot be read"):
        secateur.prune(dense, data, max_macs=0.5, epochs=1, workdir=tmp_path)


def test_serialization_keeps_containers_and_values():
    item = {"a": [1, (2.5, None)], 3: {"inf": -math.inf}, "t": torch.arange(6).view(2, 3).T}
    actual = deserialize_tree(serialize_tree(item))
    assert torch.equal(actual.pop("t"), item.pop("t")) and actual == item


def test_only_strong_augmentation_flips_or_patches():
    ramps = torch.arange(32.0).expand(64, 3, 32, 32) + 100 * torch.arange(64.0).view(-1, 1, 1, 1)
    batch = BatchReader(build_plain_cnn()).convert_batch(ramps)
    weak, strong = (augment_batch(batch, torch.Generator().manual_seed(0), b).inputs[0][0] for b in (False, True))
    assert (weak[..., 20] > weak[..., 12]).all() and not torch.equal(weak, ramps)
    assert torch.equal(weak // 100, ramps // 100)
    assert (strong[..., 20] < strong[..., 12]).any()


@pytest.mark.parametrize(
    ("make_arguments", "message"),
    [
        (lambda: {"epochs": -1}, "epochs=-1"),
        (lambda: {"epochs": 1.5}, "epochs=1.5"),
        (lambda: {"training": Training()}, "Set `epochs` too"),
        (lambda: {"epochs": 1, "training": {}}, "must be None or a Training"),
        (lambda: {"epochs": 1, "training": Training(learning_rate=0)}, "above 0"),
        (lambda: {"epochs": 1, "training": Training(outputs=0, features=0)}, "nothing to train on"),
        (lambda: {"epochs": 1, "training": Training(loss=lambda outputs, _: outputs)}, "scalar tensor"),
        (lambda: {"search": secateur.Curve(window=1)}, "window=1"),
    ],
)
def test_bad_settings_are_named(dense, data, make_arguments, message):
    with pytest.raises(secateur.SecateurError, match=message):
        secateur.prune(dense, data, max_macs=0.5, **make_arguments())


def test_training_under_autocast_uses_the_updated_weights():
    """As on a GPU, where training always runs under autocast."""
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 8))
    data = list(torch.randn(16, 32, 16))

    def train_model(autocast):
        def forward(model, x):
            with torch.autocast("cpu", enabled=autocast and torch.is_grad_enabled()):
                return model(x).float()

        settings = {"recover": "none", "epochs": 16, "training": Training(mixed_precision=False)}
        return secateur.prune(model, data, max_macs=0.5, forward=forward, **settings).model

    assert compute_relative_error(train_model(True), model, data[0]) < 1.5 * compute_relative_error(
        train_model(False), model, data[0]
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("bfloat16", [True, False])
@pytest.mark.parametrize("name", ["residual_blocks", "lstm"])
def test_mixed_precision_on_a_gpu(name, bfloat16, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: bfloat16)
    model, make_batch = randomize_constants(NETS[name][0]()), NETS[name][1]
    data, test_batch = [make_batch(8) for _ in range(16)], make_batch(32)
    untrained, trained = (
        secateur.prune(model, data, max_macs=0.5, recover="none", epochs=n, device="cuda").model for n in (0, 4)
    )
    assert compute_relative_error(trained, model, test_batch) < compute_relative_error(untrained, model, test_batch)
    assert count_macs(trained, test_batch) == count_macs(untrained, test_batch)


@pytest.mark.parametrize("shape", [(24, 8, 3, 3), (64, 4, 1, 1)])
def test_a_convolution_steps_about_equally_in_every_direction(shape):
    layer = nn.Conv2d(shape[1], shape[0], shape[2], bias=False)
    before, optimizer = layer.weight.detach().clone(), ScaledAdam(layer, 0.01)
    layer.weight.grad = gradient = torch.randn(shape) + 3
    optimizer.step()
    step = (before - layer.weight.detach()).flatten(1)
    left, values, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    step_sizes = (left.T @ step @ right.T).diagonal()
    assert values[0] > 5 * values[-1] and 0 < step_sizes.max() < 2 * step_sizes.min()


def test_the_last_feature_map_is_matched_before_it_is_pooled():
    model = TINY["timm_resnet"][0]()
    graph = build_graph(model, [BatchReader(model).convert_batch(torch.randn(2, 3, 64, 64))])
    assert [name for name, tap in find_taps(graph).items() if tap.pooled] == ["layer4"]
