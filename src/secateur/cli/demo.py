"""A small CNN, trained on scikit-learn's handwritten digits and then pruned."""

import torch
from torch import nn

from secateur.api import prune
from secateur.core.errors import import_optional
from secateur.core.models import seed_generators
from secateur.core.progress import track_progress
from secateur.result import Result

_TRAINING_IMAGES = 1400
_EPOCHS = 6


def _build_conv_block(in_channels: int, channels: int) -> list[nn.Module]:
    return [nn.Conv2d(in_channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels), nn.ReLU()]


def run_demo() -> Result[nn.Sequential]:
    images, labels = import_optional("sklearn.datasets", "demo").load_digits(return_X_y=True)
    with seed_generators(0):
        order = torch.randperm(len(labels))
        images, labels = (torch.tensor(images).float().view(-1, 1, 8, 8)[order] / 16, torch.tensor(labels)[order])
        train, test = (
            list(zip(images[part].split(64), labels[part].split(64), strict=True))
            for part in (slice(_TRAINING_IMAGES), slice(_TRAINING_IMAGES, None))
        )
        model = nn.Sequential(
            *(*_build_conv_block(1, 64), *_build_conv_block(64, 128), nn.MaxPool2d(2), *_build_conv_block(128, 128)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)),
        )
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=_EPOCHS * len(train))
        for inputs, targets in track_progress(train * _EPOCHS, "Training the dense model"):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            scheduler.step()
    return prune(model.eval(), train, max_macs=0.25, test_data=test)
