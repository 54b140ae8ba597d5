# ruff: noqa: F811
"""Models by factory, weights file and name, and their tasks."""

import argparse
import json
import shutil
import sys

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from cli_fixtures import assets, open_loader, run_cli  # noqa: F401
from PIL import Image
from safetensors.torch import save_file
from tiny_models import TINY

import secateur
from secateur.data.models import open_model

FACTORY_SOURCE = """
import torch
from torch import nn

def build():
    print("building")
    return nn.Sequential(nn.Linear(6, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 3))

def batches():
    for rows in torch.randn(50, 6, generator=torch.Generator().manual_seed(0)).split(16):
        yield {"rows": rows}

def call(model, batch):
    return model(batch["rows"])

def samples():
    return torch.utils.data.TensorDataset(torch.randn(50, 6), torch.zeros(50).long())

def broken():
    return 1 / 0

def number():
    return 3
"""


@pytest.fixture
def net(tmp_path, monkeypatch):
    """A model from net.py in the current directory, with weights that its factory does not give."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "net.py").write_text(FACTORY_SOURCE)
    model = open_model("net.py:build").model
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


def add_prefix(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    ("wrap", "key"),
    [
        (lambda state: state, ""),
        (lambda state: add_prefix("module._orig_mod.", state), ""),
        (lambda state: {"net": add_prefix("module.", state), "epoch": 3, "args": argparse.Namespace(lr=1)}, ""),
        (lambda state: {"state_dict": add_prefix("model.", state) | {"loss.weight": torch.ones(3)}}, ""),
        (lambda state: {name: t for name, t in state.items() if "num_batches" not in name}, ""),
        (lambda state: {"model": {name: t * 0 for name, t in state.items()}, "ema": state}, ":ema"),
    ],
)
def test_state_dicts_as_training_scripts_save_them(net, wrap, key):
    torch.save(wrap(net.state_dict()), "w.pt")
    torch.testing.assert_close(open_model("net.py:build", f"w.pt{key}").model.state_dict(), net.state_dict())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda net: net, "holds Python objects"),
        (lambda net: {"epoch": 3}, "holds no tensors"),
        (lambda net: {"model": net.state_dict(), "ema": net.state_dict()}, "several models .* w.pt:model"),
        (lambda net: net[:2].state_dict(), "lacks '3.weight'"),
        (lambda net: net.state_dict() | {"4.weight": torch.ones(1)}, "has no '4.weight'"),
        (lambda net: net.state_dict() | {"3.bias": torch.ones(1)}, "size mismatch for 3.bias"),
    ],
)
def test_weights_that_do_not_fit_are_refused(net, content, message):
    torch.save(content(net), "w.pt")
    with pytest.raises(secateur.ModelError, match=message):
        open_model("net.py:build", "w.pt")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("net.py", "must name a function"),
        ("absent.py:build", "does not exist"),
        ("net.py:absent", "It has 'build', 'batches'"),
        ("net.py:broken", "on line 20: ZeroDivisionError"),
        ("net.py:number", "not int"),
        ("torchvision/absent", "no image classifier"),
    ],
)
def test_names_that_give_no_model(net, name, message):
    with pytest.raises(secateur.SecateurError, match=message):
        open_model(name)


def test_a_factorys_model_is_pruned_and_then_evaluated(run_cli, net):
    save_file(net.state_dict(), "w.safetensors")
    inputs = torch.randn(100, 6)
    labels = net(inputs).argmax(1)
    np.savez("d.npz", x=inputs.double(), y=labels)
    line = "prune net.py:build --weights w.safetensors --data d.npz --test-data d.npz --max-macs 25% --out out"
    report = json.loads(run_cli(*line.split(), "--json")[1])
    expected = (secateur.load("out", net)(inputs).argmax(1) == labels).double().mean()
    score = json.loads(run_cli("evaluate", "net.py:build", "--weights", "out", "--data", "d.npz", "--json")[1])
    assert report["before"]["test_score"] == 1
    assert score["value"] == report["after"]["test_score"] == expected < 1
    assert "add --weights out" in run_cli("evaluate", "out", "--data", "d.npz")[0]


def test_any_other_model_is_compared_with_its_dense_outputs(run_cli, net):
    flags = "net.py:build", "--data", "net.py:batches", "--forward", "net.py:call"
    _, output = run_cli("prune", *flags, "--test-data", "net.py:batches", "--max-macs", "50%", "--out", "o", "--json")
    assert json.loads(output)["metrics"]["test"].items() >= {"name": "relative error", "samples": 50}.items()
    assert "nothing to score against" in run_cli("evaluate", *flags)[0]


def test_a_factorys_batches_can_be_read_again(net):
    loader = open_loader("net.py:build", batch_size=16)
    generated, loaded = (loader.load_shuffled(f"net.py:{name}", 8, 0) for name in ("batches", "samples"))
    assert [len(list(batches)) for batches in (generated, generated, loaded, loaded)] == [len(loaded)] * 4 == [4] * 4


def test_a_torchvision_name_takes_its_default_weights_and_preprocessing(tmp_path, monkeypatch):
    default, dense = torchvision.models.SqueezeNet1_1_Weights.DEFAULT, torchvision.models.squeezenet1_1()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: dense.state_dict())
    image = Image.effect_noise((40, 30), 50).convert("RGB")
    image.save(tmp_path / "a.png")
    loader = open_loader("torchvision/squeezenet1_1")
    torch.testing.assert_close(loader.model.state_dict(), dense.state_dict())
    secateur.prune(loader.model, [torch.randn(2, 3, 32, 32)], max_macs=1.0).save(tmp_path / ".out")
    for source in loader, open_loader(tmp_path / ".out"):
        torch.testing.assert_close(list(source.load_in_order(tmp_path)), [default.transforms()(image)[None]])


def test_fine_tuned_weights_set_the_number_of_classes(assets, tmp_path):
    for name, tuned in [
        ("squeezenet1_1", torchvision.models.squeezenet1_1(num_classes=7)),
        (assets / "resnet", timm.create_model("test_resnet", num_classes=7)),
    ]:
        torch.save(tuned.state_dict(), tmp_path / "w.pt")
        loader = open_loader(name, tmp_path / "w.pt")
        torch.testing.assert_close(loader.model.state_dict(), tuned.state_dict())
        assert not loader.load_in_order(assets / "images.parquet").class_names


def save_with_bert_tokenizer(model, assets, directory):
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(assets / "bert").save_pretrained(directory)
    return directory


def test_an_embedding_model_is_compared_with_its_dense_outputs(run_cli, assets, tmp_path, caplog):
    directory, data = save_with_bert_tokenizer(TINY["bert"][0]().bert, assets, tmp_path / "m"), assets / "text.tsv"
    _, output = run_cli(
        "prune", directory, "--data", data, "--test-data", data, "--max-macs", "60%", "--out", tmp_path / "o", "--json"
    )
    assert json.loads(output)["metrics"]["test"]["name"] == "relative error"
    assert "labels" in caplog.text


def test_a_transformers_image_classifier_maps_directories_through_its_labels(tmp_path):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], id2label={0: "dog", 1: "bird", 2: "cat, feline"}
    )
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "m")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path / "m")
    for name in "cat", "dog":
        (tmp_path / "d" / name).mkdir(parents=True)
        Image.new("L", (9, 9)).save(tmp_path / "d" / name / "a.jpg")
    batches = open_loader(tmp_path / "m").load_in_order(tmp_path / "d")
    ((inputs, labels),) = batches
    assert (inputs["pixel_values"].shape, labels.tolist()) == ((2, 3, 16, 16), [2, 0])
    assert batches.class_names == ["dog", "bird", "cat, feline"]


def test_remote_code_runs_only_on_its_flag(run_cli, assets, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", sys.path[:])
    directory, marker = shutil.copytree(assets / "bert", tmp_path / "m"), tmp_path / "ran"
    (directory / "own.py").write_text(
        f"import transformers\nopen({str(marker)!r}, 'w').close()\n"
        "class Own(transformers.BertForSequenceClassification): pass\n"
    )
    config = json.loads((directory / "config.json").read_text())
    config |= {"architectures": ["Own"], "auto_map": {"AutoModelForSequenceClassification": "own.Own"}}
    (directory / "config.json").write_text(json.dumps(config))
    assert "--trust-remote-code" in run_cli("evaluate", directory, "--data", assets / "text.tsv")[0]
    assert not marker.exists()
    remote_result = run_cli("evaluate", directory, "--data", assets / "text.tsv", "--trust-remote-code", "--json")
    assert marker.exists()
    assert remote_result == run_cli("evaluate", assets / "bert", "--data", assets / "text.tsv", "--json")


@pytest.mark.parametrize(
    ("module", "model", "data", "extra"),
    [
        ("timm", "resnet", "images.parquet", "timm"),
        ("transformers", "bert", "text.tsv", "transformers"),
        ("torchvision.models", "torchvision/resnet18", "images.parquet", "torchvision"),
        ("pyarrow.parquet", "resnet", "images.parquet", "data"),
        ("PIL.Image", "resnet", "images.parquet", "data"),
        ("datasets", "bert", "someone/reviews", "datasets"),
    ],
)
def test_a_missing_extra_is_named(run_cli, assets, monkeypatch, module, model, data, extra):
    monkeypatch.chdir(assets)
    monkeypatch.setitem(sys.modules, module, None)
    assert f"'{extra}' extra" in run_cli("evaluate", model, "--data", data)[0]
