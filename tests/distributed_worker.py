"""The script that each rank of test_distributed.py runs."""

import json
import os
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

import accelerate
import torch
from language_models import build_decoder, make_token_batches
from nets import build_residual_blocks
from oracles import randomize_constants

import secateur
import secateur.structures.composite
from secateur.core.distributed import get_distributed_context
from secateur.recovery.adam import ScaledAdam
from secateur.search.subnetworks import SubnetworkRunner

TRAINING = "secateur.recovery.training"
FULL_PRECISION = secateur.Training(mixed_precision=False, features=0)
CASES = {
    "calibration": {},
    "int8": {"runtime": "onnxruntime", "quantize": "int8", "recover": "none"},
    "one batch": {"samples": 16},
    "gradients": {"importance": secateur.Minkowski("taylor"), "search": "uniform", "recover": "bn"},
    "activations": {"importance": secateur.Minkowski("activation"), "search": "uniform"},
    "genetic": {"search": secateur.Genetic(population=6, survivors=2, offspring=2, generations=1)},
    "training": {"epochs": 2, "training": FULL_PRECISION, "recover": "none"},
    "curve": {"search": secateur.Curve(max_epochs=2), "epochs": 2, "training": FULL_PRECISION},
}


def build_workload():
    torch.manual_seed(0)
    return randomize_constants(build_residual_blocks()), [
        (batch, torch.arange(16) % 5) for batch in torch.randn(5, 16, 3, 8, 8)
    ]


def run_case(case, **overrides):
    model, data = build_workload()
    evaluations, compute_outputs = [], SubnetworkRunner.compute_outputs
    SubnetworkRunner.compute_outputs = lambda *args: evaluations.append(1) or compute_outputs(*args)
    try:
        result = secateur.prune(model, data, max_macs=0.5, test_data=data, **CASES[case] | overrides)
    finally:
        SubnetworkRunner.compute_outputs = compute_outputs
    summary = {
        "history": vars(result.model)["_secateur_history"],
        "outputs": result.model(data[0][0]).tolist(),
        "score": result.report.after.test_score,
        "candidates": len(evaluations),
    }
    return result, summary


def train_streamed_decoder(workdir=None, interrupted_step=None):
    """The outputs after distillation, and the fraction of the student's parameters that this rank held."""
    torch.manual_seed(0)
    dense, data = accelerate.cpu_offload(build_decoder(tie_word_embeddings=True), "cpu"), make_token_batches(4)
    fractions = []

    def create_optimizer(model, rate):
        local_count = sum((p.to_local() if hasattr(p, "to_local") else p).numel() for p in model.parameters())
        fractions.append(local_count / model.num_parameters())
        optimizer, steps = ScaledAdam(model, rate), count(1)
        optimizer.register_step_pre_hook(lambda *_: 1 / (next(steps) != interrupted_step) and None)
        return optimizer

    options = {"epochs": 2, "training": FULL_PRECISION, "recover": "none", "val_data": data[:3], "workdir": workdir}
    with (
        patch("secateur.recovery.optimizer.ScaledAdam", create_optimizer),
        patch(f"{TRAINING}._SAVE_TIME_FRACTION", 1e9),
    ):
        result = secateur.prune(dense, data, max_params=0.7, **options)
    return {"outputs": result.model(**data[0]).logits[0, :, :8].tolist(), "fraction": fractions[0]}


def get_error_message(**arguments):
    model, data = build_workload()
    try:
        secateur.prune(model, arguments.pop("data", data), max_macs=0.5, **arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


class FailingBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, loss: loss.clone())

    @staticmethod
    def backward(_, gradient):
        return gradient * (1 / (1 - int(os.environ["RANK"])))


def count_running_callbacks(rank, fails):
    """Prune while a gloo thread still holds a collective of the backward pass, as it may under load."""
    running = []

    def delay_gloo_thread(_):
        time.sleep(0.5)
        running.pop()

    def start_collective(_):
        running.append(1)
        time.sleep(0.1 * rank)  # rank 0 attaches its callback before the collective can complete
        work = torch.distributed.all_reduce(torch.ones(1), group=get_distributed_context().control_group, async_op=True)
        work.get_future().then(delay_gloo_thread)
        if fails and rank:
            raise ZeroDivisionError

    def compute_loss(outputs, _):
        loss = outputs.mean()
        if loss.requires_grad:
            loss.register_hook(start_collective)
        return loss

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 5))
    training = secateur.Training(loss=compute_loss)
    data = [(torch.randn(64, 4), torch.arange(64) % 5)]
    try:
        secateur.prune(model, data, max_macs=0.5, epochs=1, training=training)
    except (ZeroDivisionError, secateur.SecateurError) as error:
        return len(running), type(error).__name__  # the traceback still references the training loop
    return len(running), None


def main(directory, rank):
    secateur.structures.composite._SPLIT_POWERS = [0.5]
    results = {}
    for case in CASES:
        result, results[case] = run_case(case, workdir=directory / f"work {case}")
    mixed = secateur.prune(*build_workload(), structure="mixed", max_params=0.3, max_latency_ms=10**6)
    results["mixed"] = {
        "outputs": mixed.model(build_workload()[1][0][0]).tolist(),
        "sparse": sum(row["sparsity"] for row in mixed.report.blocks),
    }
    result.save(directory / f"out{rank}")
    for name, loss in {
        "fails forward": lambda outputs, _: outputs.mean() * (1 / (1 - rank)),
        "fails backward": lambda outputs, _: FailingBackward.apply(outputs.mean()),
    }.items():
        results[name] = get_error_message(epochs=1, training=secateur.Training(loss=loss))
    with suppress(secateur.SecateurError):
        train_streamed_decoder(directory / "work fsdp", interrupted_step=6)
    results["fsdp"] = train_streamed_decoder(
        directory / "work fsdp", interrupted_step=5
    )  # which a resumed run never reaches
    results["sharded"] = get_error_message(data=build_workload()[1][rank::2])
    results["running callbacks"] = [count_running_callbacks(rank, fails) for fails in (False, True)]
    results["not distributed"] = get_error_message(distributed=False) if rank else None
    (directory / f"{rank}.json").write_text(json.dumps(results))
    exiting_training = secateur.Training(loss=lambda outputs, _: os._exit(9) if rank else outputs.mean())
    secateur.prune(*build_workload(), max_macs=0.5, epochs=1, training=exiting_training)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
