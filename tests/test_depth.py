"""Whole layers are removed, against models whose removed layers add nothing."""

import pytest
import timm
import torch
import transformers
from language_models import build_decoder, make_token_batches
from oracles import compute_relative_error
from torch import nn

import secateur


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def scale_layer_outputs(model, indices, factor=0.0):
    for index in indices:
        layer = model.model.layers[index]
        layer.self_attn.o_proj.weight.data *= factor
        layer.mlp.down_proj.weight.data *= factor
    return model


def generate_tokens(model):
    return model.generate(torch.arange(3, 20)[None], max_new_tokens=6, do_sample=False).tolist()


def test_the_layers_that_add_nothing_go_and_the_rest_keep_their_attention_types(tmp_path):
    layer_types = ["full_attention", "full_attention", "sliding_attention", "full_attention", "sliding_attention"]
    options = {"layer_types": layer_types, "use_sliding_window": True, "sliding_window": 4}
    dense, data = (
        scale_layer_outputs(build_decoder("Qwen2", num_hidden_layers=5, **options), [0, 3]),
        make_token_batches(2),
    )
    budget = count_parameters(dense) - 2 * count_parameters(dense.model.layers[0])
    result = secateur.prune(dense, data, max_params=budget, structure="depth", recover="none")
    assert result.report.removed == {"layers": ["model.layers.0", "model.layers.3"]}
    assert result.report.after.params == count_parameters(result.model) == budget
    assert dense.config.num_hidden_layers == len(dense.model.layers) == 5
    result.save(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for model in result.model, reloaded, secateur.load(tmp_path), secateur.load(tmp_path, model=dense):
        assert model.config.layer_types == ["full_attention", "sliding_attention", "sliding_attention"]
        torch.testing.assert_close(model(**data[0]).logits, dense(**data[0]).logits)
        assert generate_tokens(model) == generate_tokens(dense)


@pytest.mark.parametrize("stock_config", [False, True])
def test_layers_and_channels_share_a_budget_and_a_second_run_still_loads(stock_config, tmp_path):
    dense, data = scale_layer_outputs(build_decoder(num_hidden_layers=4), [1], 0.01), make_token_batches()
    structure = ["depth", secateur.Channels(stock_config=stock_config)]
    first = secateur.prune(dense, data, max_macs=0.65, structure=structure, epochs=1)
    assert "model.layers.1" in first.report.removed["layers"]
    assert first.report.after.macs == secateur.inspect(first.model, data).dense.macs <= 0.65 * first.report.before.macs
    assert any(0 < group.after < group.before for group in first.report.groups)
    second = secateur.prune(first.model, data, max_macs=0.9, structure="depth")
    assert len(second.model.model.layers) == second.model.config.num_hidden_layers < len(first.model.model.layers)
    second.save(tmp_path)
    assert (tmp_path / "config.json").exists() == stock_config
    for model in secateur.load(tmp_path), secateur.load(tmp_path, model=dense):
        assert model(**data[0]).logits.equal(second.model(**data[0]).logits)
        assert generate_tokens(model) == generate_tokens(second.model)


def test_repair_bridges_the_gap():
    dense, data = scale_layer_outputs(build_decoder(num_hidden_layers=3), [1], 0.3), make_token_batches(33, 32)
    errors = []
    for method in "none", "repair":
        result = secateur.prune(dense, data[1:], max_macs=0.8, structure="depth", recover=method)
        assert result.report.removed == {"layers": ["model.layers.1"]}
        errors.append(compute_relative_error(result.model, dense, data[0]))
    assert errors[1] < 0.95 * errors[0]


def test_a_cnn_loses_only_blocks_without_a_projection(tmp_path):
    dense = timm.create_model("test_resnet", layers=(2, 3, 1, 1), zero_init_last=False).eval()
    dense.layer2[1].bn2.weight.data.zero_()
    data = list(torch.randn(2, 16, 3, 32, 32))
    result = secateur.prune(dense, data, max_macs=0.99, structure="depth", recover="none")
    assert result.report.removed == {"layers": ["layer2.1"]}
    result.save(tmp_path)
    torch.testing.assert_close(secateur.load(tmp_path, model=dense)(data[0]), dense(data[0]))
    with pytest.raises(secateur.BudgetError, match="with this `structure`, the floor"):
        secateur.prune(dense, data, max_macs=0.99, structure="depth", keep=["layer1", "layer2"])


def test_an_encoder_decoder_keeps_the_layer_that_computes_its_position_bias(tmp_path):
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=4, d_ff=32, num_layers=3, num_heads=2, decoder_start_token_id=0
    )
    dense = transformers.T5ForConditionalGeneration(config).eval()
    batch = {"input_ids": torch.randint(2, 50, (16, 6)), "decoder_input_ids": torch.randint(2, 50, (16, 5))}
    result = secateur.prune(dense, [batch], max_params=0.45, structure="depth", recover="none")
    assert sorted(name[-1] for name in result.report.removed["layers"]) == ["1", "1", "2", "2"]
    result.save(tmp_path)
    for model in transformers.T5ForConditionalGeneration.from_pretrained(tmp_path), secateur.load(tmp_path):
        torch.testing.assert_close(model(**batch).logits, result.model(**batch).logits)


def test_a_model_without_repeated_blocks_is_refused():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    with pytest.raises(secateur.ModelError, match="needs a list of repeated blocks"):
        secateur.prune(model, [torch.randn(32, 4)], max_macs=0.5, structure="depth")


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ([], "is not one of"),
        (["depth", "depth"], "twice"),
        (["mixed", "channels"], "twice"),
        (["depth", "blocks"], "two runs"),
    ],
)
def test_an_invalid_list_of_structures_is_refused(structure, message):
    with pytest.raises(secateur.SecateurError, match=message):
        secateur.prune(nn.Linear(2, 2), [], max_macs=0.5, structure=structure)
