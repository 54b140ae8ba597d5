# ruff: noqa: F811
import json
import subprocess
import sys

import pytest
from cli_fixtures import assets, run_cli  # noqa: F401

from secateur.cli.options import parse_budget


@pytest.mark.parametrize(
    ("model", "data", "metric"),
    [("resnet", "images.parquet", "accuracy"), ("bert", "text.tsv", "accuracy"), ("gpt2", "text.tsv", "perplexity")],
)
def test_prune_then_evaluate_the_output_directory(run_cli, assets, tmp_path, model, data, metric):
    data, out = assets / data, tmp_path / "out"
    exit_code, output = run_cli(
        "prune",
        assets / model,
        "--data",
        data,
        "--test-data",
        data,
        "--max-macs",
        "60%",
        "--out",
        out,
        "--json",
        "--max-length",
        6,
    )
    report = json.loads(output)
    assert exit_code == 0
    assert report == json.loads((out / "report.json").read_text())
    assert 0.58 <= report["after"]["macs"] / report["before"]["macs"] <= 0.6
    score = json.loads(run_cli("evaluate", out, "--data", data, "--json")[1])
    assert (score["metric"], score["value"]) == (metric, report["after"]["test_score"])


def test_inspect(run_cli, assets):
    exit_code, output = run_cli("inspect", assets / "bert", "--data", assets / "text.tsv")
    assert exit_code == 0
    assert all(text in output for text in ("Floor", "MACs", "classifier", "an output of the model"))


def test_demo(run_cli):
    exit_code, output = run_cli("demo", "--json")
    report = json.loads(output)
    assert exit_code == 0
    assert report["after"]["macs"] <= report["before"]["macs"] / 4
    assert report["after"]["test_score"] > 0.95


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bert --data text.tsv --out new", "No budget"),
        ("bert --data text.tsv --out new.onnx --max-macs 50%", "needs --runtime onnxruntime"),
        ("bert --out new --max-macs 50%", "`data` is required"),
        ("bert --data text.tsv --out new --max-macs 150%", "out of range"),
        ("bert --data text.tsv --out new --max-macs half", "not a fraction"),
        ("bert --data text.tsv --out new --max-macs 1", "ambiguous"),
        ("bert --data text.tsv --out new --max-params 20", "the floor is"),
        ("bert --data text.tsv --out bert --max-macs 50%", "not an empty directory"),
        ("bert --data absent.tsv --out new --max-macs 50%", "does not exist"),
        ("bert --data images.parquet --out new --max-macs 50%", "no column named sentence"),
        ("bert --data text.tsv --out new --max-macs 50% --keep nothing", "matches no module"),
        ("./absent --data text.tsv --out new --max-macs 50%", "not a model directory"),
    ],
)
def test_bad_input_gives_one_message_and_writes_nothing(run_cli, assets, monkeypatch, arguments, message):
    monkeypatch.chdir(assets)
    exit_code, output = run_cli("prune", *arguments.split())
    assert exit_code != 0
    assert message in (exit_code if isinstance(exit_code, str) else output)
    assert not (assets / "new").exists()


@pytest.mark.parametrize(
    ("text", "value"), [("50%", 0.5), ("0.25", 0.25), ("1.5G", 1.5e9), ("20 MB", 2e7), ("2MiB", 2**21), ("300", 300)]
)
def test_budget_notation(text, value):
    assert parse_budget(text) == value


def test_help_does_not_import_torch():
    script = "import sys; from secateur.cli.app import app; app(['--help'], standalone_mode=False)"
    script += "; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--max-macs 60% --search threshold --importance taylor --p inf", "threshold"),
        ("--threshold 0.15", "threshold"),
        (
            "--max-macs 60% --genetic population=4 --genetic survivors=2 "
            "--genetic generations=1 --genetic fitness=loss --workdir work",
            "genetic",
        ),
    ],
)
def test_method_flags(run_cli, assets, tmp_path, monkeypatch, flags, name):
    monkeypatch.chdir(tmp_path)
    exit_code, output = run_cli(
        "prune", assets / "bert", "--data", assets / "text.tsv", "--out", "out", "--json", *flags.split()
    )
    assert exit_code == 0
    report = json.loads(output)
    assert report["search"]["name"] == name
    assert report["after"]["macs"] < report["before"]["macs"]
    assert (tmp_path / "work/journal.json").exists() == (name == "genetic")


def run_prune(run_cli, assets, model, data, out, *flags):
    exit_code, output = run_cli("prune", assets / model, "--data", assets / data, "--out", out, "--json", *flags)
    assert exit_code == 0, output
    return json.loads(output)


def test_training_flags(run_cli, assets, tmp_path):
    flags = "--max-macs", "60%", "--curve", "max_epochs=2", "--epochs", 2, "--training", "task=0.5"
    report = run_prune(run_cli, assets, "resnet", "images.parquet", tmp_path / "out", *flags)
    assert len(report["search"]["history"]) == len(report["training"]["history"]) == 2


def test_blocks_export_to_onnx_only_on_request(run_cli, assets, tmp_path, simulated_clock):
    flags = "--structure", "blocks", "--blocks", "sizes=4x1,8x1", "--min-speedup", 1.5
    report = run_prune(run_cli, assets, "bert", "text.tsv", tmp_path / "out", *flags)
    assert {tuple(row["block"]) for row in report["blocks"] if row["block"]} <= {(4, 1), (8, 1)}
    assert "Block" in (tmp_path / "out/report.html").read_text("utf-8")
    export = "export", tmp_path / "out", "--data", assets / "text.tsv", "--out", tmp_path / "model.onnx"
    assert "--dense" in run_cli(*export)[0] and not (tmp_path / "model.onnx").exists()
    assert run_cli(*export, "--dense")[0] == 0 and (tmp_path / "model.onnx").exists()


def test_a_profile_supports_a_decode_budget(run_cli, assets, tmp_path, simulated_clock):
    table = tmp_path / "table.json"
    assert run_cli("profile", assets / "gpt2", "--data", assets / "text.tsv", "--max-length", 6, "--out", table)[0] == 0
    flags = "--runtime", table, "--min-speedup", 1.5, "--phase", "decode", "--max-length", 6
    speed = run_prune(run_cli, assets, "gpt2", "text.tsv", tmp_path / "out", *flags)["speed"]
    assert speed["predicted"] and speed["phases"]["decode"]["before_ms"] >= 1.5 * speed["phases"]["decode"]["after_ms"]


def test_sweep_builds_every_point(run_cli, assets, tmp_path):
    data = "--data", assets / "text.tsv", "--val-data", assets / "text.tsv"
    exit_code, output = run_cli(
        "sweep", assets / "bert", *data, "--max-macs", "70%", "--max-macs", "0.4", "--out", tmp_path / "out", "--json"
    )
    assert exit_code == 0
    saved = [json.loads((tmp_path / f"out/{n}/report.json").read_text())["after"]["macs"] for n in range(2)]
    assert [point["macs"] for point in json.loads(output)] == saved == sorted(saved, reverse=True)
