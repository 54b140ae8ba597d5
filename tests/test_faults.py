"""Interruptions, full disks and degenerate data."""

import itertools
import os
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from cli_fixtures import assets, run_cli  # noqa: F401
from nets import build_plain_cnn, make_images
from tiny_models import TINY
from torch import nn

import secateur

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and resource limits")

# Saves repeatedly in child processes, each of which is killed one file operation later than the previous one.
KILL_SCRIPT = """
import itertools, os, signal, sys, torch, secateur
from pathlib import Path
torch.set_num_threads(1)
root = Path(sys.argv[1])
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
result = secateur.prune(model, [torch.randn(32, 4)], max_macs=0.5, progress=False)
result.save(root / "complete")
for steps in itertools.count():
    if not os.fork():
        operation_indices = itertools.count()
        def kill_at_step(event, arguments):
            if any(str(root) in str(argument) for argument in arguments) and next(operation_indices) == steps:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill_at_step)
        result.save(root / f"out{steps}")
        os.kill(os.getpid(), signal.SIGKILL) if next(operation_indices) == steps else os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@needs_posix
def test_a_kill_at_any_step_of_saving_is_atomic(tmp_path):
    subprocess.run([sys.executable, "-c", KILL_SCRIPT, tmp_path], check=True)
    outputs = list(tmp_path.glob("out*"))
    assert len(list(tmp_path.glob(".*.partial"))) > 3  # processes killed during the write
    assert len(outputs) >= 2  # a kill after the rename, and the run that was not killed
    assert all(read_files(output) == read_files(tmp_path / "complete") for output in outputs)


@needs_posix
@pytest.mark.parametrize(
    ("stage", "signal_number"),
    [
        *(
            (stage, signal.SIGINT)
            for stage in ("encode_padded", "rank_second_order", "repair_model", "save_file", "fsync")
        ),
        ("save_file", signal.SIGTERM),
    ],
)
def test_a_signal_at_any_stage_stops_the_command_and_leaves_nothing(run_cli, assets, tmp_path, signal_number, stage):  # noqa: F811
    def interrupt_at_stage(frame, event, function):
        name = function.__name__ if event == "c_call" else frame.f_code.co_name
        if name == stage:
            sys.setprofile(None)
            signal.raise_signal(signal_number)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit SIG_IGN
    sys.setprofile(interrupt_at_stage)
    try:
        exit_code, _ = run_cli(
            "prune", assets / "bert", "--data", assets / "text.tsv", "--max-macs", "60%", "--out", tmp_path / "o"
        )
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)
    assert exit_code == 128 + signal_number
    assert not list(tmp_path.iterdir())


@needs_posix
def test_a_full_disk_is_an_error_that_leaves_nothing_and_can_be_retried(assets, tmp_path):  # noqa: F811
    import resource

    model = transformers.AutoModelForSequenceClassification.from_pretrained(assets / "bert")
    tokenizer = transformers.AutoTokenizer.from_pretrained(assets / "bert")
    tokenizer.add_tokens([f"{number}{'x' * 3000}" for number in range(100)])  # larger than the weights
    result = secateur.prune(model, [TINY["bert"][1]()], max_macs=0.5)
    result.save(tmp_path / "complete", preprocessor=tokenizer)
    sizes = sorted(file.stat().st_size for file in (tmp_path / "complete").iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in sizes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1, limits[1]))
        try:
            with pytest.raises(secateur.CheckpointError, match="Cannot write"):
                result.save(tmp_path / "out", preprocessor=tokenizer)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert sorted(path.name for path in tmp_path.iterdir()) == ["complete"]
    result.save(tmp_path / "out", preprocessor=tokenizer)
    assert read_files(tmp_path / "out") == read_files(tmp_path / "complete")


def build_mlp():
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))


def test_dead_channels_are_pruned_first_without_error():
    dense, rows = build_mlp(), torch.randn(512, 8)
    for layer in dense[0], dense[2]:
        layer.bias.data[torch.randperm(64)[:40]] = -100
    pruned = secateur.prune(dense, [rows], max_params=0.3).model
    torch.testing.assert_close(pruned(rows), dense(rows), atol=2e-3, rtol=0)


@pytest.mark.parametrize("fault", ["a dead layer", "zeros", "a constant", "one sample, repeated", "huge values"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "llama"])
def test_degenerate_calibration_keeps_outputs_in_range(name, fault):
    build_model, make_batch = {
        "mlp": (build_mlp, lambda: torch.randn(16, 8)),
        "cnn": (build_plain_cnn, make_images),
    }.get(name) or TINY[name]
    dense = build_model().eval()
    make_inputs = (lambda: make_batch()["input_ids"]) if name in TINY else make_batch
    batch = make_inputs()
    if fault == "a dead layer":
        hidden = [layer for layer in dense.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][1]
        for parameter in hidden.parameters():
            parameter.data.zero_()
    batch = {
        "zeros": batch * 0,
        "a constant": batch * 0 + 3,
        "one sample, repeated": batch[:1].expand_as(batch),
        "huge values": batch if name in TINY else batch * 1e6,
    }.get(fault, batch)
    pruned = secateur.prune(dense, [batch], max_macs=0.6).model
    test_input = make_inputs() * (1e6 if fault == "huge values" and name not in TINY else 1)
    pruned_output, dense_output = (getattr(output := model(test_input), "logits", output) for model in (pruned, dense))
    assert pruned_output.abs().max() < 5 * dense_output.abs().max()


def make_padded_batch(lengths, pad):
    ids = torch.randint(3, 100, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(sum(lengths)))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return ids.where(mask == 1, pad), mask


@pytest.mark.parametrize(("name", "side"), [("bert", "right"), ("llama", "left")])
def test_a_one_shot_stream_of_ragged_batches_ignores_its_padding(name, side):
    dense = TINY[name][0]()

    def prune_with_padding(pad):
        def generate_batches():
            for lengths in itertools.cycle([[12, 3, 7, 9] * 4, [5, 2, 4], [20, 6] * 8, [9]]):
                ids, mask = make_padded_batch(lengths, pad)
                if side == "left":
                    ids, mask = ids.flip(1), mask.flip(1)
                yield {"input_ids": ids, "attention_mask": mask}

        result = secateur.prune(dense, generate_batches(), max_macs=0.6, samples=60)
        assert result.report.samples == 60
        return result.model

    batch = TINY[name][1]()
    torch.testing.assert_close(
        prune_with_padding(0)(**batch).logits, prune_with_padding(50)(**batch).logits, atol=2e-3, rtol=0
    )
