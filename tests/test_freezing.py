"""Groups that cannot be pruned safely are frozen with a reason, and the others are still pruned."""

import pytest
import torch
from nets import Net, build_conv_block, embed_in_cnn, make_images
from oracles import assert_same_outputs, build_masked_dense, randomize_constants
from torch import nn

import secateur


@torch.library.custom_op("secateur_tests::mystery", mutates_args=())
def unregistered_operator(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(1)


@torch.library.custom_op("secateur_tests::scale", mutates_args=())
def scale_channels(x: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    return x * gains[:, None, None]


@torch.library.custom_op("secateur_tests::misdeclared", mutates_args=())
def misdeclared_operator(x: torch.Tensor) -> torch.Tensor:
    return x.roll(1, 1)


secateur.register_rule(scale_channels, "bc__, c -> bc__")
secateur.register_rule("secateur_tests::misdeclared", "... -> ...")


def prune_with_block(block):
    dense = randomize_constants(
        nn.Sequential(build_conv_block(3, 32), build_conv_block(32, 32), *embed_in_cnn(block)[1:])
    )
    result = secateur.prune(dense, [make_images()], max_macs=0.6, search="uniform", recover="none")
    assert_same_outputs(result.model, build_masked_dense(dense, result.model), make_images(3, 12))
    assert result.model[0][0].out_channels < 32
    return result


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: unregistered_operator(x), "no rule for secateur_tests.mystery"),
        (lambda m, x: misdeclared_operator(x), "differs from the masked dense model"),
        (lambda m, x: x.reshape(len(x), 32, -1).view(x.shape), "cannot be patched"),
        (lambda m, x: x * x.shape[1] ** -0.5, "feeds arithmetic"),
        (lambda m, x: x.reshape(len(x), m.width, -1).view(x.shape) * m.width**-0.5, "feeds arithmetic"),
        (lambda m, x: x.softmax(1), "softmax works along it"),
        (lambda m, x: x * x[:, 5:6].sigmoid(), None),
        (lambda m, x: x[:, torch.arange(32).flip(0)], "index works along it"),
    ],
)
def test_only_the_affected_groups_are_frozen(forward, reason):
    result = prune_with_block(Net(forward, width=32))
    if reason:
        assert result.model[1][0].out_channels == 32
        (actual_reason,) = [item.reason for item in result.report.frozen if item.module == "1.0"]
        assert reason in actual_reason
        assert "'2' (test_freezing.py:" in actual_reason


def test_a_registered_rule_propagates_channels():
    block = Net(lambda m, x: scale_channels(x, m.gains), gains=nn.Parameter(torch.randn(32)))
    assert len(prune_with_block(block).model[2].gains) < 32


def test_a_malformed_rule_is_refused():
    with pytest.raises(secateur.SecateurError, match="malformed"):
        secateur.register_rule(scale_channels, "bc + c")


def test_a_layer_that_did_not_run_still_fits_afterwards():
    block = Net(lambda m, x: m.extra(x) if x.shape[-1] > 16 else x.relu(), extra=nn.Conv2d(32, 32, 1))
    assert prune_with_block(block).model(make_images(2, 20)).shape == (2, 5)


def test_a_detector_is_pruned_up_to_its_post_processing():
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    dense = randomize_constants(ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3))
    dense.transform.fixed_size = 96, 96
    data = [[torch.rand(3, 40, 50), torch.rand(3, 60, 40)] * 8]
    result = secateur.prune(dense, data, forward=lambda model, batch: model(batch), max_macs=0.7)
    assert result.report.after.macs <= 0.7 * result.report.before.macs
    assert result.model([torch.rand(3, 70, 70)])[0]["boxes"].shape[1] == 4
