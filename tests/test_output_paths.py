# ruff: noqa: F811
"""An output never replaces an input, and keeps the permissions of what it replaces."""

import os
import stat

import pytest
import torch
from cli_fixtures import run_cli  # noqa: F401
from torch import nn

import secateur
from secateur.core.files import write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and symlinks")


def build_mlp():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    "arguments",
    [
        "profile model --data input.json --out input.json",
        "profile model --data link.json --out sub/../input.json",
        "profile model --data input.json --out link.json",
        "profile model --data other --classes input.json --out input.json",
        "profile net.py:build --data other --out net.py",
        "export model --data other --weights input.pt2 --out input.pt2",
        "export model --data other --weights input.pt2:ema --out input.pt2",
        "export model --data input.json --out link.onnx",
    ],
)
def test_out_is_not_an_input(run_cli, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()
    input_paths = [tmp_path / name for name in ("input.json", "input.pt2", "net.py")]
    for path in input_paths:
        path.write_text("content")
    for name in "link.json", "link.onnx":
        (tmp_path / name).symlink_to("input.json")
    assert "would replace the input" in run_cli(*arguments.split())[0]
    assert {path.read_text() for path in input_paths} == {"content"}


def test_profile_replaces_only_a_latency_table(tmp_path, simulated_clock):
    path, batches = tmp_path / "table.json", [torch.randn(4, 4)]
    path.write_text('{"text": "a"}')
    with pytest.raises(secateur.CheckpointError, match="not a latency table"):
        secateur.profile(build_mlp(), batches, path)
    assert path.read_text() == '{"text": "a"}'
    path.write_text("")
    path.chmod(0o600)
    tables = []
    for batch in batches[0], batches[0][:2]:
        secateur.profile(build_mlp(), [batch], path)
        tables.append(path.read_text())
    assert tables[0] != tables[1]
    assert get_mode(path) == 0o600


@pytest.mark.parametrize("mode", [0o700, 0o777, 0o2750])
def test_an_empty_output_directory_keeps_its_mode(tmp_path, simulated_clock, mode):
    (output_directory := tmp_path / "out").mkdir()
    output_directory.chmod(mode)
    (tmp_path / "ordinary").touch()
    secateur.prune(build_mlp(), [torch.randn(64, 4)], max_macs=0.5, recover="none").save(output_directory)
    assert get_mode(output_directory) == mode
    assert {get_mode(path) for path in output_directory.iterdir()} == {get_mode(tmp_path / "ordinary")}


def test_a_special_file_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(secateur.CheckpointError, match="not a regular file"):
        write_atomically(tmp_path / "pipe", "content")
    assert (tmp_path / "pipe").is_fifo()
