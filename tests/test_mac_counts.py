"""Every operator that applies weights is counted, or a MAC budget is refused."""

import pytest
import torch
from nets import Net, embed_in_cnn, make_images
from oracles import assert_same_outputs, build_masked_dense, count_macs, randomize_constants
from torch import nn
from torchvision.ops import DeformConv2d

import secateur
from secateur.calibration.reader import BatchReader
from secateur.cost.coverage import check_mac_coverage
from secateur.graph.dependency_graph import build_graph


def define_linear_operator(name, signature=None):
    @torch.library.custom_op(f"secateur_tests::{name}", mutates_args=())
    def apply_weight(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return (x[:, None] * weight).sum(2)

    if signature:
        secateur.register_rule(apply_weight, signature)
    return apply_weight


UNREGISTERED_LINEAR = define_linear_operator("unregistered_linear")
REGISTERED_LINEAR = define_linear_operator("registered_linear", "bi, oi -> bo")
PINNED_LINEAR = define_linear_operator("pinned_linear", "b_, o_ -> bo")


def build_mlp(forward, weight_shape=(32, 32), **members):
    block = Net(forward, weight=nn.Parameter(torch.randn(weight_shape) / 6), **members)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), block, nn.ReLU(), nn.Linear(32, 4)).eval()


def build_cell_mlp(cell_class):
    def run_cell(module, x):
        state = module.cell(x, module.cell(x))
        return (state[0] if isinstance(state, tuple) else state) @ module.weight

    return build_mlp(run_cell, cell=cell_class(32, 32))


def build_model_graph(model):
    return build_graph(model, [BatchReader(model).convert_batch(torch.randn(4, 8))])


def run_conv_tbc(module, x):
    return torch.conv_tbc(torch.stack([x, x.sin()]), module.weight, module.bias, 1).sum(0)


def run_addbmm(module, x):
    return torch.addbmm(x, torch.stack([x, x.sin()]), module.weight)


MODELS = {
    "addbmm": lambda: build_mlp(run_addbmm, (2, 32, 32)),
    "addmv": lambda: build_mlp(lambda m, x: x * torch.addmv(x.sum(1), x, m.weight)[:, None], (32,)),
    "conv_tbc": lambda: build_mlp(run_conv_tbc, (3, 32, 32), bias=nn.Parameter(torch.randn(32))),
    "lstm_cell": lambda: build_cell_mlp(nn.LSTMCell),
    "gru_cell": lambda: build_cell_mlp(nn.GRUCell),
    "rnn_cell": lambda: build_cell_mlp(nn.RNNCell),
}


@pytest.mark.parametrize("name", MODELS)
def test_mac_counts_equal_the_flop_counter(name):
    dense, batch = MODELS[name](), torch.randn(16, 8)
    result = secateur.prune(dense, [batch], max_macs=0.7)
    expected = [count_macs(model, batch[:1]) for model in (dense, result.model)]
    assert [result.report.before.macs, result.report.after.macs] == expected
    assert expected[1] <= 0.7 * expected[0]


def test_bilinear_layers_are_counted_and_pruned():
    def count_expected_macs(model):
        outputs, first, second = model[2].layer.weight.shape
        return 8 * first + outputs * (first * second + second) + outputs * 4

    dense, batch = (build_mlp(lambda m, x: m.layer(x, x.sin()), (), layer=nn.Bilinear(32, 32, 32)), torch.randn(16, 8))
    result = secateur.prune(dense, [batch], max_macs=0.5, recover="none")
    assert result.report.before.macs == count_expected_macs(dense)
    assert result.report.after.macs == count_expected_macs(result.model) <= count_expected_macs(dense) / 2
    assert_same_outputs(result.model, build_masked_dense(dense, result.model), batch)


def test_a_registered_matrix_product_is_counted():
    dense = build_mlp(lambda m, x: REGISTERED_LINEAR(x, m.weight))
    check_mac_coverage(build_model_graph(dense), {"macs": 0.5})
    result = secateur.prune(dense, [torch.randn(16, 8)], max_macs=0.5)
    outputs, inputs = result.model[2].weight.shape
    assert result.report.before.macs == 8 * 32 + 32 * 32 + 32 * 4
    assert result.report.after.macs == 8 * inputs + inputs * outputs + outputs * 4


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 1), (1, 4)])
def test_deformable_convolutions_are_counted_and_pruned(groups, offset_groups):
    block = Net(
        lambda m, x: m.conv(x, m.offsets(x)),
        conv=DeformConv2d(32, 32, 3, padding=1, groups=groups),
        offsets=nn.Conv2d(32, 18 * offset_groups, 1),
    )
    dense, batch = randomize_constants(embed_in_cnn(block)), make_images()
    result = secateur.prune(dense, [batch], max_macs=0.5, search="uniform", recover="none")
    expected = [count_macs(model, batch[:1]) for model in (dense, result.model)]
    assert [result.report.before.macs, result.report.after.macs] == expected
    assert max(result.model[1].conv.in_channels, result.model[1].conv.out_channels) < 32
    assert_same_outputs(result.model, build_masked_dense(dense, result.model), batch)


@pytest.mark.parametrize(
    ("forward", "operator_name"),
    [
        (lambda m, x: UNREGISTERED_LINEAR(x, m.weight), "secateur_tests.unregistered_linear"),
        (lambda m, x: UNREGISTERED_LINEAR(x, m.weight.T.tanh()), "secateur_tests.unregistered_linear"),
        (lambda m, x: UNREGISTERED_LINEAR(x[x[:, 0] >= 0], m.weight), "secateur_tests.unregistered_linear"),
        (lambda m, x: PINNED_LINEAR(x, m.weight), "secateur_tests.pinned_linear"),
        (lambda m, x: torch.cdist(x, m.weight, p=1), "aten._cdist_forward"),
    ],
)
def test_only_a_mac_budget_is_refused_for_a_weight_operator_without_a_formula(forward, operator_name):
    graph = build_model_graph(build_mlp(forward))
    check_mac_coverage(graph, {"params": 0.9, "bytes": 0.9})
    with pytest.raises(secateur.BudgetError, match=f"{operator_name}.* in '2' .* matrix '2.weight'"):
        check_mac_coverage(graph, {"macs": 0.9, "params": 0.9})


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x.cummax(1).values @ m.weight,
        lambda m, x: x @ m.weight.matrix_exp(),
        lambda m, x: x + m.weight.take((x > 0).long()),
    ],
)
def test_operators_that_do_not_multiply_activations_by_weights_allow_a_mac_budget(forward):
    graph = build_model_graph(build_mlp(forward))
    assert not all(link.has_cost_formula for link in graph.trace.op_contexts)
    check_mac_coverage(graph, {"macs": 0.9})
