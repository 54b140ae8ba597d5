import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
from nets import NETS, build_residual_blocks, make_images
from oracles import assert_same_outputs, count_macs, count_params, randomize_constants
from tiny_models import TINY
from torch import nn

import secateur
from secateur import Channels, Curve, SparsityTraining, Training


@pytest.fixture(scope="module")
def dense():
    torch.manual_seed(0)
    return randomize_constants(build_residual_blocks())


@pytest.fixture(scope="module")
def data():
    return list(torch.randn(16, 8, 3, 8, 8, generator=torch.Generator().manual_seed(0)))


def build_worked_example():
    """One group of four neurons, whose sums of squares are 1, 4, 9 and 36."""
    model = nn.Sequential(nn.Linear(2, 4, bias=False), nn.ReLU(), nn.Linear(4, 1, bias=False))
    model[0].weight.data = torch.tensor([[0.6, 0], [0, 2], [1, 2], [4, 4]])
    model[2].weight.data = torch.tensor([[0.8, 0, 2, 2]])
    return model, SparsityTraining(model, [torch.randn(64, 2)], max_macs=0.5, structure=Channels(align=1))


def test_r_star_and_the_curve_match_a_worked_example():
    model, sparsity = build_worked_example()
    assert not sparsity.monitor.record(model)
    (curve,) = sparsity.monitor.history
    assert curve["r_star"] == pytest.approx(5 / 50)
    expected = [1 if r < 1 / 50 else 0.75 if r < 5 / 50 else 0.5 for r in curve["ratios"]]
    assert curve["costs"]["macs"] == pytest.approx(expected)


def test_the_penalty_is_a_multiple_of_the_sum_of_norms():
    model, sparsity = build_worked_example()
    penalty = sparsity.equal_weight(model, steps=100)
    expected_penalty = (
        penalty.strength * (model[0].weight.square().sum(1) + model[2].weight.square().sum(0)).sqrt().sum()
    )
    assert penalty().item() == pytest.approx(expected_penalty.item())
    actual_gradients, expected_gradients = (
        torch.autograd.grad(3 * loss, list(model.parameters())) for loss in (penalty(), expected_penalty)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients)


@pytest.mark.parametrize("budget", [{"max_macs": 0.5}, {"max_params": 0.4}, {"max_macs": 0.6, "max_params": 0.5}])
def test_curve_meets_either_budget_or_both(dense, data, budget):
    result = secateur.prune(dense, data, search=Curve(max_epochs=2, interval=0.5, window=4), epochs=1, **budget)
    assert count_macs(result.model, data[0]) <= budget.get("max_macs", 1) * count_macs(dense, data[0])
    assert count_params(result.model) <= budget.get("max_params", 1) * count_params(dense)
    search = result.report.to_dict()["search"]
    assert [curve["epoch"] for curve in search["history"]] == [0.5, 1, 1.5, 2]
    for costs in (costs for curve in search["history"] for costs in curve["costs"].values()):
        assert costs == sorted(costs, reverse=True)
    assert search["rates"] == pytest.approx([1 - group.after / group.before for group in result.report.groups])


def test_training_stops_once_r_star_has_decreased_and_converged(dense, data):
    search = secateur.prune(dense, data, max_macs=0.5, search=Curve(max_epochs=100), epochs=0).report.search
    values = [curve["r_star"] for curve in search["history"]]
    is_stable = [abs(a - b) < 0.01 for a, b in pairwise(values)]
    assert search["settled"] and len(values) < 20 and values[-1] < values[0] / 3
    assert [a and b for a, b in pairwise(is_stable)].index(True) == len(values) - 3
    assert search["ratio"] >= np.mean(values[-3:]) - 1e-12


def test_a_run_that_never_converges_is_reported(dense, data):
    curve = Curve(max_epochs=3, tolerance=1e-9)
    assert secateur.prune(dense, data, max_macs=0.5, search=curve, epochs=0).report.search["settled"] is False


def prune_gradually(model, data, **budget):
    sparsity, student = SparsityTraining(model, data, **budget), copy.deepcopy(model)
    penalty, optimizer = (sparsity.variable_weight(student, steps=10), torch.optim.Adam(student.parameters(), 1e-3))
    for step in range(10):
        if step == 2:
            with pytest.raises(secateur.SecateurError, match="not zero yet"):
                sparsity.cut(penalty)
        batch = data[step % len(data)]
        outputs = student(**batch).logits if isinstance(batch, dict) else student(batch)
        optimizer.zero_grad()
        (outputs.square().mean() + penalty()).backward()
        optimizer.step()
        penalty.step()
    return student, sparsity.cut(penalty)


@pytest.mark.parametrize(
    "name", ["residual_blocks", "c2f", "group_norm", "gated_mlp_with_rms_norm", "lstm", "bert", "llama", "timm_vit"]
)
def test_pruning_changes_no_output_after_variable_weight_training(name, tmp_path):
    build_model, make_batch = (NETS | TINY)[name]
    model, data = randomize_constants(build_model()), [make_batch() for _ in range(4)]
    student, result = prune_gradually(model, data, max_macs=0.5, search="uniform")
    planned = secateur.prune(model, data, max_macs=0.5, search="uniform", recover="none")
    assert count_params(result.model) == count_params(planned.model)
    assert result.report.groups == planned.report.groups
    assert_same_outputs(student, result.model, make_batch())
    result.save(tmp_path / "out")
    assert_same_outputs(secateur.load(tmp_path / "out", model=build_model()), result.model, make_batch())


def test_a_normalised_weight_is_never_made_zero():
    model, data = randomize_constants(NETS["weight_norm"][0]()), [NETS["weight_norm"][1](16)]
    result = secateur.prune(model, data, max_macs=0.5, epochs=10, training=Training(sparsity=True))
    assert result.model(data[0]).isfinite().all()
    assert result.report.training["cut_divergence"] < 1e-2


def test_the_variable_weight_penalty_does_not_affect_kept_channels():
    model, sparsity = build_worked_example()
    penalty = sparsity.variable_weight(model, steps=100)
    rows, columns = torch.autograd.grad(penalty(), list(model.parameters()))
    assert (rows.any(1) | columns.any(0)).tolist() == [True, True, False, False]


def test_curve_prunes_attention_heads():
    model, data = TINY["llama"][0](), [TINY["llama"][1]() for _ in range(8)]
    result = secateur.prune(model, data, max_macs=0.85, search=Curve(max_epochs=2), epochs=2, keep="*.mlp")
    assert any(g.after < g.before and g.unit_channels > 1 for g in result.report.groups)
    assert result.report.training["cut_divergence"] < 1e-6
    assert not any(module._forward_hooks for module in result.model.modules())


def test_a_penalty_refuses_another_model(dense):
    with pytest.raises(secateur.ModelError, match="copy of the dense model"):
        SparsityTraining(dense, [make_images()], max_macs=0.5).equal_weight(nn.Linear(2, 2), steps=10)
