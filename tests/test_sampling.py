"""Calibration draws from across the data, whatever its order and container."""

import itertools

import pytest
import torch
from nets import build_plain_cnn, make_images
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, SubsetRandomSampler, TensorDataset

import secateur
from secateur.calibration.reader import BatchReader
from secateur.calibration.sampling import draw_samples, shuffle_if_sequential, split_held_out
from secateur.search.genetic import Genetic

ROW_COUNT = 2000
INPUTS = torch.arange(ROW_COUNT).float()[:, None].repeat(1, 4) / ROW_COUNT
LABELS = torch.arange(ROW_COUNT) // 200
DATASET = TensorDataset(INPUTS, LABELS)
BATCHES = list(zip(INPUTS.split(50), LABELS.split(50), strict=True))


def build_model():
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 10))


def draw_batches(data, sample_count=200, model=None):
    return draw_samples(data, BatchReader(model or build_model()), "data", sample_count, seed=0)[1]


def get_row_indices(batches):
    return (torch.cat([batch.inputs[0][0] for batch in batches])[:, 0] * ROW_COUNT).round().long()


class BatchDataset(Dataset):
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return BATCHES[index]


@pytest.mark.parametrize(
    "make_data",
    [
        lambda: DataLoader(DATASET, 50),
        lambda: DataLoader(DATASET, batch_sampler=BatchSampler(range(ROW_COUNT), 50, False)),
        lambda: DataLoader(BatchDataset(), batch_size=None),
        BatchDataset,
        lambda: BATCHES,
        lambda: iter(BATCHES),
        lambda: [(INPUTS, LABELS)],
    ],
)
def test_sorted_data_gives_every_class_early_and_keeps_labels_with_their_rows(make_data):
    batches = draw_batches(make_data())
    indices, labels = get_row_indices(batches), torch.cat([batch.labels for batch in batches])
    assert len(indices.unique()) == len(indices) == 200
    assert torch.equal(labels, LABELS[indices])
    assert labels.bincount().min() >= 8
    assert len(labels[:50].unique()) >= 9


def test_a_loader_fetches_only_the_drawn_rows_of_its_own_subset():
    fetched = []

    class LoggedDataset(Dataset):
        def __getitem__(self, index):
            fetched.append(index)
            return DATASET[index]

    batches = draw_batches(DataLoader(LoggedDataset(), 50, sampler=SubsetRandomSampler(range(0, ROW_COUNT, 2))))
    assert not (get_row_indices(batches) % 2).any()
    assert len(fetched) == 50 + 200


def test_an_infinite_stream_is_read_up_to_a_limit():
    batch_numbers = itertools.count()
    assert sum(map(len, draw_batches((torch.randn(10, 4) for _ in batch_numbers), 95))) == 95
    assert next(batch_numbers) == 32 * 95 // 10


def test_a_long_sorted_stream_is_read_further_and_refused_past_the_limit():
    assert get_row_indices(draw_batches(iter(BATCHES), 20)).max() > 32 * 20
    with pytest.raises(secateur.DataError, match=r"sorted by label.*first 1,050 samples cover only 6 classes"):
        draw_batches(iter(BATCHES), 4)


def test_time_steps_on_the_first_axis_are_not_shuffled():
    class Recurrent(nn.RNN):
        def forward(self, steps):
            return super().forward(steps)[0]

    data = list(torch.randn(6, 10, 3, 4))
    batches = draw_batches(data, 60, Recurrent(4, 8))
    assert sorted(batch.inputs[0][0].tolist() for batch in batches) == sorted(part.tolist() for part in data)


def test_training_reshuffles_only_a_sequential_loader():
    loader = shuffle_if_sequential(DataLoader(DATASET, 50))
    first, second = (torch.cat([labels for _, labels in loader]) for _ in range(2))
    assert torch.equal(first.sort().values, LABELS) and not torch.equal(first, second)
    assert len(first[:50].unique()) >= 9
    chosen_order = DataLoader(DATASET, 50, sampler=range(100))
    assert shuffle_if_sequential(chosen_order) is chosen_order


def test_held_out_samples_are_disjoint_from_the_rest():
    kept, held_out = split_held_out(draw_batches(BATCHES, 320), build_model())
    assert (len(get_row_indices(kept)), len(get_row_indices(held_out))) == (300, 20)
    assert len(get_row_indices(kept + held_out).unique()) == 320


@pytest.mark.parametrize("wrap", [list, iter])
def test_the_genetic_search_scores_on_every_class_of_sorted_validation_data(wrap):
    labels_seen = set()

    def log_labels(outputs, labels):
        labels_seen.update(labels.tolist())
        return 0.0

    search = Genetic(population=2, survivors=1, generations=0, score_samples=100, fitness=log_labels)
    secateur.prune(build_model(), BATCHES, max_macs=0.5, search=search, val_data=wrap(BATCHES))
    assert labels_seen == set(range(10))


def test_too_few_samples_are_refused_with_the_required_count():
    # Most weights are in a 3x3 convolution of 32 channels on 16 x 16 pixels: 2 * 288 / 256 rounds up to 3.
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 2, 1))
    with pytest.raises(secateur.DataError, match=r"has 2 samples.*at least 3 "):
        secateur.prune(model, [make_images(2, 16)], max_macs=0.5)
    assert secateur.prune(model, [make_images(3, 16)], max_macs=0.5).report.samples == 3


@pytest.mark.parametrize("arguments", [{"max_macs": 1.0}, {"max_macs": 0.5, "recover": "none"}])
def test_one_sample_is_enough_where_nothing_is_fitted(arguments):
    assert secateur.prune(build_plain_cnn(), [make_images(1)], **arguments).report.samples == 1
