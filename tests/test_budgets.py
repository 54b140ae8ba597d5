"""Budgets on speed and on accuracy, latency tables, and sweeps."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from nets import build_residual_blocks, make_images
from oracles import assert_same_outputs, count_macs, randomize_constants
from tiny_models import TINY
from torch import nn

import secateur
from secateur import BudgetError, Curve, Genetic, context
from secateur.targets.latency_table import LatencyTable, describe_machine


def build_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 4))


def make_vectors(count=128):
    return torch.randn(count, 32)


def make_self_labeled_data(count):
    inputs = make_vectors(count)
    return [(inputs, build_mlp()(inputs).argmax(1))]


def compute_accuracy(model, data):
    return (model(data[0][0]).argmax(1) == data[0][1]).float().mean().item()


SEARCHES = ["auto", "uniform", "threshold", Genetic(population=4, survivors=2, generations=1), Curve(max_epochs=1)]


@pytest.mark.parametrize("search", SEARCHES)
def test_every_search_meets_min_speedup_when_the_table_underestimates_latency(simulated_clock, search):
    model, data = randomize_constants(build_residual_blocks()), [make_images(16), make_images(16)]
    secateur.prune(model, data, min_speedup=1.1, recover="none")
    simulated_clock.pruned_slowdown = 0.2
    result = secateur.prune(model, data, min_speedup=2, search=search, epochs=0)
    dense, pruned = (simulated_clock.measure_ms(network, data[0]) for network in (model, result.model))
    assert 2 <= dense / pruned < 2.3
    assert result.report.speed["speedup"] == pytest.approx(dense / pruned)
    assert result.report.speed["table_ms"] < 0.9 * pruned


@pytest.mark.parametrize("structure", ["blocks", "mixed"])
def test_blocks_meet_min_speedup_when_the_table_underestimates_latency(simulated_clock, structure):
    secateur.prune(build_mlp(), [make_vectors()], min_speedup=1.5, structure=structure, recover="none")
    simulated_clock.pruned_slowdown = 0.2
    pruned = secateur.prune(build_mlp(), [make_vectors()], min_speedup=2.5, structure=structure).model
    assert (
        2.5
        <= simulated_clock.measure_ms(build_mlp(), make_vectors()) / simulated_clock.measure_ms(pruned, make_vectors())
        < 2.8
    )


def test_widths_are_multiples_of_the_hardware_granularity(simulated_clock):
    simulated_clock.width_multiple = 64
    report = secateur.prune(build_mlp(), [make_vectors()], min_speedup=1.8).report
    assert [group.after % 64 for group in report.groups] == [0, 0]
    assert report.speed["speedup"] >= 1.8
    assert report.speed["table_ms"] == pytest.approx(report.after.latency_ms, rel=0.1)


def test_a_latency_in_milliseconds_combines_with_a_size(simulated_clock):
    limit = 0.6 * simulated_clock.measure_ms(build_mlp(), make_vectors())
    for fraction in 0.9, 0.3:
        result = secateur.prune(build_mlp(), [make_vectors()], max_latency_ms=limit, max_params=fraction)
        assert simulated_clock.measure_ms(result.model, make_vectors()) <= limit
        assert min(fraction, 0.6) - 0.06 < result.report.after.params / result.report.before.params <= fraction


def test_an_unreachable_speedup_reports_the_achievable_one(simulated_clock):
    simulated_clock.overhead = 10**7
    with pytest.raises(BudgetError, match=r"min_speedup=3 is out of reach.*a speed-up of 1\.3"):
        secateur.prune(build_mlp(), [make_vectors()], min_speedup=3)


def test_the_budget_may_name_decoding(simulated_clock):
    model, batch = TINY["llama"][0](), TINY["llama"][1]()
    result = secateur.prune(model, [batch], min_speedup={"decode": 1.5})
    dense, pruned = (simulated_clock.measure_ms(network, batch, decoding=True) for network in (model, result.model))
    assert dense / pruned >= 1.5
    assert result.report.speed["phases"]["decode"] == pytest.approx({"before_ms": dense, "after_ms": pruned})
    assert "Prefill" in str(result.report) and "Decode" in str(result.report)


def test_the_table_is_measured_once_and_is_remeasured_after_corruption(simulated_clock, tmp_path):
    def count_measurements():
        simulated_clock.measurement_count = 0
        secateur.prune(build_mlp(), [make_vectors()], structure="blocks", max_params=0.5, recover="none")
        return simulated_clock.measurement_count

    first = count_measurements()
    assert count_measurements() == 1 < first
    (path,) = (tmp_path / "cache").glob("*.json")
    path.write_text(path.read_text()[:50])
    assert count_measurements() == first


def test_runs_that_share_the_cache_lose_no_entries(simulated_clock):
    machine = describe_machine(torch.device("cpu"), torch.float32, "torch", torch.__version__)
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda n: LatencyTable.from_cache(machine, []).get_or_measure_latencies(["entry", n], 1, lambda: [n]),
                range(40),
            )
        )
    assert LatencyTable.from_cache(machine, []).entries == {f"entry {n}": [n] for n in range(40)}


@pytest.mark.parametrize("structure", ["channels", "blocks", "mixed"])
def test_a_table_from_another_machine_predicts(simulated_clock, tmp_path, structure):
    simulated_clock.width_multiple, table = 32, tmp_path / "table.json"
    secateur.profile(build_mlp(), [make_vectors()], table, structure=structure)
    simulated_clock.measurement_count = 0
    result = secateur.prune(build_mlp(), [make_vectors()], min_speedup=2, runtime=table, structure=structure)
    assert simulated_clock.measurement_count == 0
    assert result.report.speed["predicted"] and result.report.speed["speedup"] >= 2
    assert simulated_clock.measure_ms(result.model, make_vectors()) == pytest.approx(
        result.report.after.latency_ms, rel=0.15
    )
    with pytest.raises(BudgetError, match="same shape"):
        secateur.prune(build_mlp(), [make_vectors(17)], min_speedup=2, runtime=table, structure=structure)


@pytest.mark.parametrize(
    ("content", "message"), [("{", "not a latency table"), ("[]", "wrong fields"), (json.dumps({"format": 3}), "newer")]
)
def test_a_bad_table_is_named(tmp_path, content, message):
    (tmp_path / "table.json").write_text(content)
    with pytest.raises(secateur.CheckpointError, match=message):
        secateur.prune(build_mlp(), [make_vectors()], min_speedup=2, runtime=tmp_path / "table.json")


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_real_timings_reach_the_report(runtime):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 2, 1))
    report = secateur.prune(model, [make_images()], max_latency_ms=10**6, max_macs=0.5, runtime=runtime).report
    assert report.speed["runtime"] == runtime and report.speed["table_ms"] > 0 and report.after.latency_ms > 0


@pytest.mark.parametrize("structure", ["channels", "blocks"])
def test_max_drop_holds_and_a_larger_one_prunes_more(simulated_clock, structure, monkeypatch):
    ranking_calls, rank_units = [], context.rank_units
    monkeypatch.setattr(context, "rank_units", lambda *args: ranking_calls.append(1) or rank_units(*args))
    data, val, macs = [make_vectors(512)], make_self_labeled_data(500), []
    for drop in 0.04, 0.15:
        result = secateur.prune(build_mlp(), data, max_drop=drop, val_data=iter(val), structure=structure)
        metrics = result.report.metrics["val"]
        assert (
            1 - compute_accuracy(result.model, val) == pytest.approx(metrics["drop"], abs=1e-6)
            and metrics["drop"] <= drop + 1e-9
        )
        assert metrics["samples"] == 500 and metrics["used_for_selection"]
        assert metrics["interval"][0] < metrics["drop"] < metrics["interval"][1]
        macs.append(result.report.after.macs / result.report.before.macs)
    assert macs[1] < macs[0] < 1 and len(ranking_calls) <= 2
    assert "used for selection" in str(result.report)


def test_max_drop_under_perplexity_and_the_users_metric():
    model, make_batch = TINY["gpt2"][0](), TINY["gpt2"][1]
    # Use text sampled from the model, since pruning may lower its perplexity on any other text.
    texts = model.generate(make_batch(64)["input_ids"][:, :1], do_sample=True, min_length=10, max_length=10)
    data, val = ([{"input_ids": half}] for half in texts.chunk(2))
    report = secateur.prune(model, data, max_drop=5, val_data=val).report
    assert 0 < report.after.val_score - report.before.val_score <= 5
    assert 0.3 < report.after.macs / report.before.macs < 1

    def compute_negative_error(outputs, targets):
        return -(outputs - targets).abs().mean()

    inputs = make_vectors()
    val = [(inputs, build_mlp()(inputs).detach())]
    result = secateur.prune(
        build_mlp(), [make_vectors(512)], max_drop=0.02, val_data=val, metric=compute_negative_error
    )
    assert -0.02 <= compute_negative_error(result.model(inputs), val[0][1]) < -0.005
    assert result.report.metrics["val"]["name"] == "compute_negative_error"


def test_the_model_stays_dense_when_any_pruning_exceeds_max_drop():
    result = secateur.prune(
        build_mlp(), [make_vectors()], max_drop=0, val_data=[make_vectors()], metric="relative error"
    )
    assert_same_outputs(result.model, build_mlp(), make_vectors(), 0)


def test_budgets_that_conflict_give_the_nearest_point(simulated_clock):
    data, val = [make_vectors(512)], make_self_labeled_data(500)
    with pytest.raises(BudgetError, match=r"conflict: at min_speedup=40.*keeps [\d.]+% of the MACs.*speed-up of"):
        secateur.prune(build_mlp(), data, max_drop=0.03, min_speedup=40, val_data=val)
    report = secateur.prune(build_mlp(), data, max_drop=0.2, min_speedup=1.5, val_data=val).report
    assert report.speed["speedup"] > 2 and report.metrics["val"]["drop"] <= 0.2 + 1e-9


def test_a_sweep_calibrates_once_and_builds_what_prune_would(monkeypatch, tmp_path):
    data, val, ranking_calls, rank_units = (
        [make_vectors() for _ in range(6)],
        make_self_labeled_data(300),
        [],
        context.rank_units,
    )
    monkeypatch.setattr(context, "rank_units", lambda *args: ranking_calls.append(1) or rank_units(*args))
    sweep = secateur.sweep(build_mlp(), data, max_macs=[0.7, 0.3, 0.05], val_data=iter(val))
    assert sweep.front[0]["score"] > sweep.front[2]["score"] and "(quick)" in repr(sweep)
    for result, fraction in zip(sweep, [0.7, 0.3, 0.05], strict=True):
        assert (
            fraction - 0.02
            <= count_macs(result.model, make_vectors(1)) / count_macs(build_mlp(), make_vectors(1))
            <= fraction
        )
    assert len(ranking_calls) == 1
    assert sweep.front[1]["score"] == pytest.approx(compute_accuracy(sweep[1].model, val))
    assert [point["chosen"] for point in sweep[-1].report.front] == [False, False, True]
    assert_same_outputs(sweep[1].model, secateur.prune(build_mlp(), data, max_macs=0.3).model, make_vectors(), 0)
    sweep[1].save(tmp_path / "out")


def test_a_sweep_meets_a_kind_of_budget_that_its_first_point_lacks(simulated_clock):
    by_size, by_speed = secateur.sweep(build_mlp(), [make_vectors()], max_macs=[0.7, None], min_speedup=[None, 1.5])
    assert 0.68 <= by_size.report.after.macs / by_size.report.before.macs <= 0.7
    assert by_speed.report.before.latency_ms / by_speed.report.after.latency_ms >= 1.5


@pytest.mark.parametrize(
    ("entry_point", "arguments", "message"),
    [
        (secateur.prune, {"min_speedup": 0.5}, "slow-down"),
        (secateur.prune, {"max_latency_ms": -1}, "above 0"),
        (secateur.prune, {"min_speedup": {"first": 2}}, "neither 'prefill' nor 'decode'"),
        (secateur.prune, {"min_speedup": {"decode": 2}}, "only for a causal language model"),
        (secateur.prune, {"min_speedup": 2, "runtime": "tensorrt"}, "'onnxruntime', 'llama.cpp' or a file"),
        (secateur.prune, {"max_drop": 0.01}, "none was given"),
        (secateur.prune, {"max_drop": 0.01, "val_data": [make_vectors()]}, "needs class labels"),
        (secateur.prune, {"max_drop": 1, "val_data": make_self_labeled_data(4)}, "0.01 is one point"),
        (secateur.prune, {"max_macs": 0.5, "metric": "f1"}, "metric='f1' is not one of"),
        (secateur.sweep, {"max_macs": 0.5}, "needs a list of budgets"),
        (secateur.sweep, {"max_macs": [0.5, 1e-9]}, "out of reach"),
    ],
)
def test_refusals_name_the_cause(entry_point, arguments, message):
    with pytest.raises(secateur.SecateurError, match=message):
        entry_point(build_mlp(), [make_vectors()], **arguments)
