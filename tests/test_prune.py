"""The guarantees of `prune`: budgets, determinism, and no changes to the caller's model, data or random state."""

import copy
import itertools
import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import (
    NETS,
    Net,
    build_conv_block,
    build_head,
    build_plain_cnn,
    build_residual_blocks,
    make_images,
    make_tokens,
)
from oracles import (
    assert_same_outputs,
    build_masked_dense,
    compute_relative_error,
    count_macs,
    count_params,
    randomize_constants,
)
from tiny_models import TINY
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import secateur
from secateur.checkpoint.history import get_history
from secateur.core.arithmetic import use_fast_matmul


def count_bytes(model):
    return sum(t.numel() * t.element_size() for t in [*model.parameters(), *model.buffers()])


FRACTIONS = st.none() | st.floats(0.05, 1.0)


@settings(max_examples=25)
@given(macs=st.floats(0.05, 1.0), params=FRACTIONS, size=FRACTIONS, search=st.sampled_from(["auto", "uniform"]))
def test_budgets_hold_and_the_tightest_is_met_within_two_points(macs, params, size, search):
    torch.manual_seed(0)
    dense, batch = randomize_constants(build_residual_blocks()), make_images(4)
    budgets = {"max_macs": macs, "max_params": params, "max_bytes": size}
    pruned = secateur.prune(dense, [batch], **budgets, search=search, recover="none").model
    counters = [lambda model: count_macs(model, batch), count_params, count_bytes]
    slack = [b - count(pruned) / count(dense) for b, count in zip(budgets.values(), counters, strict=True) if b]
    assert 0 <= min(slack) <= 0.02


def test_absolute_budgets():
    batch = make_images()
    pruned = secateur.prune(build_plain_cnn(), [batch], max_macs=1e6, max_params=15_000).model
    assert 0.9e6 < count_macs(pruned, batch[:1]) <= 1e6 or 14_000 < count_params(pruned) <= 15_000
    assert count_macs(pruned, batch[:1]) <= 1e6
    assert count_params(pruned) <= 15_000


@pytest.mark.parametrize("search", ["auto", "uniform"])
def test_a_budget_that_already_holds_changes_and_ranks_nothing(search, monkeypatch):
    monkeypatch.delattr("secateur.context.rank_units")
    dense = randomize_constants(build_plain_cnn())
    pruned = secateur.prune(dense, [make_images()], max_macs=1.0, search=search).model
    assert_same_outputs(pruned, dense, make_images(), tolerance=0)


@pytest.mark.parametrize(("structure", "multiple"), [("channels", 8), (secateur.Channels(align=32), 32)])
def test_widths_are_aligned(structure, multiple):
    dense = nn.Sequential(
        build_conv_block(3, 128), build_conv_block(128, 200), build_conv_block(200, 128), build_head(128)
    )
    pruned = secateur.prune(dense, [make_images()], max_macs=0.4, structure=structure).model
    assert [block[0].out_channels % multiple for block in pruned[:3]] == [0, 0, 0]


def test_uniform_prunes_every_group_by_the_same_ratio():
    dense = nn.Sequential(
        build_conv_block(3, 128), build_conv_block(128, 256), build_conv_block(256, 128), build_head(128)
    )
    report = secateur.prune(dense, [make_images()], max_macs=0.26, search="uniform").report
    assert [group.after / group.before for group in report.groups] == pytest.approx([0.5] * 3, abs=0.07)


def build_redundant_mlp():
    """The first hidden layer is 16 neurons and three rescaled copies of each."""
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    scales = torch.rand(64) + 0.5
    model[0].weight.data = model[0].weight.data[:16].repeat(4, 1) * scales[:, None]
    model[0].bias.data = model[0].bias.data[:16].repeat(4) * scales
    return model


def test_the_default_finds_redundant_neurons_and_repairs_their_loss():
    dense = build_redundant_mlp()
    pruned = secateur.prune(dense, [torch.randn(4096, 32)], max_macs=0.55, samples=4096, keep="4").model
    (axis,) = get_history(pruned).tensors["0.bias"]
    assert sorted(index % 16 for index in axis.kept) == list(range(16))
    assert compute_relative_error(pruned, dense, torch.randn(256, 32)) < 1e-3


def test_no_recovery_keeps_weights_bit_for_bit():
    dense = randomize_constants(build_plain_cnn())
    pruned = secateur.prune(dense, [make_images()], max_macs=0.5, recover="none").model
    for name, tensor in dense.state_dict().items():
        for axis in get_history(pruned).tensors.get(name, []):
            tensor = tensor.index_select(axis.dim, torch.tensor(axis.kept))
        assert torch.equal(pruned.state_dict()[name], tensor)


def test_bn_recovery_matches_the_statistics_of_the_pruned_network():
    batch = make_images(16)
    pruned = secateur.prune(randomize_constants(build_plain_cnn()), [batch], max_macs=0.5, recover="bn").model
    features = pruned[1][0](pruned[0](batch)).detach()
    torch.testing.assert_close(pruned[1][1].running_mean, features.mean((0, 2, 3)), atol=1e-2, rtol=0)
    torch.testing.assert_close(pruned[1][1].running_var, features.var((0, 2, 3)), atol=0, rtol=1e-2)


@pytest.mark.parametrize("name", ["residual_blocks", "attention_fused_sdpa_8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions(name, dtype):
    build_model, make_batch = NETS[name]
    dense, data = randomize_constants(build_model()).to(dtype), [make_batch(64)]
    unrepaired, repaired = (
        secateur.prune(dense, data, max_macs=0.6, recover=method).model for method in ("none", "repair")
    )
    assert {parameter.dtype for parameter in repaired.parameters()} == {dtype}
    test_input = data[0].to(dtype) if data[0].is_floating_point() else data[0]
    assert compute_relative_error(repaired, dense, test_input) < compute_relative_error(unrepaired, dense, test_input)


def test_one_seed_gives_one_result_even_with_a_shuffling_loader():
    dense = randomize_constants(build_residual_blocks())
    loader = DataLoader(TensorDataset(make_images(96)), batch_size=16, shuffle=True)
    first, repeated, other = (
        secateur.prune(dense, loader, max_macs=0.5, samples=48, seed=seed).model(torch.ones(1, 3, 8, 8))
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


def test_the_caller_keeps_model_modes_data_and_random_state():
    dense = nn.Sequential(nn.ReLU(inplace=True), *build_plain_cnn()).train()
    dense[2].eval()
    dense[1][0].weight.requires_grad = False
    data = [make_images()]
    weights, original = copy.deepcopy(dense.state_dict()), data[0].clone()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()

    pruned = secateur.prune(dense, data, max_macs=0.5).model

    torch.testing.assert_close(dense.state_dict(), weights, atol=0, rtol=0)
    assert torch.equal(data[0], original)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states[1:]
    for model in dense, pruned:
        assert (model.training, model[1].training, model[2].training) == (True, True, False)
        assert (model[1][0].weight.requires_grad, model[2][0].weight.requires_grad) == (False, True)
        assert all(parameter.grad is None for parameter in model.parameters())
    assert not {t.data_ptr() for t in dense.state_dict().values()} & {
        t.data_ptr() for t in pruned.state_dict().values()
    }


def test_the_result_trains_even_when_pruned_under_inference_mode():
    dense = build_plain_cnn()
    with torch.inference_mode():
        pruned = secateur.prune(dense, [make_images()], max_macs=0.5).model
    pruned(make_images()).sum().backward()
    assert pruned[0][0].weight.grad.any()


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = build_plain_cnn()

    def forward(self, x, shift, scale=1.0):
        return self.body(x * scale + shift)


@pytest.mark.parametrize(
    "make_batch",
    [
        lambda x, y: (x, x),
        lambda x, y: [x, x, y],
        lambda x, y: {"x": x, "shift": x, "scale": 2.0, "labels": y},
        lambda x, y: ({"x": x, "shift": x}, y),
    ],
)
def test_forms_of_batch(make_batch):
    batch = make_batch(make_images(20), torch.randint(5, (20,)))
    report = secateur.prune(TwoInputs(), [batch], max_macs=0.5, test_data=[batch]).report
    assert report.after.macs <= report.before.macs / 2
    assert report.metrics["test"]["samples"] == 20


def test_infinite_ragged_streams_are_read_only_as_far_as_needed():
    def generate_batches():
        for size in itertools.cycle([8, 5, 12]):
            yield make_tokens(7, size)

    assert secateur.prune(NETS["lstm"][0](), generate_batches(), max_macs=0.5, samples=70).report.samples == 70


def test_padding_does_not_count_in_the_statistics():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = NETS["gated_mlp_with_rms_norm"][0]()

        def forward(self, ids, attention_mask):
            return (self.body(ids) * attention_mask[..., None]).sum(1)

    dense, ids, mask = Masked(), make_tokens(64), (torch.arange(8) < 5).long().repeat(64, 1)
    first, second = (
        secateur.prune(dense, [{"ids": ids.where(mask == 1, pad), "attention_mask": mask}], max_macs=0.5).model
        for pad in (0, 7)
    )
    assert_same_outputs(first, second, {"ids": ids, "attention_mask": mask}, tolerance=1e-3)


@pytest.mark.parametrize("batch", [torch.zeros(16, 3, 8, 8), torch.ones(16, 3, 8, 8), make_images(16, 1)])
def test_degenerate_data_still_gives_bounded_outputs(batch):
    dense = randomize_constants(build_plain_cnn())
    dense[1][1].weight.data[:20] = 0
    assert (
        secateur.prune(dense, [batch], max_macs=0.5).model(make_images()).abs().max()
        < 10 * dense(make_images()).abs().max()
    )


def test_keep_takes_names_and_globs():
    result = secateur.prune(build_plain_cnn(), [make_images()], max_macs=0.6, keep=["0", "3.*"])
    assert [block[0].out_channels for block in result.model[:3]] == [32, 37, 32]
    assert ("0.0", "it is named by `keep`") in [(item.module, item.reason) for item in result.report.frozen]


def test_the_report_is_json_and_its_accuracy_is_right():
    dense, batch = randomize_constants(build_plain_cnn()), make_images(40)
    labels = dense(batch).argmax(1)
    labels[:10] = (labels[:10] + 1) % 5
    result = secateur.prune(
        dense, [batch], max_macs=0.5, test_data=[(batch[:25], labels[:25]), (batch[25:], labels[25:])]
    )
    report = json.loads(json.dumps(result.report.to_dict(), allow_nan=False))
    assert report["before"]["test_score"] == 0.75
    assert report["after"]["test_score"] == pytest.approx((result.model(batch).argmax(1) == labels).float().mean())
    assert report["search"] == {"name": "auto", "history": []}
    assert [g["after"] for g in report["groups"]] == [block[0].out_channels for block in result.model[:3]]
    assert "75.00%" in str(result.report)


def test_the_minimum_cost_is_reachable_and_nothing_below_it_is():
    dense, data = build_plain_cnn(), [make_images()]
    floor = secateur.inspect(dense, data).floor.macs
    assert count_macs(secateur.prune(dense, data, max_macs=floor).model, data[0][:1]) == floor
    with pytest.raises(secateur.BudgetError, match=f"{floor:,} MACs"):
        secateur.prune(dense, data, max_macs=floor - 1)


def test_data_parallel_is_returned_wrapped():
    dense = randomize_constants(build_plain_cnn())
    pruned = secateur.prune(nn.DataParallel(dense), [make_images()], max_macs=0.5, recover="none").model
    assert isinstance(pruned, nn.DataParallel)
    assert_same_outputs(pruned.module.cpu(), build_masked_dense(dense.cpu(), pruned.module), make_images())


def test_a_compiled_model_is_returned_compiled():
    dense = randomize_constants(build_plain_cnn())
    compiled = torch.compile(dense, backend="eager")
    pruned = secateur.prune(compiled, [make_images()], max_macs=0.5, recover="none").model
    assert isinstance(pruned, type(compiled))
    assert_same_outputs(pruned, build_masked_dense(dense, pruned._orig_mod), make_images())


def test_a_diffusion_unet_works_through_forward():
    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.time = nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, 32))
            self.down, self.middle, self.up = build_conv_block(3, 32), build_conv_block(32, 32), nn.Conv2d(64, 3, 1)

        def forward(self, x, step):
            skip = self.down(x) + self.time(step.expand(len(x), 1) / 100)[:, :, None, None]
            return self.up(torch.cat([self.middle(skip), skip], 1))

    dense, step = randomize_constants(UNet()), torch.tensor(30.0)
    data = [{"noisy": make_images(20), "step": step, "caption": ["a cat"] * 20}]
    pruned = secateur.prune(
        dense, data, forward=lambda m, b: m(b["noisy"], b["step"]), max_macs=0.5, recover="none"
    ).model
    assert_same_outputs(pruned, build_masked_dense(dense, pruned), (make_images(), step))


def test_layers_with_large_inputs_are_repaired_on_as_many_samples_as_fit(monkeypatch):
    dense, data = randomize_constants(build_residual_blocks()), [make_images(16) for _ in range(8)]
    monkeypatch.setattr("secateur.graph.layerwise.MEMORY_ALLOWANCE", 2**20)
    unrepaired, repaired = (
        secateur.prune(dense, data, max_macs=0.5, recover=method).model for method in ("none", "repair")
    )
    assert (
        compute_relative_error(repaired, dense, make_images(32))
        < compute_relative_error(unrepaired, dense, make_images(32)) / 2
    )


def test_grouped_queries_keep_more_than_one_query_head_per_group():
    build_model, make_batch = TINY["llama_few_kv"]
    pruned = secateur.prune(build_model(), [make_batch()], max_macs=0.35, keep="*.embed_tokens", search="uniform").model
    assert pruned.model.layers[0].self_attn.num_key_value_groups == 2


def test_a_width_that_fails_only_when_chosen_is_not_pruned():
    def forward(m, x):
        hidden = m.first(x)
        assert hidden.shape[1] > 24, "too narrow"
        return m.rest(hidden)

    dense = Net(forward, first=build_conv_block(3, 32), rest=nn.Sequential(build_conv_block(32, 64), build_head(64)))
    result = secateur.prune(dense, [make_images()], max_macs=0.3, search="uniform")
    assert result.model.first[0].out_channels == 32
    assert result.report.after.macs <= 0.3 * result.report.before.macs
    assert any("too narrow" in item.reason for item in result.report.frozen)


def test_fast_matmul_is_accurate_and_restores_the_precision():
    a, b = torch.randn(2, 256, 256)
    with use_fast_matmul():
        actual = a @ b
    torch.testing.assert_close(actual.double(), a.double() @ b.double(), atol=2e-4, rtol=0)
    assert torch.get_float32_matmul_precision() == "highest"
