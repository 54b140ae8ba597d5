"""The second-order ranking, against losses that are computed directly."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Net
from torch import nn

import secateur
from secateur.calibration.reader import BatchReader
from secateur.checkpoint.history import get_history
from secateur.graph.dependency_graph import build_graph
from secateur.graph.layerwise import TapeCache
from secateur.importance.elimination import Consumer, HeldOut
from secateur.importance.gradients import OutputGradients
from secateur.importance.second_order import rank_second_order
from secateur.importance.sensitivity import _project_onto_profiles


def compute_residuals(gram, rows, removed):
    """Return the residuals of a least-squares fit of the `removed` channels from the others."""
    kept = np.setdiff1d(np.arange(len(gram)), removed)
    return rows[:, removed] - rows[:, kept] @ torch.linalg.solve(gram[kept][:, kept], gram[kept][:, removed])


@settings(max_examples=15)
@given(order=st.permutations(range(10)), gradient_size=st.sampled_from([0, 100]))
def test_the_held_out_loss_is_that_of_a_direct_refit(order, gradient_size):
    torch.manual_seed(0)
    fitted, rows, means = (torch.randn(count, 10) @ (torch.eye(10) + 0.3) for count in (50, 20, 4))
    gram, weights, gradients = fitted.T @ fitted / 50, torch.randn(10, 3), gradient_size * torch.randn(4, 10)
    held_out = HeldOut(torch.cat([gram.inverse() @ rows.T, gram.inverse() @ means.T, gradients.T], 1), 4, 2)
    consumer = Consumer(gram.inverse().contiguous(), weights.clone(), np.arange(10), 1, held_out)
    expected = 0
    for stop in 3, 6:
        consumer.remove_units(np.array(order[stop - 3 : stop]))
        removed = order[:stop]
        independent = (compute_residuals(gram, rows, removed) @ weights[removed]).square().sum()
        paired = (compute_residuals(gram, means, removed) * gradients[:, removed]).view(2, -1).sum(1).square().mean()
        expected = max(expected, float(independent), float(paired))
        assert consumer.held_out.loss == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(("shared", "coherence"), [(True, 9), (False, 0)])
def test_coherence_counts_the_positions_that_share_a_gradient(shared, coherence):
    gradients = OutputGradients(8, torch.device("cpu"), full_covariance=False)
    batch = BatchReader(nn.Identity()).convert_batch(torch.zeros(512, 1))
    rows = torch.randn(512, 1 if shared else 10, 8).expand(-1, 10, -1)
    gradients.add_gradients(batch, rows, True, torch.zeros(512, dtype=torch.bool))
    assert gradients.coherence == pytest.approx(coherence, abs=0.1)


def test_neurons_that_write_to_the_null_space_are_pruned_first():
    """The last layer weights all outputs of the middle layer equally, so only their sum affects the result."""
    dense = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8), nn.Linear(8, 1))
    dense[0].weight.data = torch.eye(32)
    dense[0].bias.data.zero_()
    dense[3].weight.data.fill_(1)
    output_weights = dense[2].weight.data.normal_()
    output_weights[:, :16] -= output_weights[:, :16].mean(0)
    output_weights[:, 16:] = 0.1
    data = list(torch.randn(512, 32).split(32))
    pruned = secateur.prune(dense, data, max_macs=0.505, keep="3", recover="none").model
    assert get_history(pruned).tensors["0.bias"][0].kept == list(range(16, 32))


def test_held_out_samples_do_not_affect_the_order():
    dense = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 8), nn.Linear(8, 64))
    data = torch.randn(128, 16)
    other = data.clone()
    other[3::4] *= -1
    rankings = []
    for inputs in data, other:
        batches = list(BatchReader(dense).read_batches(inputs.split(16)))
        with torch.no_grad():
            rankings.append(rank_second_order(build_graph(dense, batches, ["3"]), TapeCache(dense), batches, 0))
    assert (rankings[0].scores == rankings[1].scores).all()
    assert (rankings[0].curves[0] != rankings[1].curves[0]).any()


@pytest.mark.parametrize("positions", [1, 2, 40])
def test_projections_give_the_effect_of_an_error_at_attended_positions(positions):
    errors, gradients = torch.randn(5, positions, 8), torch.rand(5, positions, 1) * torch.randn(5, 1, 8)
    projections = _project_onto_profiles(errors, gradients)
    effects = (projections.activations * projections.gradients).sum(1)
    torch.testing.assert_close(effects, (errors * gradients).sum(1), atol=1e-4, rtol=1e-4)


def build_duplicated_mlp(read_hidden, reader_width):
    """Return an MLP in which hidden neurons i and i + 64 are equal, and all are nearly collinear."""
    first, last = nn.Linear(6, 128), nn.Linear(reader_width, 16)
    first.weight.data[64:], first.bias.data[64:] = first.weight.data[:64], first.bias.data[:64]
    return nn.Sequential(first, nn.Softplus(beta=10), Net(lambda m, x: read_hidden(x)), last)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("read_hidden", "reader_width"),
    [
        (lambda x: x, 128),
        (lambda x: torch.cat([x, x.roll(1, 0)], 1), 256),
        (lambda x: torch.cat(x.chunk(2, 1)[::-1], 1), 128),
    ],
    ids=["one_column", "two_columns", "two_lanes"],
)
def test_one_of_each_pair_of_duplicates_is_kept(read_hidden, reader_width, seed):
    torch.manual_seed(seed)
    dense = build_duplicated_mlp(read_hidden, reader_width)
    pruned = secateur.prune(dense, torch.randn(1024, 6).split(128), max_macs=0.75, recover="none").model
    kept = get_history(pruned).tensors["0.bias"][0].kept
    assert len(kept) == 96
    assert {index % 64 for index in kept} == set(range(64))
