"""In-place arithmetic, deformable convolution, spectral normalization and higher-order operators."""

import pytest
import torch
from nets import Net, make_images
from oracles import compute_relative_error
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torchvision.ops import DeformConv2d

import secateur
from secateur.calibration.reader import BatchReader
from secateur.checkpoint.history import get_history
from secateur.graph.autograd import DifferentiableInterpreter
from secateur.graph.record import record_tape


def overwrite_slice(x):
    output = x.sigmoid()
    output[:, :4] = output[:, :4].square() * 3
    return output


def overwrite_chunk(x):
    first, second = x.tanh().chunk(2, 1)
    return torch.cat([first.mul_(second), second], 1)


def square_in_place(x):
    output = x.exp()
    return output.mul_(output)


IN_PLACE_CASES = [
    (overwrite_slice, lambda x: torch.cat([x[:, :4].sigmoid().square() * 3, x[:, 4:].sigmoid()], 1)),
    (overwrite_chunk, lambda x: torch.cat([x[:, :4].tanh() * x[:, 4:].tanh(), x[:, 4:].tanh()], 1)),
    (square_in_place, lambda x: (2 * x).exp()),
]


@pytest.mark.parametrize(("in_place", "functional"), IN_PLACE_CASES)
def test_replay_gradients_equal_those_of_the_functional_form(in_place, functional):
    model, x = Net(lambda m, x: in_place(x)), torch.randn(3, 8, requires_grad=True)
    replay = DifferentiableInterpreter(record_tape(model, BatchReader(model).convert_batch(x.detach())), {}, [x])
    ((_, output),) = replay.run_to_end()
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (output, functional(x))))


@pytest.mark.parametrize("importance", [None, secateur.Minkowski(metric="gradient")])
def test_in_place_arithmetic_does_not_change_the_ranking(importance):
    layers = nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 8)
    data = [(torch.randn(64, 16), torch.randint(8, (64,)))]
    actual, expected = (
        secateur.prune(
            nn.Sequential(*layers, Net(lambda m, x, function=function: function(x))),
            data,
            max_macs=0.5,
            importance=importance,
        ).model
        for function in IN_PLACE_CASES[0]
    )
    assert get_history(actual).tensors == get_history(expected).tensors


def build_redundant_conv(in_channels):
    """Return a convolution whose last 16 output channels repeat its first 16."""
    conv = nn.Conv2d(in_channels, 32, 3, padding=1)
    conv.weight.data[16:], conv.bias.data[16:] = conv.weight.data[:16], conv.bias.data[:16]
    return conv


@pytest.mark.parametrize("stride", [1, 2])
def test_repair_refits_a_deformable_convolution(stride):
    def run_block(module, x):
        offsets = 4 * module.offsets(x)
        return module.conv(module.stem(x).relu(), offsets[:, :18], offsets[:, 18:].sigmoid())

    dense = Net(
        run_block,
        stem=build_redundant_conv(3),
        offsets=nn.Conv2d(3, 27, 1, stride),
        conv=DeformConv2d(32, 16, 3, stride, padding=1),
    )
    pruned = secateur.prune(dense, [make_images(128)], max_macs=0.55).model
    assert pruned.conv.in_channels < 20
    assert compute_relative_error(pruned, dense, make_images(16)) < 1e-3


@pytest.mark.parametrize("spectral_norm", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectrally_normalized_layers_are_pruned_repaired_and_trainable(spectral_norm):
    first, last = map(spectral_norm, [build_redundant_conv(3), nn.ConvTranspose2d(32, 4, 3)])
    dense = nn.Sequential(first, nn.ReLU(), last)
    with torch.no_grad():
        for _ in range(20):
            dense(make_images(1))  # a power iteration for each call
    pruned = secateur.prune(dense.eval(), [make_images(128)], max_macs=0.52).model
    assert pruned[0].out_channels == 16
    assert compute_relative_error(pruned, dense, make_images(16)) < 1e-3

    pruned.train()(make_images()).sum().backward()
    assert torch.linalg.matrix_norm(pruned[0].weight.flatten(1), 2).item() == pytest.approx(1, abs=0.03)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("forward", "expected_message"),
    [
        (lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "operator cond.*torch.where"),
        (lambda m, x: flex_attention(x, x, x), "operator flex_attention.*scaled_dot_product_attention"),
    ],
)
def test_higher_order_operators_are_refused_by_name(forward, expected_message):
    dense = nn.Sequential(nn.Linear(8, 16), Net(forward), nn.Linear(16, 4)).requires_grad_(False)
    with pytest.raises(secateur.ModelError, match=f"'1' .*{expected_message}"):
        secateur.inspect(dense, [torch.randn(2, 2, 4, 8)])
