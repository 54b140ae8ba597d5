"""Minkowski importance and thresholds, against manually computed values."""

import math

import pytest
import torch
from nets import NETS, Net, build_plain_cnn, build_residual_blocks, make_images
from oracles import assert_same_outputs, build_masked_dense, count_macs, randomize_constants
from torch import nn
from torch.nn.utils import prune as unstructured

import secateur
from secateur import Minkowski, Threshold
from secateur.checkpoint.history import get_history

#  row   p=0   p=1   p=2    p=inf
#   0     4    4.0   2.00    1.0
#   1     3    7.5   4.33    2.5
#   2     2    6.8   4.81    3.4
#   3     1    4.5   4.50    4.5
ROWS = torch.tensor([[1, -1, 1, 1], [2.5, 0, -2.5, 2.5], [0, 3.4, 0, -3.4], [0, 0, -4.5, 0]])


def build_mlp(rows=ROWS):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Identity(), nn.Linear(4, 2, bias=False))
    model[0].weight.data = rows.clone()
    return model


def find_kept_channels(model, importance, value, data=None, name="0.weight"):
    data = data or [torch.randn(8, 4)]
    pruned = secateur.prune(model, data, importance=importance, search=Threshold(value), recover="none").model
    axes = [axis for axis in get_history(pruned).tensors.get(name, []) if axis.dim == 0]
    return axes[0].kept if axes else "all"


@pytest.mark.parametrize(
    ("p", "value", "expected"),
    [(0, 3.5, [0]), (1, 7, [1]), (2, 4.6, [2]), (math.inf, 4, [3]), (3, 4, [2, 3]), (0.5, 14, [0, 1]), (500, 4, [3])],
)
def test_each_norm_keeps_a_different_channel(p, value, expected):
    assert find_kept_channels(build_mlp(), Minkowski(p=p), value) == expected


@pytest.mark.parametrize(
    ("p", "value", "expected"), [(0, 2, [0, 1]), (1, 4.5, [1, 2]), (2, 2, [1, 2, 3]), (2, 1.99, "all")]
)
def test_a_channel_at_the_threshold_is_pruned(p, value, expected):
    assert find_kept_channels(build_mlp(), Minkowski(p=p), value) == expected


def test_no_group_is_emptied():
    assert find_kept_channels(build_mlp(), Minkowski(), 100) == [2]


def test_coupled_layers_pool_their_weights():
    first, second = (nn.Linear(4, 4, bias=False) for _ in range(2))
    first.weight.data, second.weight.data = (
        torch.diag(torch.tensor([3.0, 0, 4.5, 1])),
        torch.diag(torch.tensor([4.0, 4.9, 0, 1])),
    )
    model = Net(lambda m, x: m.out(m.first(x) + m.second(x)), first=first, second=second, out=nn.Linear(4, 2))
    assert find_kept_channels(model, Minkowski(), 4.95, name="first.weight") == [0]  # 5, 4.9, 4.5 and 1.41
    assert find_kept_channels(model, Minkowski(p=math.inf), 4, name="first.weight") == [1, 2]


def test_activation_weighs_by_the_input():
    inputs = torch.tensor([[0.0, 2, 0, 0], [0, -2, 0, 0]])  # importances: 2, 0, 6.8, 0
    assert find_kept_channels(build_mlp(), Minkowski("activation"), 1.9, [inputs]) == [0, 2]


@pytest.mark.parametrize(
    ("metric", "value", "expected"),
    [
        ("gradient", 1.2, [2, 3]),
        ("gradient", 1.7, [3]),
        ("taylor", 1.7, [0, 3]),
        ("fisher", 3.9, [0, 3]),
        ("fisher", 4.1, [0]),
    ],
)
def test_gradient_metrics(metric, value, expected):
    # The logits are 0, so the gradient is -(1, 2, 3, 4) / 2 in the first column: w * g = (-2.5, -1, 1.5, 2).
    model = build_mlp(torch.tensor([[5.0, 0, 0, 0], [1, 0, 0, 0], [-1, 0, 0, 0], [-1, 0, 0, 0]]))
    model[2].weight.data = torch.tensor([[1.0, 2, 3, 4], [0, 0, 0, 0]])
    data = [(torch.eye(4)[[0, 0]], torch.tensor([0, 0]))]
    assert find_kept_channels(model, Minkowski(metric, 1), value, data) == expected


def test_fisher_squares_each_samples_gradient_before_averaging():
    model = build_mlp(torch.tensor([[5.0, 0, 0, 0], [1, 0, 0, 0], [-1, 0, 0, 0], [-1, 0, 0, 0]]))
    model[2].weight.data = torch.tensor([[1.0, 2, 3, 4], [0, 0, 0, 0]])
    opposed = [(torch.eye(4)[[0, 0]], torch.tensor([0, 1]))]
    assert find_kept_channels(model, Minkowski("fisher", 1), 3.9, opposed) == [0, 3]


def test_a_users_metric():
    def compute_negative_part(name, weight):
        assert name == "0.weight"
        return weight.clamp_(max=0)

    assert find_kept_channels(build_mlp(), Minkowski(compute_negative_part, 1), 2.5) == [2, 3]


MASK = torch.tensor([[1, 0, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]])


@pytest.mark.parametrize("key", ["0", "0.weight", "0.weight_mask"])
def test_a_dict_of_masks(key):
    assert find_kept_channels(build_mlp(), Minkowski({key: MASK.bool()}, 0), 1) == [1, 3]


def test_layers_without_a_mask_are_not_pruned_by_an_explicit_threshold():
    model = nn.Sequential(*build_mlp()[:2], nn.Linear(4, 4), nn.Linear(4, 2))
    assert find_kept_channels(model, Minkowski({"0": MASK}, 0), 1, name="2.weight") == "all"


def test_a_model_with_masks_is_returned_without_them(tmp_path):
    model = build_mlp()
    unstructured.custom_from_mask(model[0], "weight", MASK)
    result = secateur.prune(
        model, [torch.randn(8, 4)], importance=Minkowski("mask", 0), search=Threshold(1), recover="none"
    )
    assert unstructured.is_pruned(model)
    assert not unstructured.is_pruned(result.model)
    assert torch.equal(result.model.state_dict()["0.weight"], (ROWS * MASK)[[1, 3]])
    result.save(tmp_path / "out")
    assert_same_outputs(secateur.load(tmp_path / "out", model=build_mlp()), result.model, torch.randn(3, 4))


def test_a_solved_threshold_ignores_each_groups_scale():
    def compute_widths(scale):
        torch.manual_seed(0)
        model = build_plain_cnn()
        model[1][0].weight.data *= scale
        return [g.after for g in secateur.prune(model, [make_images()], max_macs=0.5, search="threshold").report.groups]

    assert compute_widths(1) == compute_widths(1024)


def test_a_solved_threshold_prunes_the_group_with_low_magnitude_channels():
    model = build_plain_cnn()
    model[1][0].weight.data[:32] *= 0.01
    pruned = secateur.prune(model, [make_images()], max_macs=0.52, search="threshold", recover="none").model
    assert [block[0].out_channels for block in pruned[:3]] == [32, 32, 32]
    assert get_history(pruned).tensors["1.1.weight"][0].kept == list(range(32, 64))


def test_ties_are_broken_by_the_l2_distance():
    rows = torch.tensor([[1.0], [4], [2], [3]]).expand(4, 4)
    pruned = secateur.prune(
        build_mlp(rows),
        [torch.randn(8, 4)],
        max_macs=0.5,
        importance=Minkowski(p=0),
        search="threshold",
        recover="none",
    ).model
    assert pruned[0].weight[:, 0].tolist() == [4, 3]


@pytest.mark.parametrize("search", ["auto", "uniform", "threshold"])
@pytest.mark.parametrize("metric", ["magnitude", "gradient", "taylor", "fisher", "activation"])
@pytest.mark.parametrize("name", ["c2f", "grouped", "weight_norm", "bare_parameters", "gru_final_state"])
def test_every_metric_works_under_every_search(name, metric, search):
    build_model, make_batch = NETS[name]
    dense, inputs = randomize_constants(build_model()), make_batch()
    data = [(inputs, torch.randint(5, (len(inputs),)))]
    pruned = secateur.prune(
        dense, data, max_macs=0.5, importance=Minkowski(metric), search=search, recover="none"
    ).model
    assert 0.48 <= count_macs(pruned, inputs) / count_macs(dense, inputs) <= 0.5
    assert_same_outputs(pruned, build_masked_dense(dense, pruned), inputs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"importance": Minkowski(p=-1)}, "p=-1"),
        (lambda: {"importance": Minkowski(p=math.nan)}, "p=nan"),
        (lambda: {"importance": Minkowski("size")}, "metric='size'"),
        (lambda: {"importance": "magnitude"}, "importance='magnitude'"),
        (lambda: {"importance": Minkowski("taylor")}, "metric='taylor' needs class labels"),
        (lambda: {"importance": Minkowski("mask")}, "metric='mask' needs"),
        (lambda: {"importance": Minkowski({"0.0.weight": torch.ones(3)})}, r"mask '0.0.weight'.*\(3,\)"),
        (lambda: {"importance": Minkowski({"nowhere": torch.ones(3)})}, "mask 'nowhere'"),
        (lambda: {"importance": Minkowski(lambda name, weight: weight.sum())}, "`metric` must return"),
        (lambda: {"search": Threshold(-1)}, "value=-1"),
        (lambda: {"search": Threshold(0)}, "over budget"),
        (lambda: {"search": "threshold", "max_macs": None}, "No budget"),
    ],
)
def test_impossible_settings_are_named(arguments, message):
    with pytest.raises(secateur.SecateurError, match=message):
        secateur.prune(build_residual_blocks(), [make_images()], **{"max_macs": 0.5} | arguments())
