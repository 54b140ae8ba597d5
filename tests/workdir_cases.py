"""The runs whose working directories are stored in checkpoints/. Their arguments must never change."""

from functools import partial

import torch
from torch import nn

import secateur


def make_exact_tensor(*shape, step):
    """Values that are identical on every platform, as the stored digests require."""
    return ((torch.arange(torch.Size(shape).numel()) ** 2 * step % 61 - 30) / 64).view(shape)


def build_model(activation=nn.ReLU, width=12):
    layers = nn.Linear(6, width), activation(), nn.Linear(width, width), activation(), nn.Linear(width, 3)
    model = nn.Sequential(*layers)
    for step, parameter in enumerate(model.parameters(), 2):
        parameter.data = make_exact_tensor(*parameter.shape, step=step)
    return model


def make_batches(row_count, step):
    inputs, labels = make_exact_tensor(row_count, 6, step=step), torch.arange(row_count) % 3
    return list(zip(inputs.split(16), labels.split(16), strict=True))


CASES = {
    "auto": {"samples": 40},
    "minkowski": {"importance": secateur.Minkowski("taylor", 1), "search": "uniform"},
    "threshold": {"search": "threshold", "val_data": make_batches(32, step=5)},
    "curve": {"search": secateur.Curve(max_epochs=2), "epochs": 2},
    "training": {
        "samples": 48,
        "epochs": 2,
        "val_data": make_batches(32, step=5),
        "training": secateur.Training(
            optimizer=partial(torch.optim.Adam, lr=0.01), loss=nn.CrossEntropyLoss(), task=1.0
        ),
    },
    "blocks": {"structure": secateur.Blocks(sizes=[(4, 1)]), "max_macs": 0.7},
}


def run_case(name, workdir, model=None, data=None, **overrides):
    arguments = {"max_macs": 0.5, "workdir": workdir} | CASES[name] | overrides
    return secateur.prune(model or build_model(), data or make_batches(64, step=1), **arguments)
