import contextlib
import copy
import itertools
import json
import math

import numpy as np
import pytest
import torch
from nets import NETS, build_residual_blocks, make_images
from oracles import count_macs, count_params, randomize_constants
from scipy import stats
from tiny_models import TINY

import secateur
from secateur import Genetic
from secateur.search import fitness, subnetworks
from secateur.search.evolution import evolve_population
from secateur.search.genetic_operators import GeneticOperators
from secateur.search.stacked import compute_stacked_outputs, is_masking_exact

QUICK = {"population": 6, "survivors": 3, "offspring": 2, "generations": 3}


@pytest.fixture(scope="module")
def dense():
    torch.manual_seed(0)
    return randomize_constants(build_residual_blocks())


@pytest.fixture(scope="module")
def data(dense):
    batches = torch.randn(4, 16, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return [(batch, torch.arange(16) % 5) for batch in batches]


@pytest.fixture
def evaluated(monkeypatch):
    """Every candidate that runs, as (widths, MACs, parameters), counted on the network itself."""
    candidates, compute_outputs = [], subnetworks.SubnetworkRunner.compute_outputs

    def record_candidate(self, widths, *args, **kwargs):
        result = compute_outputs(self, widths, *args, **kwargs)
        with torch.enable_grad():
            candidates.append(
                (tuple(widths), count_macs(self.scratch_model, make_images(1)), count_params(self.scratch_model))
            )
        return result

    monkeypatch.setattr(subnetworks.SubnetworkRunner, "compute_outputs", record_candidate)
    return candidates


def capture_problem(model, data, monkeypatch):
    captured_problems = []

    def solve_widths(self, problems):
        captured_problems.extend(problems)
        return secateur.search.uniform.Uniform().solve_widths(problems)

    with monkeypatch.context() as patch:
        patch.setattr(Genetic, "solve_widths", solve_widths)
        secateur.prune(model, data, max_macs=0.5, search="genetic", recover="none")
    return captured_problems[0]


def run_search(dense, data, settings=None, **arguments):
    arguments = {"max_macs": 0.5, "recover": "none"} | arguments
    return secateur.prune(dense, data, search=Genetic(**QUICK | (settings or {})), **arguments)


def test_every_candidate_meets_both_budgets_and_runs_once(dense, data, evaluated):
    report = run_search(dense, data, max_macs=0.6, max_params=0.5).report
    history = report.search["history"]
    assert len({widths for widths, _, _ in evaluated}) == len(evaluated) == history[-1]["evaluations"] > 6 + 2 * 4
    assert all(
        macs <= 0.6 * report.before.macs and params <= 0.5 * report.before.params for _, macs, params in evaluated
    )
    assert [entry["generation"] for entry in history] == [0, 1, 2, 3]
    assert [entry["best"] for entry in history] == sorted(entry["best"] for entry in history)
    assert [group.after for group in report.groups] == history[-1]["widths"]


@pytest.mark.parametrize("random_start", [False, True])
def test_the_population_starts_with_auto_and_uniform_unless_asked_not_to(dense, data, evaluated, random_start):
    run_search(dense, data, {"random_start": random_start, "generations": 0})
    others = [
        tuple(g.after for g in secateur.prune(dense, data, max_macs=0.5, search=name).report.groups)
        for name in ("auto", "uniform")
    ]
    assert ([widths for widths, _, _ in evaluated[:2]] == others) != random_start


def test_evolution_keeps_the_best_and_improves():
    generations = evolve_population(
        [0, 1, 1, 2], lambda best, seen: [best[0] + 1, best[0]], lambda xs: [-abs(x - 4) for x in xs], 2
    )
    actual = [(g.survivors, g.evaluations) for g in itertools.islice(generations, 5)]
    assert actual == [([2, 1], 3), ([3, 2], 4), ([4, 3], 5), ([4, 3], 6), ([4, 3], 6)]


def test_the_operators_follow_their_formulas(dense, data, monkeypatch):
    problem = capture_problem(dense, data, monkeypatch)
    operators = GeneticOperators(problem, 0.3, [0])
    assert np.mean([operators.draw_individual() for _ in range(2000)]) == pytest.approx(0.5, abs=0.02)
    quarter, half = (tuple(problem.dense_widths * kept // 4) for kept in (3, 2))
    crossed = np.array([operators.cross_individuals(quarter, half) for _ in range(500)])
    mutated = np.array([operators.mutate_individual(half) for _ in range(500)])
    assert (crossed.min(), crossed.max(), crossed.mean()) == pytest.approx((0.25, 0.5, 0.375), abs=0.01)
    assert (mutated.min(), mutated.max(), mutated.mean()) == pytest.approx((0.35, 0.65, 0.5), abs=0.01)


@pytest.mark.parametrize("batches", [1, 4])
def test_candidates_are_scored_on_other_samples_than_they_adapt_on(dense, data, monkeypatch, batches):
    problem = capture_problem(dense, data[:batches], monkeypatch)
    adaptation_samples, scoring_samples = (
        {float(sample.sum()) for batch in part for sample in batch.inputs[0][0]}
        for part in Genetic().split_samples(problem.graph, problem.calibration)[:2]
    )
    assert (len(adaptation_samples), len(scoring_samples)) == {1: (8, 8), 4: (32, 28)}[batches]
    assert not adaptation_samples & scoring_samples


@torch.no_grad()
def test_a_candidate_equals_a_pruned_model_with_adapted_batchnorm(dense, data, monkeypatch):
    problem = capture_problem(dense, data, monkeypatch)
    runner, graph = Genetic().create_evaluator(problem).runner, problem.graph
    population = [np.array([16, 24, 40, 32]), np.array([32, 48, 8, 16])]
    assert is_masking_exact(graph)
    for widths, stacked in zip(population, compute_stacked_outputs(runner, population), strict=True):
        pruned = graph.create_cut(graph.units.compute_keep_mask(widths, problem.ranking.scores)).apply_to(dense).train()
        for module in pruned.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.reset_running_stats()
                module.momentum = None
        for batch in runner.adaptation_batches:
            batch.run_model(pruned)
        expected = [batch.run_model(pruned.eval()) for batch in runner.scoring_batches]
        torch.testing.assert_close(runner.compute_outputs(widths), expected, atol=2e-2, rtol=0, check_dtype=False)
        with monkeypatch.context() as patch:
            patch.setattr(subnetworks, "use_low_precision", contextlib.nullcontext)
            torch.testing.assert_close(runner.compute_outputs(widths), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(stacked, expected, atol=1e-4, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_models_without_batchnorm_get_a_recovery_that_helps(name, monkeypatch):
    build_model, make_batch = TINY[name]
    model, data = randomize_constants(build_model()), [make_batch(16) for _ in range(4)]
    problem = capture_problem(model, data, monkeypatch)
    evaluator = Genetic().create_evaluator(problem)
    widths = np.where(np.arange(len(problem.dense_widths)), problem.dense_widths // 2, problem.dense_widths)
    assert not is_masking_exact(problem.graph)
    assert evaluator.score_adapted([widths])[0]["divergence"] > evaluator.score_unadapted([widths])[0]["divergence"]
    report = run_search(model, data).report
    assert report.after.macs <= report.before.macs / 2


@pytest.mark.parametrize("labeled", [True, False])
def test_selection_offers_the_metrics_that_apply(dense, data, labeled):
    settings = {"fitness": "select", "reference_lists": 3, "generations": 0}
    selection = run_search(dense, data if labeled else [x for x, _ in data], settings).report.search["selection"]
    assert selection["reference"] == ("accuracy" if labeled else "divergence")
    assert list(selection["metrics"]) == (["accuracy", "loss", "divergence"] if labeled else ["divergence"])


def test_selection_reports_its_correlations_and_uses_the_best_metric(dense, data):
    def compute_energy(outputs, labels):
        return float(outputs.square().mean())

    def compute_negative_energy(outputs, labels):
        return -compute_energy(outputs, labels)

    settings = {
        "fitness": [compute_energy, "divergence", compute_negative_energy],
        "reference_lists": 6,
        "reference_epochs": 2,
    }
    search_report = run_search(dense, [x for x, _ in data], settings).report.to_dict()["search"]
    reference, metrics = search_report["selection"]["reference_scores"], search_report["selection"]["metrics"]
    divergence = metrics["divergence"]
    assert len(reference) == 6
    assert divergence["pearson"] == pytest.approx(np.corrcoef(divergence["scores"], reference)[0, 1])
    assert divergence["kendall"] == pytest.approx(stats.kendalltau(divergence["scores"], reference)[0])
    assert set(divergence["without_adaptation"]) == {"pearson", "kendall"}
    assert metrics["compute_negative_energy"]["pearson"] == pytest.approx(-metrics["compute_energy"]["pearson"])
    assert search_report["fitness"] == max(
        metrics, key=lambda name: metrics[name]["pearson"] + metrics[name]["kendall"]
    )


def test_training_steps_do_not_leak_between_candidates_or_into_the_result(dense, data):
    result = run_search(copy.deepcopy(dense).train(), data, {"adapt_steps": 2})
    assert result.model.training
    assert all(torch.isin(p, dense.get_parameter(name)).all() for name, p in result.model.named_parameters())


def test_a_fitness_of_nan_ranks_last(dense, data, evaluated):
    def score_third_candidate(outputs, labels):
        return -1e9 if len(evaluated) == 3 else math.nan

    report = run_search(dense, data, {"fitness": score_third_candidate}).report
    assert tuple(group.after for group in report.groups) == evaluated[2][0]
    json.dumps(report.to_dict(), allow_nan=False)


def test_a_killed_search_resumes_to_the_same_result(dense, data, evaluated, tmp_path, monkeypatch):
    uninterrupted, total = run_search(dense, data), len(evaluated)
    measure = fitness.FitnessEvaluator._score_outputs

    def measure_or_interrupt(self, *args):
        if len(evaluated) == total + 11:
            raise KeyboardInterrupt
        return measure(self, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fitness.FitnessEvaluator, "_score_outputs", measure_or_interrupt)
        run_search(dense, data, workdir=tmp_path)
    resumed = run_search(dense, data, workdir=tmp_path)
    assert len(evaluated) == 2 * total + 1
    assert resumed.report.search == uninterrupted.report.search
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), atol=0, rtol=0)


def test_a_workdir_from_another_run_is_refused(dense, data, tmp_path):
    run_search(dense, data, workdir=tmp_path)
    stored = (tmp_path / "journal.json").read_bytes()
    for changed_part, start_run in [
        ("weights", lambda: run_search(copy.deepcopy(dense).half(), data, workdir=tmp_path)),
        ("data", lambda: run_search(dense, data[::-1], workdir=tmp_path)),
        ("settings", lambda: run_search(dense, data, {"mutation": 0.1}, workdir=tmp_path)),
        ("data and settings", lambda: run_search(dense, data, workdir=tmp_path, seed=1)),
        ("settings", lambda: run_search(dense, data, workdir=tmp_path, max_macs=0.4)),
    ]:
        with pytest.raises(secateur.SecateurError, match=f"other {changed_part}"):
            start_run()
    assert (tmp_path / "journal.json").read_bytes() == stored
    (tmp_path / "journal.json").write_bytes(stored[:50])
    with pytest.raises(secateur.SecateurError, match="cannot be read"):
        run_search(dense, data, workdir=tmp_path)


def test_one_shot_validation_data_guides_the_search_and_is_scored_in_full(dense, data):
    assert run_search(dense, data, {"score_samples": 16}, val_data=iter(data)).report.metrics["val"]["samples"] == 64


def test_a_space_with_one_individual_terminates():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    assert run_search(model, [torch.randn(8, 4)]).report.search["history"][-1]["evaluations"] == 1


@pytest.mark.parametrize("name", ["lstm", "group_norm", "multihead_attention", "nested_outputs", "shared_module"])
def test_other_structures(name):
    build_model, make_batch = NETS[name]
    report = run_search(randomize_constants(build_model()), [make_batch(16)]).report
    assert math.isfinite(report.search["history"][-1]["best"])
    assert report.after.macs <= report.before.macs / 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"survivors": 7}, "survivors=7 cannot exceed population=6"),
        ({"population": 1, "survivors": 1}, "population=1"),
        ({"generations": -1}, "generations=-1"),
        ({"mutation": 0}, "mutation=0"),
        ({"fitness": "luck"}, "fitness='luck'"),
        ({"fitness": []}, r"fitness=\[\]"),
        ({"fitness": "accuracy"}, "fitness='accuracy' needs class labels"),
        ({"fitness": lambda outputs: 0}, "must map"),
    ],
)
def test_impossible_settings_are_named(dense, settings, message):
    with pytest.raises(secateur.SecateurError, match=message):
        run_search(dense, [make_images()], settings)
