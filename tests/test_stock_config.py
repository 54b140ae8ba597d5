"""Channels(stock_config=True), verified with transformers' from_pretrained."""

import json

import pytest
import torch
import transformers
from language_models import build_decoder, make_token_batches
from nets import build_plain_cnn, make_images
from oracles import assert_same_outputs, build_masked_dense, count_macs, randomize_constants
from safetensors.torch import load_file
from tiny_models import TINY, make_image_batch, make_text_batch

import secateur

STOCK = secateur.Channels(stock_config=True)


def load_with_transformers(model, directory):
    loaded, loading_info = type(model).from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values())
    return loaded


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("bert", {"hidden_size", "num_attention_heads", "intermediate_size"}),
        ("gpt2", {"n_embd", "n_head", "n_inner"}),
        ("llama", {"hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size"}),
        ("phi3", {"hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size"}),
        ("t5", {"num_heads", "d_ff"}),
    ],
)
def test_from_pretrained_loads_the_directory(name, entries, tmp_path):
    build_model, make_batch = TINY[name]
    dense, first = randomize_constants(build_model()), make_batch()
    before = dense.config.to_dict()
    result = secateur.prune(dense, [first], max_macs=0.4, structure=STOCK, search="uniform", recover="none")
    assert dense.config.to_dict() == before
    assert {key for key, value in result.model.config.to_dict().items() if value != before[key]} == entries
    assert count_macs(result.model, first) <= 0.4 * count_macs(dense, first)
    result.save(tmp_path / "out")
    result.model.save_pretrained(tmp_path / "inherited")
    for directory in "out", "inherited":
        assert_same_outputs(
            load_with_transformers(dense, tmp_path / directory), build_masked_dense(dense, result.model), make_batch()
        )
    for template in None, build_model():
        assert_same_outputs(secateur.load(tmp_path / "out", template), result.model, first, tolerance=0)


@pytest.mark.parametrize("search", ["auto", "threshold", secateur.Genetic(population=4, survivors=2, generations=1)])
def test_every_search_respects_the_config(search, tmp_path):
    dense = TINY["llama"][0]()
    result = secateur.prune(dense, [make_text_batch(16)], max_params=0.5, structure=STOCK, search=search)
    result.save(tmp_path / "out")
    # vLLM reads every tensor of the indexed files, and rejects one that is not a parameter.
    weight_map = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    indexed_names = {name for file in set(weight_map.values()) for name in load_file(tmp_path / "out" / file)}
    assert indexed_names == weight_map.keys() == dict(result.model.named_parameters()).keys()
    loaded, prompt = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), make_text_batch(2, 5)
    assert torch.equal(*(model.generate(**prompt, max_new_tokens=5) for model in (loaded, result.model)))


def test_pruning_again(tmp_path):
    model = TINY["phi3"][0]()
    for step, structure in enumerate([STOCK, STOCK, secateur.Channels()]):
        result = secateur.prune(model, [make_text_batch()], max_macs=0.7, structure=structure, search="uniform")
        result.save(directory := tmp_path / str(step))
        model = secateur.load(directory)
        assert_same_outputs(model, result.model, make_text_batch(), tolerance=0)
        assert (directory / "config.json").exists() == (structure is STOCK)
    with pytest.raises(secateur.CheckpointError, match="stock_config"):
        model.save_pretrained(tmp_path / "inherited")
    with pytest.raises(secateur.ModelError, match="altered or pruned"):
        secateur.prune(model, [make_text_batch()], max_macs=0.7, structure=STOCK)


def test_widths_that_would_change_the_structure_are_avoided(tmp_path):
    # At equal widths, the stock class leaves out the first shortcut's projection.
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1], layer_type="basic")
    dense, batch = transformers.ResNetForImageClassification(config).eval(), {"pixel_values": make_image_batch()}
    structure = secateur.Channels(stock_config=True, align=16)
    with pytest.raises(secateur.BudgetError, match="stock config cannot express"):
        secateur.prune(dense, [batch], max_params=0.9, structure=structure)


def test_other_models_are_refused():
    with pytest.raises(secateur.ModelError, match="needs a transformers model"):
        secateur.prune(build_plain_cnn(), [make_images()], max_macs=0.5, structure=STOCK)


def test_the_default_widths_can_be_quantised_in_blocks():
    dense = build_decoder(
        hidden_size=16,
        intermediate_size=4096,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        num_hidden_layers=1,
    )
    options = {
        "structure": secateur.Channels(stock_config=True),
        "search": "uniform",
        "recover": "none",
        "keep": "model.norm",
    }
    width = secateur.prune(dense, make_token_batches(1), max_params=0.705, **options).model.config.intermediate_size
    assert width % 64 == 0 and 0.65 * 4096 < width < 0.7 * 4096
