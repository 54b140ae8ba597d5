# ruff: noqa: F811
"""GGUF files, against the gguf package and llama.cpp's own decoding."""

import json
import re
import shutil
from contextlib import closing, nullcontext

import gguf
import pytest
import torch
from cli_fixtures import run_cli, run_json  # noqa: F401
from clock import Clock
from hypothesis import given, settings
from hypothesis import strategies as st
from language_models import CHAT_TEMPLATE, build_decoder, make_token_batches, train_tokenizer
from nets import build_plain_cnn, make_images

import secateur
from secateur.llama_cpp.architectures import Decoder
from secateur.llama_cpp.block_formats import quantize_matrix
from secateur.llama_cpp.server import LlamaServer
from secateur.llama_cpp.vocabulary import describe_tokenizer, verify_tokenizer
from secateur.llama_cpp.writer import write_gguf

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp on PATH")
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 16, "rope_theta": 100.0}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
GEMMA3_LAYERS = ["sliding_attention", "full_attention"]


def prune_for_llama_cpp(model, data=None, **keywords):
    keywords = {"runtime": "llama.cpp", "preprocessor": train_tokenizer()} | keywords
    return secateur.prune(model, data or make_token_batches(), **keywords)


def read_field(path, key):
    return gguf.GGUFReader(path).fields[key].contents()


def assert_same_decoding(server, model, tokenizer, tolerance):
    """Each token that llama.cpp picks must be PyTorch's best, or within `tolerance` of it."""
    prompt = torch.randint(3, 300, (20,)).tolist()
    allowed = [
        token_id for token_id in range(len(tokenizer)) if re.fullmatch(r" ?[a-zA-Z0-9]+", tokenizer.decode([token_id]))
    ]
    tokens = server.generate_tokens(prompt, 16, allowed)
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
    assert len(allowed) > 20 and len(tokens) == 16
    assert (logits[:, allowed].amax(1) - logits[range(16), tokens]).max() <= tolerance


@settings(max_examples=10)
@given(st.sampled_from(["Q8_0", "Q4_0"]), st.integers(1, 4), st.integers(0, 99))
def test_blocks_decode_and_beat_the_reference_rounding(type_name, block_count, seed):
    generator, width = torch.Generator().manual_seed(seed), 32 * block_count
    matrix = torch.randn(24, width, generator=generator)
    matrix[0, :32] = 0
    features = torch.randn(256, width // 4, generator=generator) @ torch.randn(width // 4, width, generator=generator)
    kind = gguf.GGMLQuantizationType[type_name]

    def compute_error(encoded, inputs):
        return float((inputs @ (torch.tensor(gguf.dequantize(encoded, kind)) - matrix).T).norm())

    reference, identity = gguf.quantize(matrix.numpy(), kind), torch.eye(width)
    assert compute_error(quantize_matrix(matrix, type_name, None), identity) < 1.02 * compute_error(reference, identity)
    compensated = quantize_matrix(matrix, type_name, (features.T @ features).tril())
    assert compute_error(compensated, features) < 0.75 * compute_error(reference, features)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "overrides", "tokenizer_kind"),
    [
        ("Llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}, "llama3"),
        ("Mistral", {"sliding_window": 48}, "sentencepiece"),
        ("Qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}, "qwen2"),
        ("Qwen3", {}, "gpt2"),
        ("Gemma", {}, "sentencepiece"),
        ("Gemma2", {"sliding_window": 8, "query_pre_attn_scalar": 8, "final_logit_softcapping": 2.0}, "digits"),
        ("Gemma3", {"sliding_window": 8, "layer_types": GEMMA3_LAYERS, "rope_parameters": GEMMA3_ROPE}, "digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_family_decodes_and_tokenizes_as_in_pytorch(family, overrides, tokenizer_kind, tmp_path):
    model, tokenizer = build_decoder(family, **overrides), train_tokenizer(tokenizer_kind)
    write_gguf(Decoder(model), describe_tokenizer(tokenizer, model), None, (), path := tmp_path / "model.gguf")
    tokens = torch.randint(3, 300, (1, 40))
    with closing(LlamaServer(path, 64, returns_hidden_states=True)) as server:
        expected = model.model(tokens).last_hidden_state[0].detach()
        assert (server.compute_hidden_states(tokens[0].tolist()) - expected).norm() < 0.01 * expected.norm()
        assert_same_decoding(server, model, tokenizer, 0.02)
        verify_tokenizer(tokenizer, server)
    assert read_field(path, "tokenizer.chat_template") == CHAT_TEMPLATE


@needs_llama_cpp
def test_per_layer_widths_run_and_the_report_describes_the_file(tmp_path):
    model, test_data = build_decoder(intermediate_size=256), make_token_batches(2)
    model.model.layers[1].mlp.down_proj.weight.data[:, 40:] *= 1e-3
    model.model.layers[1].self_attn.o_proj.weight.data[:, 64:] *= 1e-3
    test_data[0]["attention_mask"] = (torch.arange(24) < torch.tensor([[24], [9], [2], [17]])).long()
    result = prune_for_llama_cpp(model, max_bytes=0.42, quantize="q8_0", test_data=test_data)
    result.export(path := tmp_path / "pruned.gguf")
    report = result.report
    assert 0.37 * report.before.bytes < path.stat().st_size == report.after.bytes <= 0.42 * report.before.bytes
    assert read_field(path, "general.architecture") == "deci"
    assert len(set(read_field(path, "deci.attention.head_count"))) == 2
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} == {"F32", "Q8_0"}
    with closing(LlamaServer(path, 64)) as server:
        assert_same_decoding(server, result.model, train_tokenizer(), 0.1)
    labels = [
        batch["input_ids"].masked_fill(batch.get("attention_mask", torch.ones(1)) == 0, -100) for batch in test_data
    ]
    tokens = torch.cat([batch["input_ids"] for batch in test_data])
    assert report.after.test_score == pytest.approx(
        result.model(tokens, labels=torch.cat(labels)).loss.exp().item(), rel=0.01
    )
    assert report.speed["phases"]["decode"]["quantized_ms"] > 0 and "Dense q8_0" in repr(report)

    result.save(tmp_path / "out")
    assert (tmp_path / "out/model.gguf").read_bytes() == path.read_bytes()
    with pytest.raises(secateur.SecateurError, match=r"must end in \.gguf"):
        result.export(tmp_path / "model.onnx")
    result.model.lm_head.weight.data += 1
    with pytest.raises(secateur.SecateurError, match="have changed since"):
        result.export(path)


@needs_llama_cpp
def test_a_family_without_per_layer_widths_gets_uniform_k_quants(tmp_path):
    model = build_decoder("Qwen3", hidden_size=256, intermediate_size=768, head_dim=64, initializer_range=0.03)
    result = prune_for_llama_cpp(model, max_params=0.8, quantize="q4_k_m", recover="none")
    result.export(path := tmp_path / "model.gguf")
    assert read_field(path, "qwen3.feed_forward_length") == 512
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} == {"F32", "Q4_K", "Q6_K"}
    assert read_field(path, "quantize.imatrix.file") == "imatrix.gguf"


@needs_llama_cpp
def test_a_streamed_model_with_fewer_layers_and_tokens_runs_with_its_new_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr("secateur.pipeline.source_model._MIN_STREAMED_PARAMETERS", 0)
    model, texts = build_decoder(num_hidden_layers=3), ["The quick fox jumps; the user returns it"] * 20
    layer_size = sum(map(torch.numel, model.model.layers[0].parameters()))
    options = {"structure": ["depth", "vocabulary"], "quantize": "q8_0", "test_data": ["I'm sure it costs 2027"]}
    result = prune_for_llama_cpp(model, texts, max_params=model.num_parameters() - 2 * layer_size - 5000, **options)
    result.export(path := tmp_path / "model.gguf")
    assert read_field(path, "llama.block_count") == 1
    assert len(read_field(path, "tokenizer.ggml.tokens")) == len(result.preprocessor) < len(train_tokenizer())
    with closing(LlamaServer(path, 64)) as server:
        verify_tokenizer(result.preprocessor, server)


@needs_llama_cpp
def test_max_bytes_prefers_a_little_harmless_pruning_to_fewer_bits():
    model = build_decoder(intermediate_size=256)
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data[:, 64:] = 0
    report = prune_for_llama_cpp(model, max_bytes=0.47).report
    assert report.quantization["quantize"] == "q8_0" and report.after.params < report.before.params


@needs_llama_cpp
def test_max_bytes_prefers_fewer_bits_to_much_pruning(run_cli, tmp_path):
    build_decoder().bfloat16().save_pretrained(tmp_path / "dense")
    train_tokenizer().save_pretrained(tmp_path / "dense")
    chats = [{"messages": [{"role": "user", "content": f"{7919 * i} jumps"}]} for i in range(40)]
    (data := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    flags = "--runtime", "llama.cpp", "--max-bytes", "60%", "--out", (path := tmp_path / "model.gguf")
    report = run_json(run_cli, "prune", tmp_path / "dense", "--data", data, *flags)
    assert report["quantization"]["quantize"] == "q8_0" and report["after"]["params"] == report["before"]["params"]
    assert path.stat().st_size == report["after"]["bytes"] <= 0.6 * report["before"]["bytes"]


@needs_llama_cpp
def test_a_budget_on_decoding_holds(monkeypatch, tmp_path):
    def prepare_call(artifact, batch, decoding):
        return nullcontext(lambda: artifact.file.count_weight_bytes() / (1e4 if decoding else 1e3))

    monkeypatch.setenv("SECATEUR_CACHE", str(tmp_path))
    monkeypatch.setattr("secateur.targets.gguf_artifacts.GgufArtifact.prepare_call", prepare_call)
    monkeypatch.setattr("secateur.cost.workload.measure_interleaved", Clock().measure_interleaved)
    model = build_decoder(intermediate_size=512, initializer_range=0.03)
    result = prune_for_llama_cpp(model, min_speedup={"decode": 4.5}, quantize="q4_0", recover="none")
    result.export(path := tmp_path / "model.gguf")
    dense_bytes = sum(parameter.numel() * (2 if parameter.ndim > 1 else 4) for parameter in model.parameters())
    assert 4.5 <= dense_bytes / sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors) < 5.2


@needs_llama_cpp
@pytest.mark.parametrize(
    ("build_model", "keywords", "message"),
    [
        (build_decoder, {"quantize": "int8"}, "Its modes are 'q8_0', 'q4_0', 'q4_k_m'"),
        (build_plain_cnn, {"data": [make_images()]}, "causal language model of type llama"),
        (build_decoder, {"preprocessor": None}, "Pass preprocessor=tokenizer"),
        (build_decoder, {"preprocessor": train_tokenizer("letters")}, "splits text differently"),
        (lambda: build_decoder(hidden_act="relu", initializer_range=0.2), {}, "as F16 diverges from PyTorch"),
        (lambda: build_decoder("Mistral", sliding_window=8), {}, "the GGUF file takes 8"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused_before_ranking(build_model, keywords, message, monkeypatch):
    monkeypatch.setattr("secateur.context.rank_units", lambda *_: pytest.fail("the long work started"))
    with pytest.raises(secateur.SecateurError, match=message):
        prune_for_llama_cpp(build_model(), max_params=0.8, **keywords)


def test_missing_programs_and_other_runtimes_give_clear_errors(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(secateur.SecateurError, match="needs llama-server on PATH"):
        secateur.prune(None, None, max_params=0.5, runtime="llama.cpp")
    with pytest.raises(secateur.SecateurError, match=r"Prune with runtime='llama\.cpp'"):
        secateur.prune(build_plain_cnn(), [make_images()], max_macs=1.0).export(tmp_path / "model.gguf")
