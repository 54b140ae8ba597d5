"""Torch-Pruning's group-norm sparsity training, pruning and fine-tuning, on the CIFAR ResNets."""

import copy

import torch
import torch_pruning as tp
from torch.nn import functional as F


def _crop_and_flip(images):
    count, device = len(images), images.device
    rows, columns = (torch.randint(9, (count, 1), device=device) + torch.arange(32, device=device) for _ in "xy")
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    samples = torch.arange(count, device=device)[:, None, None]
    return F.pad(images, (4, 4, 4, 4))[samples, :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)


def _train_model(model, images, labels, epochs, learning_rate, weight_decay, regularize=None):
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9, weight_decay=weight_decay)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * -(-len(images) // 128))
    model.train()
    for _ in range(epochs):
        for batch in torch.randperm(len(images), device=images.device).split(128):
            optimizer.zero_grad()
            F.cross_entropy(model(_crop_and_flip(images[batch])), labels[batch]).backward()
            if regularize:
                regularize(model)
            optimizer.step()
            scheduler.step()


def train_and_prune(
    model, batches, max_macs, sparse_epochs, tuning_epochs, learning_rate, penalty, global_pruning, device
):
    """With `global_pruning`, one threshold applies to all layers. Otherwise each has the same pruning ratio."""
    model = copy.deepcopy(model).to(device)
    images, labels = (torch.cat(part).to(device) for part in zip(*batches, strict=True))
    # Torch-Pruning cannot trace channels through the zero-padded shortcuts, so the residual stream is not pruned.
    ignored_layers = [
        module for name, module in model.named_modules() if name in ("conv1", "linear") or "conv2" in name
    ]
    pruner = tp.pruner.GroupNormPruner(
        model,
        images[:1],
        importance=tp.importance.GroupMagnitudeImportance(p=2, normalizer="max"),
        reg=penalty,
        global_pruning=global_pruning,
        pruning_ratio=1.0,
        max_pruning_ratio=0.95,
        iterative_steps=200,
        ignored_layers=ignored_layers,
    )
    _train_model(model, images, labels, sparse_epochs, learning_rate, 0, pruner.regularize)
    dense_macs = tp.utils.count_ops_and_params(model.eval(), images[:1])[0]
    while tp.utils.count_ops_and_params(model, images[:1])[0] > max_macs * dense_macs:
        pruner.step()
    _train_model(model, images, labels, tuning_epochs, learning_rate, 5e-4)
    return model.eval()
