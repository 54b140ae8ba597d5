import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_same_outputs, compute_relative_error, count_macs, count_params, randomize_constants
from tiny_models import TINY
from torch import nn

import secateur
from secateur import Blocks, Minkowski
from secateur.importance.block_pruning import Reconstruction, compute_block_means
from secateur.search.densities import CANDIDATE_DENSITIES, DensityAllocator, DensityOptions
from secateur.sparse.layers import BlockSparse

pytestmark = pytest.mark.usefixtures("simulated_clock")


def build_mlp():
    torch.manual_seed(0)
    return nn.Sequential(
        *(m for a, b in [(48, 96), (96, 96), (96, 96), (96, 10)] for m in (nn.Linear(a, b), nn.Tanh()))
    )[:-1]


def build_cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 30, 3, 2), nn.ReLU()
    return randomize_constants(nn.Sequential(*layers, nn.Conv2d(30, 30, 1), nn.Flatten(), nn.Linear(270, 5)))


def make_vectors(count=256):
    """Return correlated inputs, so that the kept weights can compensate for the pruned ones."""
    return torch.randn(count, 12) @ torch.randn(12, 48, generator=torch.Generator().manual_seed(0)) / 3


CASES = {
    "mlp": (build_mlp, make_vectors),
    "cnn": (build_cnn, lambda: nn.functional.interpolate(torch.randn(64, 3, 3, 3), 10, mode="bilinear")),
    **{n: TINY[n] for n in ("gpt2", "bert")},
}


def find_sparse_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, BlockSparse)}


def count_bytes(model):
    return sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("budget", "count_cost"), [("params", count_params), ("bytes", count_bytes)])
def test_stored_weights_meet_the_budget_and_the_result_saves(name, budget, count_cost, tmp_path):
    build_model, make_batch = CASES[name]
    model = build_model()
    before = copy.deepcopy(model)
    result = secateur.prune(model, [make_batch(), make_batch()], structure="blocks", **{f"max_{budget}": 0.7})
    assert 0.68 <= count_cost(result.model) / count_cost(model) <= 0.7
    assert getattr(result.report.after, budget) == count_cost(result.model)
    assert type(result.model) is type(model) and not find_sparse_layers(model)
    assert_same_outputs(model, before, make_batch(), 0)
    assert_same_outputs(result.model, secateur.densify(result.model), make_batch())
    result.save(tmp_path / "out")
    loaded = secateur.load(tmp_path / "out", model=build_model())
    assert find_sparse_layers(loaded).keys() == find_sparse_layers(result.model).keys()
    assert_same_outputs(loaded, result.model, make_batch(), 0)


def test_macs_count_stored_weights():
    result = secateur.prune(build_mlp(), [make_vectors()], structure="blocks", max_macs=0.3)
    stored = sum(p.numel() for name, p in result.model.named_parameters() if "bias" not in name)
    assert result.report.after.macs == stored <= 0.3 * count_macs(build_mlp(), make_vectors(1))


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_reconstruction_has_lower_error_than_no_recovery(name):
    build_model, make_batch = CASES[name]
    data, test_batch = [make_batch() for _ in range(4)], make_batch()
    unrepaired, repaired = (
        secateur.prune(build_model(), data, structure="blocks", max_params=0.3, recover=method).model
        for method in ("none", "repair")
    )
    assert compute_relative_error(repaired, build_model(), test_batch) < 0.7 * compute_relative_error(
        unrepaired, build_model(), test_batch
    )
    for key, weight in secateur.densify(unrepaired).named_parameters():
        assert ((weight == build_model().get_parameter(key)) | (weight == 0)).all()


@pytest.mark.parametrize("recover", ["none", "repair"])
def test_the_blocks_of_highest_mean_importance_are_kept(recover):
    structure, model = Blocks(sizes=[(4, 1)]), build_mlp()
    result = secateur.prune(
        model, [make_vectors()], structure=structure, max_params=0.4, importance=Minkowski(), recover=recover
    )
    layer = find_sparse_layers(result.model)["2"]
    means = model[2].weight.abs().view(24, 4, 96).mean(1)
    assert means[layer.mask()].min() >= means[~layer.mask()].max()


def test_a_ragged_block_averages_its_own_weights():
    assert compute_block_means(torch.tensor([[1.0], [3.0], [5.0]]), (2, 1)).tolist() == [[2], [5]]


def test_reconstruction_reaches_the_least_squares_optimum_for_a_fixed_pattern():
    inputs, matrix = torch.randn(200, 8) @ (torch.eye(8) + 0.3), torch.randn(1, 8)
    mask = torch.tensor([[1, 0, 1, 1, 0, 0, 1, 0]], dtype=torch.bool)
    actual = Reconstruction(inputs.T @ inputs).solve_weights(matrix, torch.ones(1), (1, 1), mask, rounds=200)[0]
    torch.testing.assert_close(
        actual[mask], torch.linalg.lstsq(inputs[:, mask[0]], inputs @ matrix.T).solution[:, 0], atol=1e-3, rtol=0
    )
    assert not actual[~mask].any()


def test_screening_and_evolution_are_reported():
    report = secateur.prune(build_mlp(), [make_vectors()], structure=Blocks(max_area=8), min_speedup=2).report
    space, history = report.search["space"], report.search["history"]
    assert space["initial"] == pytest.approx(space["shared"] * 4 / 3)
    assert space["shared"] > space["area"] >= space["latency"] >= space["screened"] > 0
    losses = [entry["best"] for entry in history]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0]
    blocks = {row["module"]: row["block"] for row in report.blocks}
    assert blocks["2"] == blocks["4"] and all(math.prod(block or [1]) <= 8 for block in blocks.values())
    assert len({row["sparsity"] for row in report.blocks}) > 1


def test_a_size_budget_keeps_latency_near_the_fastest_initial_candidate():
    history = secateur.prune(build_mlp(), [make_vectors()], structure="blocks", max_params=0.3).report.search["history"]
    assert history[0]["latency_ms"] < history[-1]["latency_ms"] <= 1.1 * history[0]["latency_ms"]


def test_a_layer_that_would_be_slower_stays_dense(simulated_clock):
    simulated_clock.sparse_overhead = 2000 * 256
    result = secateur.prune(build_mlp(), [make_vectors()], structure="blocks", max_params=0.4, keep="0")
    assert find_sparse_layers(result.model).keys() == {"2", "4"}


def test_training_keeps_the_pattern():
    data, test_batch = [make_vectors(32) for _ in range(16)], make_vectors()
    untrained, trained = (
        secateur.prune(build_mlp(), data, structure="blocks", max_params=0.3, recover="none", epochs=n).model
        for n in (0, 4)
    )
    assert all(
        torch.equal(layer.mask(), trained.get_submodule(n).mask()) for n, layer in find_sparse_layers(untrained).items()
    )
    assert compute_relative_error(trained, build_mlp(), test_batch) < compute_relative_error(
        untrained, build_mlp(), test_batch
    )


def test_a_workdir_caches_the_loss_measurements(tmp_path, monkeypatch):
    arguments = {"data": [make_vectors()], "structure": "blocks", "max_params": 0.3, "workdir": tmp_path}
    first = secateur.prune(build_mlp(), **arguments)
    monkeypatch.setattr("secateur.structures.blocks.measure_losses", None)
    assert_same_outputs(secateur.prune(build_mlp(), **arguments).model, first.model, make_vectors(), 0)


@pytest.mark.parametrize("data", [torch.zeros(16, 48), torch.ones(16, 48)])
def test_constant_data_gives_a_finite_model(data):
    assert (
        secateur.prune(build_mlp(), [data], structure="blocks", max_params=0.4).model(make_vectors()).isfinite().all()
    )


@settings(max_examples=40)
@given(st.integers(1, 6), st.floats(0.02, 1), st.floats(0.02, 1), st.integers(0, 99))
def test_densities_meet_every_limit(count, fraction_a, fraction_b, seed):
    rng, kept = np.random.default_rng(seed), np.append(CANDIDATE_DENSITIES, 1)
    sizes = {name: rng.uniform(1, 50, count) for name in "ab"}
    options = [
        {
            (1, 1): DensityOptions(
                np.arange(len(CANDIDATE_DENSITIES)),
                rng.uniform() * (1 - kept) ** 3,
                {n: layer_sizes[index] * (1 - kept) for n, layer_sizes in sizes.items()},
            )
        }
        for index in range(count)
    ]
    dense = {name: layer_sizes.sum() for name, layer_sizes in sizes.items()}
    allocation = DensityAllocator(options, dense).allocate_densities(
        [(1, 1)] * count, {"a": fraction_a * dense["a"], "b": fraction_b * dense["b"]}
    )
    densities = np.array([kept[-1 if index is None else index] for index in allocation.kept])
    assert densities @ sizes["a"] <= fraction_a * dense["a"] + 1e-9
    assert densities @ sizes["b"] <= fraction_b * dense["b"] + 1e-9


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_mixed_removes_channels_and_blocks_under_one_budget(name, tmp_path, monkeypatch):
    monkeypatch.setattr("secateur.structures.composite._SPLIT_POWERS", [0.5])
    model, make_batch = TINY[name][0](), TINY[name][1]
    result = secateur.prune(model, [make_batch() for _ in range(4)], structure="mixed", max_params=0.45)
    assert 0.43 <= count_params(result.model) / count_params(model) <= 0.45
    assert result.report.after.bytes == count_bytes(result.model)
    assert find_sparse_layers(result.model) and any(group.after < group.before for group in result.report.groups)
    result.save(tmp_path / "out")
    assert_same_outputs(secateur.load(tmp_path / "out"), result.model, make_batch(), 0)


def test_mixed_drops_a_branch_that_only_adds_a_constant(simulated_clock, monkeypatch):
    monkeypatch.setattr("secateur.structures.composite._SPLIT_POWERS", [0.9, 1.0])
    simulated_clock.overhead = 100_000
    model, make_batch = TINY["bert"][0](), TINY["bert"][1]
    constant_layer = model.bert.encoder.layer[1].output.dense
    constant_layer.weight.data *= 1e-4
    constant_layer.bias.data.normal_()
    result = secateur.prune(model, [make_batch() for _ in range(4)], structure="mixed", min_speedup=1.3)
    assert "bert.encoder.layer.1.output.dense" in result.report.dropped
    assert result.report.after.params == count_params(result.model)
    assert result.report.after.bytes == count_bytes(result.model)
    assert compute_relative_error(result.model, model, make_batch(32)) < 0.02
    assert len(result.report.search["splits"]) > 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_params": 0.001}, r"out of reach with blocks: the floor is [\d,]+ parameters"),
        ({"min_speedup": 500}, r"out of reach: the smallest model takes .* a speed-up of \d"),
        ({"max_params": 0.5, "keep": "*"}, "no layer that can be block-sparse"),
        ({"max_params": 0.5, "search": "genetic"}, "have their own search"),
        ({"max_params": 0.5, "runtime": "onnxruntime"}, "without block-sparse kernels"),
        ({"max_params": 0.5, "structure": Blocks(sizes=[(3, 5)])}, r"no kernel for blocks of \(3, 5\)"),
    ],
)
def test_refusals_name_the_cause(arguments, message):
    with pytest.raises(secateur.SecateurError, match=message):
        secateur.prune(build_mlp(), [make_vectors()], **{"structure": "blocks"} | arguments)


def test_a_sparse_model_is_not_pruned_again():
    sparse = secateur.prune(build_mlp(), [make_vectors()], structure="blocks", max_params=0.5).model
    with pytest.raises(secateur.ModelError, match="densify"):
        secateur.prune(sparse, [make_vectors()], max_params=0.5)
