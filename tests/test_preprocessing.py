# ruff: noqa: F811
"""A checkpoint keeps the data flags and the tokenizer that its model was pruned with."""

import shutil
import sys

import pytest
import torch
import transformers
from cli_fixtures import assets, build_tokenizer, open_loader, run_cli, run_json  # noqa: F401
from tiny_models import TINY, WORDS, make_text_batch

import secateur
from secateur.checkpoint.history import mark_pruned

pytestmark = pytest.mark.usefixtures("simulated_clock")
FACTORIES = """
import transformers
from torch import nn

def build_cnn():
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers)

def build_bert():
    return transformers.AutoModelForSequenceClassification.from_pretrained("bert").bfloat16()

def build_subfolder_bert():
    return transformers.AutoModelForSequenceClassification.from_pretrained("bert", subfolder="other")

def build_resized_bert():
    model = transformers.AutoModelForSequenceClassification.from_pretrained("bert")
    model.resize_token_embeddings(101, mean_resizing=False)
    return model

def build_bert_and_tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained("bert")
    tokenizer.add_tokens(["splendid"])
    return build_resized_bert(), tokenizer

def build_batches():
    return [transformers.AutoTokenizer.from_pretrained("bert")(["a good film"] * 64, return_tensors="pt")]
"""
QUICK_PRUNE = "--max-macs", "80%", "--search", "uniform", "--recover", "none"


@pytest.fixture(autouse=True)
def _working_directory(assets, tmp_path, monkeypatch):
    shutil.copytree(assets, tmp_path, dirs_exist_ok=True)
    (tmp_path / "factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])


def prune_bert():
    model = transformers.AutoModelForSequenceClassification.from_pretrained("bert")
    return secateur.prune(model, [make_text_batch()], max_macs=0.8, search="uniform", recover="none")


def read_vocabulary(directory):
    return transformers.AutoTokenizer.from_pretrained(directory).get_vocab()


def test_image_flags_and_class_names_persist_through_a_second_prune(run_cli, tmp_path):
    dense_name = "factories.py:build_cnn"
    (tmp_path / "classes.txt").write_text("cat, feline\ndog\nbird\n")
    flags = "--image-size", "20x16", "--mean", "0.5", "--std", "0.25", "--classes", "classes.txt"
    data = "--data", "images.parquet"
    run_json(run_cli, "prune", dense_name, *data, *flags, *QUICK_PRUNE, "--out", "first")
    (tmp_path / "classes.txt").unlink()
    run_json(run_cli, "prune", dense_name, "--weights", "first", *data, *QUICK_PRUNE, "--out", "second")

    ((unit_pixels, _),) = open_loader(dense_name, image_size="20x16", mean="0", std="1").load_in_order("images.parquet")
    batches = open_loader(dense_name, "second").load_in_order("images.parquet")
    torch.testing.assert_close(next(iter(batches))[0], (unit_pixels - 0.5) / 0.25)
    assert batches.class_names == ["cat, feline", "dog", "bird"]
    ((overridden, _),) = open_loader(dense_name, "second", std="1").load_in_order("images.parquet")
    torch.testing.assert_close(overridden, unit_pixels - 0.5)


def test_export_uses_the_stored_image_size(run_cli):
    arguments = "--data", "images.parquet", "--image-size", "12", "--mean", "0", "--std", "1"
    run_json(run_cli, "prune", "factories.py:build_cnn", *arguments, *QUICK_PRUNE, "--out", "out")
    assert run_cli("export", "factories.py:build_cnn", "--weights", "out", *arguments[:2], "--out", "m.pt2")[0] == 0
    assert torch.export.load("m.pt2").example_inputs[0][0].shape[1:] == (3, 12, 12)


def test_max_length_persists_through_load_and_save(run_cli):
    run_json(run_cli, "prune", "bert", "--data", "text.tsv", "--max-length", 4, *QUICK_PRUNE, "--out", "first")
    secateur.save(secateur.load("first"), "second")
    ((inputs, _),) = open_loader("second").load_in_order("text.tsv")
    assert inputs["input_ids"].shape[1] == 4
    assert transformers.AutoTokenizer.from_pretrained("first").backend_tokenizer.truncation is None


def test_python_saves_only_the_given_tokenizer_and_propagates_it(tmp_path, caplog):
    result, tokenizer = prune_bert(), build_tokenizer(WORDS[:5] + WORDS[:4:-1])
    tokenizer.add_tokens(["splendid"])
    result.save("without")
    assert not list(tmp_path.glob("without/tokenizer*"))
    assert "preprocessor=tokenizer" in caplog.text
    result.save("first", preprocessor=tokenizer)
    secateur.save(secateur.load("first"), "second")
    secateur.save(secateur.load("second", model=TINY["bert"][0]()), "third")
    assert read_vocabulary("third") == tokenizer.get_vocab() != read_vocabulary("bert")
    with pytest.raises(secateur.CheckpointError, match="preprocessor must be"):
        result.save("invalid", preprocessor="bert")
    assert not list(tmp_path.glob("*invalid*"))


def test_a_stale_tokenizer_is_not_propagated(tmp_path):
    mark_pruned(model := TINY["bert"][0]())
    secateur.save(model, "first", preprocessor=build_tokenizer())
    resized, loaded = secateur.load("first"), secateur.load("first")
    resized.resize_token_embeddings(101, mean_resizing=False)
    secateur.save(resized, "resized")
    shutil.rmtree("first")
    secateur.save(resized, "first", preprocessor=build_tokenizer([*WORDS, "splendid"]))
    secateur.save(loaded, "replaced")
    assert not list(tmp_path.glob("re*ed/tokenizer*"))


def test_a_factorys_name_or_path_is_used_only_if_its_embeddings_match():
    torch.manual_seed(1)
    TINY["bert"][0]().save_pretrained("bert/other")
    loader = open_loader("factories.py:build_bert", "bert/other")
    assert loader.loaded.get_preprocessor().get_vocab() == read_vocabulary("bert")
    for name in "build_subfolder_bert", "build_resized_bert":
        with pytest.raises(secateur.ModelError, match="return model, tokenizer"):
            open_loader(f"factories.py:{name}").load_in_order("text.tsv")


def test_the_command_line_saves_the_tokenizer_of_a_factory(run_cli):
    arguments = "--data", "text.tsv", *QUICK_PRUNE, "--out", "out"
    run_json(run_cli, "prune", "factories.py:build_bert_and_tokenizer", *arguments)
    assert read_vocabulary("out") == read_vocabulary("bert") | {"splendid": len(WORDS)}
    assert "splendid" in open_loader("factories.py:build_resized_bert", "out").loaded.get_preprocessor().get_vocab()


def test_the_tokenizer_is_saved_when_a_function_gives_the_batches(run_cli):
    run_json(run_cli, "prune", "bert", "--data", "factories.py:build_batches", *QUICK_PRUNE, "--out", "out")
    assert read_vocabulary("out") == read_vocabulary("bert")
