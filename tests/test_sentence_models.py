# ruff: noqa: F811
"""sentence-transformers models, compared with that library's own `encode`."""

import json
import shutil

import pytest
import torch
from cli_fixtures import ROWS, assets, open_loader, run_cli, run_json  # noqa: F401
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from test_checkpoints import edit_manifest
from tiny_models import make_text_batch

import secateur
from secateur.data.texts import embed_sentences

pytestmark = pytest.mark.usefixtures("simulated_clock")
TEXTS = [sentence for sentence, _ in ROWS]
QUICK_PRUNE = {"max_macs": 0.8, "search": "uniform", "recover": "none"}


@pytest.fixture(scope="module")
def model_directory(assets, tmp_path_factory):
    torch.manual_seed(0)
    transformer = modules.Transformer(str(assets / "bert"), max_seq_length=7)
    pooling = modules.Pooling(64, ("max", "mean"))
    head = modules.Dense(128, 24, activation_function=torch.nn.GELU())
    model = SentenceTransformer(
        modules=[transformer, pooling, head, modules.Normalize()],
        prompts={"query": "very "},
        default_prompt_name="query",
        device="cpu",
        local_files_only=True,
    )
    directory = tmp_path_factory.mktemp("sentence_model")
    model.save(str(directory), create_model_card=False)
    return directory


def load_with_library(directory):
    return SentenceTransformer(str(directory), device="cpu", local_files_only=True)


def encode_texts(model):
    return model.encode(TEXTS, convert_to_tensor=True)


def prune_on_command_line(run_cli, assets, model, output_directory, *flags):
    arguments = "--data", assets / "text.tsv", "--max-macs", "80%", "--search", "uniform", "--recover", "none"
    return run_json(run_cli, "prune", model, *arguments, "--out", output_directory, *flags)


def test_the_command_line_computes_the_librarys_embeddings(assets, model_directory):
    loader = open_loader(model_directory, model_directory / "model.safetensors")
    (batch,) = loader.load_in_order(assets / "text.tsv")
    actual = embed_sentences(loader.model, batch)["sentence_embedding"]
    torch.testing.assert_close(actual, encode_texts(load_with_library(model_directory)))


def test_pooling_normalisation_and_max_length_are_preserved(run_cli, assets, model_directory, tmp_path):
    first, data_path = tmp_path / "first", assets / "text.tsv"
    report = prune_on_command_line(run_cli, assets, model_directory, first, "--test-data", data_path)
    pruned, expected = secateur.load(first), encode_texts(load_with_library(model_directory))
    embeddings = encode_texts(pruned)
    assert (type(pruned), pruned.max_seq_length, pruned.default_prompt_name) == (SentenceTransformer, 7, "query")
    torch.testing.assert_close(embeddings.norm(dim=1), torch.ones(len(TEXTS)))
    relative_error = float((embeddings - expected).norm() / expected.norm())
    assert report["after"]["test_score"] == pytest.approx(relative_error, rel=1e-3)

    assert run_cli("export", first, "--data", data_path, "--out", tmp_path / "model.pt2")[0] == 0
    (batch,) = open_loader(first).load_in_order(data_path)
    inputs = {name: value for name, value in batch.items() if torch.is_tensor(value)}
    program = torch.export.load(tmp_path / "model.pt2").module()
    torch.testing.assert_close(program(**inputs)["sentence_embedding"], embeddings)


def test_a_stock_config_directory_loads_in_the_library(run_cli, assets, model_directory, tmp_path):
    source = model_directory
    for name in "first", "second":
        prune_on_command_line(run_cli, assets, source, source := tmp_path / name, "--stock-config")
    pruned = secateur.load(source)
    pruned.save(str(tmp_path / "saved"), create_model_card=False)
    assert pruned.config.intermediate_size < 128
    for directory in source, tmp_path / "saved":
        torch.testing.assert_close(encode_texts(load_with_library(directory)), encode_texts(pruned))


def test_the_librarys_save_is_refused_and_secateurs_round_trips(model_directory, tmp_path):
    dense = load_with_library(model_directory)
    pruned = secateur.prune(dense, [make_text_batch()], forward=embed_sentences, **QUICK_PRUNE).model
    secateur.save(pruned, tmp_path / "out")
    for model in pruned, secateur.load(tmp_path / "out"), secateur.load(tmp_path / "out", model=dense):
        assert torch.equal(encode_texts(model), encode_texts(pruned))
        for save in model.save, model.save_pretrained, model[0].save:
            with pytest.raises(secateur.CheckpointError, match=r"secateur\.save"):
                save(str(tmp_path / "refused"))
    assert not (tmp_path / "refused").exists()

    for change in (
        lambda options: options["modules"][0].update({"class": "Transformer"}),
        lambda options: options["modules"][1]["config"].update(activation_function="os.getcwd"),
        lambda options: options["transformer"]["modality_config"]["text"].update(method="save_pretrained"),
    ):
        edited = shutil.copytree(tmp_path / "out", tmp_path / "edited", dirs_exist_ok=True)
        edit_manifest(edited, lambda manifest, change=change: change(manifest["source"]["options"]))
        with pytest.raises(secateur.CheckpointError, match="not part of the format"):
            secateur.load(edited)


def test_a_backbone_that_was_pruned_separately(model_directory, tmp_path):
    model = load_with_library(model_directory)
    model[0].model = secateur.prune(model[0].model, [make_text_batch()], **QUICK_PRUNE).model
    with pytest.raises(secateur.CheckpointError, match=r"secateur\.save"):
        model.save(str(tmp_path / "out"))
    secateur.save(model, tmp_path / "out")  # which must be empty
    assert torch.equal(encode_texts(secateur.load(tmp_path / "out")), encode_texts(model))


def test_other_model_types_are_not_reduced_to_their_backbone(model_directory, tmp_path):
    shutil.copytree(model_directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps({"model_type": "SparseEncoder"}))
    with pytest.raises(secateur.ModelError, match="model_type='SparseEncoder'"):
        open_loader(tmp_path)
