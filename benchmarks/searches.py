"""The genetic search's speed, convergence and fitness, and all searches side by side, at half the MACs."""

import copy
import math
import statistics

import cifar
import data
import numpy as np
import torch
import torch_pruning as tp

import secateur
from secateur import Genetic, Minkowski
from secateur.config import parse_config
from secateur.pipeline.stages import build_context
from secateur.search.genetic_operators import GeneticOperators, select_problem
from secateur.structures.channels import ChannelPruner

SEEDS = 0, 1, 2


def _build_problem(model, batches, seed, keep=()):
    context = build_context(model, batches, parse_config(keep=keep, seed=seed))
    return select_problem(ChannelPruner.from_context(context).create_problems({"macs": 0.5}))


def _draw_random_widths(problem, count, seed):
    operators = GeneticOperators(problem, 0, [seed, 99])
    return [np.array(widths) for widths in operators.draw_unseen(operators.draw_individual, count, set())]


def _evaluate_with_torch_pruning(model, widths, adaptation_batches, scoring_batches):
    pruned = copy.deepcopy(model)
    with torch.enable_grad():
        graph = tp.DependencyGraph().build_dependency(pruned, example_inputs=adaptation_batches[0][0][:1])
    for block, width in zip((m for m in pruned.modules() if isinstance(m, cifar.Block)), widths, strict=True):
        prune_indices = block.conv1.weight.flatten(1).norm(dim=1).argsort()[: block.conv1.out_channels - width]
        if len(prune_indices):
            graph.get_pruning_group(block.conv1, tp.prune_conv_out_channels, prune_indices.tolist()).prune()
    torch.optim.swa_utils.update_bn(adaptation_batches, pruned)
    return sum(float(torch.nn.functional.cross_entropy(pruned(x), y)) for x, y in scoring_batches)


@torch.no_grad()
def benchmark_throughput(data_directory):
    model, train, _ = cifar.load_resnet(data_directory, 1024)
    data.print_header("Seed", "Secateur, candidates/s", "Baseline, candidates/s", "Ratio")
    for seed in SEEDS:
        # The blocks' inner widths only, since Torch-Pruning cannot prune through a padded shortcut.
        problem = _build_problem(model, train, seed, keep=["*.bn2"])
        evaluator = Genetic(fitness="loss").create_evaluator(problem)
        population = _draw_random_widths(problem, 24, seed)
        samples = [
            [(batch.inputs[0][0], batch.labels) for batch in batches]
            for batches in (evaluator.runner.adaptation_batches, evaluator.runner.scoring_batches)
        ]
        secateur_seconds = data.time_call(evaluator.score_adapted, population)[1]
        baseline_seconds = sum(
            data.time_call(_evaluate_with_torch_pruning, model, widths, *samples)[1] for widths in population
        )
        data.print_row(
            seed,
            f"{24 / secateur_seconds:.1f}",
            f"{24 / baseline_seconds:.1f}",
            f"{baseline_seconds / secateur_seconds:.1f}",
        )


@torch.no_grad()
def benchmark_convergence(data_directory):
    model, train, _ = cifar.load_resnet(data_directory, 1024)
    data.print_header(
        "Seed", "Best of 200 random width vectors, KL", "Evaluations to match it", "KL after 96 evaluations"
    )
    for seed in SEEDS:
        problem, search = _build_problem(model, train, seed), Genetic(random_start=True)
        history = search.solve_widths([problem]).history
        best = max(
            scores["divergence"]
            for scores in search.create_evaluator(problem).score_adapted(_draw_random_widths(problem, 200, seed))
        )
        matched = next((entry["evaluations"] for entry in history if entry["best"] >= best), "not matched")
        data.print_row(seed, f"{-best:.3f}", matched, f"{-history[-1]['best']:.3f}")


def benchmark_fitness(data_directory):
    model, train, _ = cifar.load_resnet(data_directory, 10240)
    search = Genetic(
        fitness="select", score_samples=2048, reference_epochs=0.5, population=2, survivors=1, generations=0
    )
    data.print_header(
        "Seed", "Metric", "Pearson", "Kendall", "Pearson, unadapted", "Kendall, unadapted", "Trained accuracy"
    )
    for seed in SEEDS:
        search_report = secateur.prune(
            model, train, max_macs=0.5, search=search, samples=10240, recover="none", seed=seed
        ).report.search
        reference = search_report["selection"]["reference_scores"]
        for name, metric in search_report["selection"]["metrics"].items():
            correlations = [
                f"{variant[statistic]:.2f}"
                for variant in (metric, metric["without_adaptation"])
                for statistic in ("pearson", "kendall")
            ]
            title = f"{name} (chosen)" if name == search_report["fitness"] else name
            data.print_row(seed, title, *correlations, f"{min(reference):.1%} to {max(reference):.1%}")


def _compare_searches(model, train, test, genetic, seeds, recoveries):
    methods = {
        "uniform": {"search": "uniform"},
        **{f"threshold, p={p}": {"search": "threshold", "importance": Minkowski(p=p)} for p in (0, 1, 2, math.inf)},
        "auto": {},
        "genetic": {"search": genetic},
    }
    print(f"dense: {data.compute_score(model, test):.1f}")
    data.print_header("Search", *(f"Accuracy, {recover}" for recover in recoveries), "Seconds")
    for name, settings in methods.items():
        cells = []
        for recover in recoveries:
            results = [
                secateur.prune(model, train, max_macs=0.5, recover=recover, seed=seed, **settings) for seed in seeds
            ]
            scores = [data.compute_score(result.model, test) for result in results]
            cells.append(
                f"{statistics.mean(scores):.1f}" + (f" ± {statistics.stdev(scores):.1f}" if len(seeds) > 1 else "")
            )
        data.print_row(name, *cells, f"{statistics.mean(result.report.seconds for result in results):.0f}")


def compare_on_resnet20(data_directory):
    _compare_searches(*cifar.load_resnet(data_directory, 1024), Genetic(), SEEDS, ["bn", "repair"])


def compare_on_distilbert(data_directory):
    _compare_searches(
        *data.load_sst2(data_directory, 512),
        Genetic(adapt_samples=64, score_samples=128, generations=4),
        SEEDS[:1],
        ["repair"],
    )


def main():
    parts = {
        "speed": benchmark_throughput,
        "convergence": benchmark_convergence,
        "fitness": benchmark_fitness,
        "resnet20": compare_on_resnet20,
        "distilbert": compare_on_distilbert,
    }
    parser = data.create_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    print(data.describe_machine())
    for part in arguments.parts:
        print(f"\n{part}\n")
        parts[part](arguments.data)


if __name__ == "__main__":
    main()
