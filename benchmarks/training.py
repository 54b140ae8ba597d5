"""Recovery by training, the sparsity curve beside Torch-Pruning, and the cost of the penalty."""

import copy
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from itertools import product

import cifar
import data
import group_norm
import torch
from torch.nn import functional as F

import secateur
from secateur.pipeline import training

_load_cifar = cache(cifar.load_resnet)
PEER_SETTINGS = [(0.01, 5e-4, True), (0.03, 5e-4, True), (0.03, 5e-4, False)]
"""The learning rate, the penalty, and whether one threshold applies to all layers."""


def train_resnet18(data_directory, device, epochs):
    model, calibration, evaluation = data.load_timm_classifier(data_directory, "resnet18.a1_in1k")
    unlabelled = [images for images, _ in calibration]
    result, seconds = data.time_call(secateur.prune, model.to(device), unlabelled, max_macs=0.5, epochs=epochs)
    scores = [f"{data.compute_score(network, evaluation):.1f}" for network in (model, result.model)]
    return "ResNet-18", "auto", epochs, "50%", *scores, f"{seconds:.0f} s"


def _build_row(depth, method, epochs, model, pruned, test, note):
    macs = [secateur.inspect(network, test).dense.macs for network in (model, pruned)]
    scores = [f"{data.compute_score(network, test):.2f}" for network in (model, pruned)]
    return f"ResNet-{depth}", method, epochs, f"{macs[1] / macs[0]:.1%}", *scores, note


def train_with_secateur(data_directory, device, image_count, depth, budget, search, epochs):
    model, train, test = _load_cifar(data_directory, image_count, depth)
    model, penalties, remove_channels = model.to(device), [], training.remove_zeroed_channels
    training.remove_zeroed_channels = lambda context, penalty: (
        penalties.append(penalty) or remove_channels(context, penalty)
    )
    curve_epochs = epochs // 6 if search == "curve" else 0
    method = secateur.Curve(max_epochs=curve_epochs, interval=0.5) if curve_epochs else search
    result = secateur.prune(model, train, max_macs=budget, search=method, epochs=epochs - curve_epochs)
    training.remove_zeroed_channels = remove_channels
    note = f"{data.compute_score(penalties[0].model, test):.2f} before pruning" if penalties else ""
    total_epochs = result.report.search.get("epochs", 0) + epochs - curve_epochs
    return _build_row(depth, search, total_epochs, model, result.model, test, note)


def train_with_torch_pruning(
    data_directory, device, image_count, depth, budget, epochs, learning_rate, penalty, global_pruning
):
    model, train, test = _load_cifar(data_directory, image_count, depth)
    torch.manual_seed(0)
    sparse_epochs = epochs // 3
    pruned = group_norm.train_and_prune(
        model, train, budget, sparse_epochs, epochs - sparse_epochs, learning_rate, penalty, global_pruning, device
    )
    note = f"rate {learning_rate}, penalty {penalty}, {'global' if global_pruning else 'uniform'}"
    return _build_row(depth, "Torch-Pruning", epochs, model.to(device), pruned, test, note)


def measure_penalty_overhead(data_directory, device):
    """A training step with and without each penalty, interleaved."""
    data.print_header("Model", "Step, ms", "With the equal-weight penalty", "With the variable-weight one")
    workloads = {
        "ResNet-20, batch 128": _load_cifar(data_directory, 1024),
        "ResNet-18, batch 4": data.load_timm_classifier(data_directory, "resnet18.a1_in1k", 64, 1, 4),
    }
    for name, (dense, batches, _) in workloads.items():
        sparsity = secateur.SparsityTraining(dense.to(device), batches[:4], max_macs=0.5, recover="none")
        images, labels = (tensor.to(device) for tensor in batches[0])
        models = [copy.deepcopy(dense) for _ in range(3)]
        penalties = [None, sparsity.equal_weight(models[1], 2000), sparsity.variable_weight(models[2], 2000)]
        optimisers = [torch.optim.Adam(model.parameters(), 1e-5, fused=True) for model in models]
        times = [[], [], []]
        for _, (model, penalty, optimizer, step_times) in product(
            range(7), list(zip(models, penalties, optimisers, times, strict=True))
        ):
            start = time.perf_counter()
            for _ in range(16):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(images), labels)
                (loss + penalty() if penalty else loss).backward()
                optimizer.step()
                if penalty:
                    penalty.step()
                loss.item()
            step_times.append((time.perf_counter() - start) / 16)
        baseline, *others = map(statistics.median, times)
        data.print_row(name, f"{1000 * baseline:.1f}", *(f"{step_time / baseline - 1:+.1%}" for step_time in others))


def main():
    parser = data.create_parser(__doc__)
    parts = "penalty", "photos", "resnet20", "resnet56"
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:3])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--epochs", type=int, default=12, help="in all, for each CIFAR run")
    parser.add_argument("--images", type=int, default=8192, help="of the CIFAR training set")
    parser.add_argument("--photo-epochs", type=int, nargs="+", default=[40, 5])
    parser.add_argument("--no-peer", action="store_true", help="skip Torch-Pruning")
    parser.add_argument("--jobs", type=int, default=1, help="how many runs share the device")
    arguments = parser.parse_args()
    common_args, epochs, tasks = (arguments.data, arguments.device), arguments.epochs, []
    print(data.describe_machine())
    if "penalty" in arguments.parts:
        measure_penalty_overhead(*common_args)
    if "photos" in arguments.parts:
        tasks += [(train_resnet18, count) for count in arguments.photo_epochs]
    for depth, budget in (56, 1 / 2.1), (56, 1 / 2.55), (20, 0.5):
        if f"resnet{depth}" in arguments.parts:
            case = arguments.images, depth, budget
            tasks += [(train_with_secateur, *case, search, epochs) for search in ("curve", "auto")]
            if not arguments.no_peer:
                tasks += [(train_with_torch_pruning, *case, epochs, *settings) for settings in PEER_SETTINGS]
    data.print_header("Model", "Method", "Epochs", "MACs kept", "Dense", "Pruned", "")
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for future in as_completed(pool.submit(task, *common_args, *args) for task, *args in tasks):
            data.print_row(*future.result())


if __name__ == "__main__":
    main()
