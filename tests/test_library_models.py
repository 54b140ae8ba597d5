"""timm, torchvision and transformers models, through pruning, saving, loading and generation."""

import pytest
import torch
import transformers
from oracles import assert_same_outputs, build_masked_dense, count_macs, randomize_constants
from tiny_models import TINY, make_text_batch

import secateur


@pytest.mark.parametrize("name", TINY)
def test_the_pruned_model_equals_the_masked_dense_model_and_reloads_without_a_template(name, tmp_path):
    build_model, make_batch = TINY[name]
    dense, first = randomize_constants(build_model()), make_batch()
    result = secateur.prune(dense, [first], max_macs=0.6, search="uniform", recover="none")
    assert_same_outputs(result.model, build_masked_dense(dense, result.model), make_batch())
    assert count_macs(result.model, first) <= 0.6 * count_macs(dense, first)
    result.save(tmp_path / "out")
    loaded = secateur.load(tmp_path / "out")
    assert type(loaded) is type(dense)
    assert_same_outputs(loaded, result.model, first, tolerance=0)


@pytest.mark.parametrize("name", ["gpt2", "llama", "llama_few_kv", "phi3", "t5"])
def test_generation_with_a_cache_matches_generation_without(name, tmp_path):
    build_model, make_batch = TINY[name]
    calibration = {key: value for key, value in make_batch().items() if key != "attention_mask"}
    result = secateur.prune(build_model(), [calibration], max_macs=0.5, search="uniform")
    assert any(group.after < group.before and group.unit_channels >= 8 for group in result.report.groups)
    assert {item.reason for item in result.report.frozen} == {"it is an output of the model"}
    result.save(tmp_path / "out")
    prompt = make_text_batch(2, 6)
    prompt["attention_mask"][0, :2] = 0
    outputs = [
        model.generate(**prompt, max_new_tokens=8, min_new_tokens=8, do_sample=False, use_cache=cache)
        for model in (result.model, secateur.load(tmp_path / "out"))
        for cache in (False, True)
    ]
    assert all(torch.equal(outputs[0], other) for other in outputs[1:])
    assert result.model.config.use_cache


def test_perplexity_matches_the_models_own_loss():
    dense, batch = TINY["gpt2"][0](), make_text_batch()
    report = secateur.prune(dense, [batch], max_macs=0.8, test_data=[batch]).report
    assert report.metrics["test"]["name"] == "perplexity"
    assert report.before.test_score == pytest.approx(dense(**batch, labels=batch["input_ids"]).loss.exp().item())


def test_labels_give_an_encoder_decoder_its_decoder_inputs():
    batch = make_text_batch() | {"labels": torch.randint(3, 100, (16, 5))}
    report = secateur.prune(TINY["t5"][0](), [batch], max_macs=0.8).report
    assert report.after.macs <= 0.8 * report.before.macs


def test_save_pretrained_refuses_instead_of_writing_a_directory_that_cannot_load(tmp_path):
    pruned = secateur.prune(TINY["bert"][0](), [make_text_batch()], max_macs=0.6).model
    with pytest.raises(secateur.SecateurError, match=r"secateur\.save"):
        pruned.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_library_model_that_was_altered_is_not_rebuilt_wrongly(tmp_path):
    def build_altered_model():
        model = TINY["timm_resnet"][0]()
        model.conv1[0].stride = 1, 1
        return model

    batch = TINY["timm_resnet"][1]()
    result = secateur.prune(build_altered_model(), [batch], max_macs=0.6)
    result.save(tmp_path / "out")
    with pytest.raises(secateur.CheckpointError, match="model=ResNet"):
        secateur.load(tmp_path / "out")
    assert_same_outputs(secateur.load(tmp_path / "out", model=build_altered_model()), result.model, batch, tolerance=0)


def test_a_speech_batch_needs_only_features_and_labels():
    sizes = {
        f"{side}_{size_name}": n
        for side in ("encoder", "decoder")
        for size_name, n in [("layers", 1), ("ffn_dim", 64), ("attention_heads", 4)]
    }
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1)
    config = transformers.WhisperConfig(
        vocab_size=50, d_model=32, num_mel_bins=8, max_source_positions=10, **sizes, **tokens
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    batch = {"input_features": torch.randn(16, 8, 20), "labels": torch.tensor([[5, 6, 7, -100]] * 16)}
    report = secateur.prune(model, [batch], max_macs=0.8, test_data=[batch]).report
    hits = model(**batch).logits.argmax(-1)[:, :3] == batch["labels"][:, :3]
    assert report.before.test_score == pytest.approx(hits.float().mean().item())
    assert report.after.macs <= 0.8 * report.before.macs
