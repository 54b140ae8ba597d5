"""Exports with a key-value cache, decoded in ONNX Runtime as a client does and compared with `generate`."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from test_export import assert_close, build_mlp, export_to_path, get_input_shapes
from tiny_models import TINY, make_text_batch

import secateur
from secateur.calibration.reader import BatchReader
from secateur.export.verified import export_model

pytestmark = pytest.mark.filterwarnings("error:The model's code")
TOKENS = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 8, "initializer_range": 0.3}
STEP_COUNT = 12


def build_gpt2():
    config = transformers.GPT2Config(**TOKENS, n_embd=16, n_head=2, n_layer=1, initializer_range=0.3)
    return transformers.GPT2LMHeadModel(config).eval()


def generate_in_pytorch(model, **inputs):
    settings = {"max_new_tokens": STEP_COUNT, "eos_token_id": None, "output_logits": True}
    outputs = transformers.GenerationMixin.generate(model, **inputs, **settings, return_dict_in_generate=True)
    return outputs.sequences[:, -STEP_COUNT:], torch.stack(outputs.logits, 1)


def generate_in_onnx(path, tokens, mask=None, later_feeds=None, **feeds):
    """Greedy tokens and their logits. As in transformers.js, the first cache has size 0 on each unknown axis."""
    session = onnxruntime.InferenceSession(path)
    for value in session.get_inputs():
        if value.name.startswith("past_key_values."):
            shape = [len(tokens) if size == "batch_size" else size for size in value.shape]
            feeds[value.name] = np.zeros([0 if isinstance(size, str) else size for size in shape], np.float32)
    tokens, step_logits = tokens.numpy(), []
    for _ in range(STEP_COUNT):
        if mask is not None:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            feeds |= {"attention_mask": mask.numpy(), "position_ids": positions.numpy()}
            mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
        logits, *cache = session.run(None, feeds | {"input_ids": tokens})
        names = [value.name.replace("present.", "past_key_values.") for value in session.get_outputs()[1:]]
        feeds |= dict(zip(names, cache, strict=True)) | (later_feeds or {})
        step_logits.append(torch.from_numpy(logits[:, -1]))
        tokens = logits[:, -1:].argmax(-1)
    logits = torch.stack(step_logits, 1)
    return logits.argmax(-1), logits


def assert_same_generation(path, model):
    for count, length in (1, 1), (4, 11):
        prompt = make_text_batch(count, length)
        prompt["attention_mask"][1:, :4] = 0
        assert_close(generate_in_onnx(path, *prompt.values()), generate_in_pytorch(model, **prompt))


def test_a_pruned_decoder_generates_beyond_its_sliding_window(tmp_path):
    config = transformers.MistralConfig(
        **TOKENS, **SIZES, num_hidden_layers=2, num_key_value_heads=4, sliding_window=14
    )
    dense = transformers.MistralForCausalLM(config).eval()
    dense.config.name_or_path = "/private/checkpoint"
    dense.model.layers[0].self_attn.o_proj.weight.data[:, 8:] = 0
    model = secateur.prune(dense, [make_text_batch()], max_macs=0.85, recover="none").model
    path = export_to_path(model, make_text_batch(), tmp_path / "model.onnx", kv_cache=True)
    head_counts = [layer.self_attn.k_proj.out_features // 4 for layer in model.model.layers]
    assert head_counts[0] != head_counts[1]
    assert get_input_shapes(path) == {
        "input_ids": ["batch_size", "sequence_length"],
        "attention_mask": ["batch_size", "total_sequence_length"],
        "position_ids": ["batch_size", "sequence_length"],
    } | {
        f"past_key_values.{index}.{kind}": ["batch_size", head_count, "past_sequence_length", 4]
        for index, head_count in enumerate(head_counts)
        for kind in ("key", "value")
    }
    assert_same_generation(path, model)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["config.json", "generation_config.json", "model.onnx"]
    assert transformers.AutoConfig.from_pretrained(tmp_path).sliding_window == 14
    for file in tmp_path.iterdir():
        assert b".py" not in file.read_bytes()
        assert b"private" not in file.read_bytes()
    assert model.config.use_cache


def build_t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 4}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**TOKENS, **sizes, decoder_start_token_id=0))
    source = make_text_batch(3, 13)
    source["attention_mask"][1:, -5:] = 0
    return model.eval(), make_text_batch(), source


def build_whisper():
    sizes = {"layers": 1, "ffn_dim": 16, "attention_heads": 4}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    sizes |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 10, "init_std": 0.3}
    config = transformers.WhisperConfig(**TOKENS, **sizes, decoder_start_token_id=0, begin_suppress_tokens=None)
    batch, source = ({"input_features": torch.randn(count, 8, 20)} for count in (16, 3))
    return transformers.WhisperForConditionalGeneration(config).eval(), batch, source


@pytest.mark.parametrize("build_case", [build_t5, build_whisper])
def test_a_pruned_encoder_decoder_computes_cross_attention_keys_once(build_case, tmp_path):
    dense, batch, source = build_case()
    batch["decoder_input_ids"] = torch.randint(3, 100, (16, 5))
    model = secateur.prune(dense, [batch], max_macs=0.8, search="uniform", recover="none").model
    export_to_path(model, batch, tmp_path / "model.onnx", kv_cache=True)
    assert sorted(file.name for file in tmp_path.glob("*.onnx")) == ["decoder_model_merged.onnx", "encoder_model.onnx"]
    encoder = onnxruntime.InferenceSession(tmp_path / "encoder_model.onnx")
    (states,) = encoder.run(["last_hidden_state"], {name: tensor.numpy() for name, tensor in source.items()})
    feeds = {"encoder_attention_mask": source["attention_mask"].numpy()} if "attention_mask" in source else {}
    actual = generate_in_onnx(
        tmp_path / "decoder_model_merged.onnx",
        torch.zeros(3, 1, dtype=torch.long),
        later_feeds={"encoder_hidden_states": np.full_like(states, np.nan)},
        encoder_hidden_states=states,
        **feeds,
    )
    assert_close(actual, generate_in_pytorch(model, **source))


def test_a_transform_gets_valid_feeds_and_a_diverging_file_is_refused(tmp_path):
    model, batch = build_gpt2(), make_text_batch(4, 10)
    batch["attention_mask"][0, 3:] = 0
    example = BatchReader(model).convert_batch(batch)

    def zero_logits(path, list_feeds):
        assert_same_generation(path, model)
        session, feeds = onnxruntime.InferenceSession(path), list(list_feeds(example))
        assert [step["past_key_values.0.key"].shape[2] for step in feeds] == [0, 5, 6, 7]
        assert feeds[0]["attention_mask"][0].tolist() == [0, 0, 1, 1, 1]
        assert torch.equal(feeds[0]["input_ids"][0, 2:], batch["input_ids"][0, :3])
        for step in feeds:
            session.run(None, {name: tensor.numpy() for name, tensor in step.items()})
        prompts.append({name: feeds[0][name] for name in batch})
        graph = (file := onnx.load(path)).graph
        next(node for node in graph.node if "logits" in node.output).output[0] = "scores"
        graph.node.append(onnx.helper.make_node("Sub", ["scores", "scores"], ["logits"]))
        onnx.save(file, path)

    prompts = []
    with pytest.raises(secateur.ModelError, match="diverge from PyTorch's by") as error:
        export_model(model, example, tmp_path / "model.onnx", kv_cache=True, transform=zero_logits)
    entropy = torch.distributions.Categorical(logits=generate_in_pytorch(model, **prompts[0])[1][:, :5]).entropy()
    assert f"by {np.log(100) - entropy.mean().item():.3g}," in str(error.value)
    assert not any(tmp_path.iterdir())


def test_an_int8_result_generates_with_a_cache(tmp_path):
    keywords = {"max_macs": 1.0, "runtime": "onnxruntime", "quantize": "int8"}
    result = secateur.prune(build_gpt2(), [batch := make_text_batch(32, 10)], **keywords)
    result.export(path := tmp_path / "model.onnx", kv_cache=True)
    assert "MatMulInteger" in {node.op_type for node in onnx.load(path).graph.node}
    session, tokens = onnxruntime.InferenceSession(path), batch["input_ids"].numpy()
    cache = [np.zeros((32, 2, 0, 8), np.float32)] * 2
    for start, stop in (0, 9), (9, 10):
        positions = np.tile(np.arange(start, stop), (32, 1))
        feeds = {
            "input_ids": tokens[:, start:stop],
            "attention_mask": np.ones((32, stop), int),
            "position_ids": positions,
        }
        logits, *cache = session.run(
            None, feeds | {"past_key_values.0.key": cache[0], "past_key_values.0.value": cache[1]}
        )
    expected = result.model(**batch).logits[:, -1:].detach().numpy()
    assert np.linalg.norm(logits - expected) < 0.1 * np.linalg.norm(expected)


def test_a_branch_on_length_is_enforced_and_an_existing_config_is_kept(tmp_path):
    (tmp_path / "config.json").write_text("old")
    model = build_gpt2()
    model.lm_head.register_forward_hook(lambda _, inputs, logits: -logits if logits.shape[1] > 9 else logits)
    with pytest.warns(UserWarning, match="requires sequence_length <= 9"), pytest.warns(UserWarning, match="was kept"):
        path = export_to_path(model, make_text_batch(), tmp_path / "model.onnx", kv_cache=True)
    assert (tmp_path / "config.json").read_text() == "old"
    generate_in_onnx(path, *make_text_batch(1, 9).values())
    with pytest.raises(Exception, match="shape_guard"):
        generate_in_onnx(path, *make_text_batch(1, 10).values())


def test_a_decoder_that_is_wrong_on_single_tokens_is_not_written(tmp_path):
    model = build_gpt2()
    model.transformer.ln_f.register_forward_hook(lambda _, inputs, x: -x if x.shape[1] == 1 else x)
    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(secateur.ModelError, match="differ from those of `generate`"):
        export_to_path(model, make_text_batch(), path, kv_cache=True)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(path.name, "old")]


def test_refusals(tmp_path):
    path, batch = tmp_path / "model.onnx", make_text_batch()
    with pytest.raises(secateur.SecateurError, match="ONNX only"):
        export_to_path(build_gpt2(), batch, tmp_path / "model.pt2", kv_cache=True)
    for model, example in (build_mlp(), torch.randn(4, 8)), (TINY["bert"][0](), batch):
        with pytest.raises(secateur.ModelError, match="can generate"):
            export_to_path(model, example, path, kv_cache=True)
    with pytest.raises(secateur.DataError, match="token ids only"):
        export_to_path(build_gpt2(), {"inputs_embeds": torch.randn(2, 3, 16)}, path, kv_cache=True)
    recurrent = transformers.MambaForCausalLM(transformers.MambaConfig(**TOKENS, hidden_size=16, num_hidden_layers=1))
    with pytest.raises(secateur.ModelError, match="LinearAttentionLayer"):
        export_to_path(recurrent, batch, path, kv_cache=True)
    (tmp_path / "encoder_model.onnx").write_text("old")
    with pytest.raises(secateur.CheckpointError, match=r"encoder_model\.onnx' already exists"):
        export_to_path(build_t5()[0], batch, path, kv_cache=True)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("encoder_model.onnx", "old")]
