"""`max_drop` holds on test data, and the report flags a collapsed model."""

from functools import partial

import numpy as np
import pytest
import torch
from cli_fixtures import run_cli  # noqa: F401
from torch import nn

import secateur
from secateur.calibration.reader import BatchReader
from secateur.core.batching import run_forward
from secateur.evaluation.agreement import measure_agreement
from secateur.evaluation.confidence import compute_drop_bound, compute_drop_interval, estimate_required_samples
from secateur.evaluation.scoring import Score
from secateur.tasks.metrics import Accuracy, BatchMetric


def make_score(values, metric="accuracy"):
    metric = Accuracy() if metric == "accuracy" else BatchMetric(len)
    return Score(metric, len(values), np.stack([values, np.ones(len(values))], 1).astype(float))


def build_model():
    return nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 4))


def label_rows(model, row_count):
    inputs = torch.randn(row_count, 8)
    return [(inputs, model(inputs).argmax(1))]


def test_the_interval_of_a_drop_matches_a_worked_example():
    # Ten of a hundred samples become incorrect: a variance of 0.1 * 0.9 / 99, and 1 / 100² for the half counts.
    margin = 1.96 * (0.09 / 99 + 1e-4) ** 0.5
    dense, pruned = (make_score(np.arange(100) < hit_count) for hit_count in (90, 80))
    assert compute_drop_interval(dense, pruned) == pytest.approx([0.1 - margin, 0.1 + margin])


def test_without_gains_the_bound_is_wilsons():
    from scipy.stats import binomtest

    dense, pruned = (make_score(np.arange(100) < hit_count) for hit_count in (90, 87))
    expected = binomtest(3, 100, alternative="less").proportion_ci(0.99, "wilson").high
    assert compute_drop_bound(dense, pruned) == pytest.approx(expected)
    # Identical results need z² * 0.99 / 0.01 samples.
    assert estimate_required_samples(dense, dense, 0.01) == 536
    assert estimate_required_samples(dense, pruned, 0.01) is None


@pytest.mark.parametrize("metric", ["accuracy", "own_metric"])
@pytest.mark.parametrize(("count", "loss_rate", "gain_rate"), [(100, 0.02, 0), (2000, 0.03, 0.02)])
def test_the_bound_covers_the_true_drop(metric, count, loss_rate, gain_rate):
    draws, true_drop = np.random.default_rng(0).random((200, count)), loss_rate - gain_rate
    bounds = [
        compute_drop_bound(make_score(row < 1 - gain_rate, metric), make_score(row > loss_rate, metric))
        for row in draws
    ]
    assert np.mean(np.array(bounds) < true_drop) <= 0.03
    assert np.median(bounds) < true_drop + 0.7 / count**0.5


def test_max_drop_holds_on_test_data():
    model = build_model()
    data, ((test_inputs, labels),) = [torch.randn(512, 8)], label_rows(model, 20000)
    for _ in range(10):
        result = secateur.prune(model, data, max_drop=0.05, val_data=label_rows(model, 200))
        assert (result.model(test_inputs).argmax(1) != labels).float().mean() <= 0.05
        assert result.report.after.macs < result.report.before.macs


def test_too_little_validation_data_is_refused_with_the_required_size():
    model, data = build_model(), [torch.randn(64, 8)]
    with pytest.raises(secateur.DataError, match=r"has 100 samples.*at least 536"):
        secateur.prune(model, data, max_drop=0.01, val_data=label_rows(model, 100))
    with pytest.raises(secateur.BudgetError, match="No amount"):
        secateur.prune(model, data, max_drop=0, val_data=label_rows(model, 100))
    report = secateur.prune(model, data, max_drop=0.01, val_data=label_rows(model, 536)).report
    assert report.metrics["val"]["drop"] == 0
    assert report.search["required_samples"] > 536 and "could not be certified" in str(report)


def test_agreement_matches_a_worked_example():
    dense, pruned = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    dense.weight.data, pruned.weight.data = torch.eye(2), torch.diag(torch.tensor([1.0, 0]))
    batch = BatchReader(dense).convert_batch(torch.tensor([[1.0, 0], [-1, 0], [2, 3], [-2, -3]]))
    # The margins between the classes go from 1, -1, -1, 1 to 1, -1, 2, -2.
    dense_rates, pruned_rates = (torch.tensor(margins).sigmoid() for margins in ([1.0, -1, -1, 1], [1.0, -1, 2, -2]))
    divergence = torch.distributions.kl_divergence(*map(torch.distributions.Bernoulli, (dense_rates, pruned_rates)))
    expected = {
        "top1": 0.5,
        "kl_divergence": float(divergence.mean()),
        "explained_variance": 1 - 18 / 4,
        "collapsed": True,
    }
    assert measure_agreement(partial(run_forward, dense), partial(run_forward, pruned), [batch]) == pytest.approx(
        expected
    )


def test_the_report_shows_when_a_model_has_collapsed():
    model, data = build_model(), [torch.randn(1024, 8)]
    good = secateur.prune(model, data, max_macs=0.7).report
    bad = secateur.prune(model, data, max_macs=0.005, recover="none").report
    assert good.agreement["top1"] > 0.9 and good.agreement["held_out"] and good.agreement["samples"] == 64
    assert "64 held-out samples" in str(good) and "COLLAPSED" not in str(good)
    assert bad.agreement["collapsed"] and "COLLAPSED" in str(bad)
    assert str(bad).isascii()


def test_agreement_is_not_called_held_out_after_training_on_all_data():
    report = secateur.prune(build_model(), [torch.randn(64, 8)], max_macs=0.7, epochs=1).report
    assert not report.agreement["held_out"] and "fitted on" in str(report)


@pytest.mark.parametrize("command", ["prune --max-macs 50% --out out --test-data val.npz", "evaluate"])
def test_a_dense_score_at_chance_stops_the_command_line(command, run_cli, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    source = "from torch import nn\ndef build(): return nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 4))"
    (tmp_path / "model.py").write_text(source)
    model = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 4))
    torch.save(model.state_dict(), "weights.pt")
    ((inputs, labels),) = label_rows(model, 1200)
    order = labels.argsort()
    name, *flags = command.split()
    arguments = name, "model.py:build", "--weights", "weights.pt", "--data", "val.npz", *flags

    np.savez("val.npz", x=inputs, y=labels[order])
    status, _ = run_cli(*arguments)
    assert "where chance is" in status and "preprocessing" in status and not (tmp_path / "out").exists()
    np.savez("val.npz", x=inputs[order], y=labels[order])
    assert run_cli(*arguments)[0] == 0
