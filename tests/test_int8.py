# ruff: noqa: F811
"""`quantize="int8"` from the call to the file, with ONNX Runtime as the oracle."""

import copy
import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from cli_fixtures import ROWS, assets, build_tokenizer, open_loader, run_cli, run_json  # noqa: F401
from nets import Net, build_conv_block, build_head, make_images
from oracles import randomize_constants
from torch import nn

import secateur
from secateur.cli.saving import ResultWriter
from secateur.config import parse_config
from secateur.export.onnx_file import OnnxFile
from secateur.export.session import bind_on_device, open_session
from secateur.pipeline.accuracy_search import AccuracySearchTuning
from secateur.targets.onnx_artifacts import OnnxArtifact

INT8 = {"runtime": "onnxruntime", "quantize": "int8"}


def run_file(path, **feeds):
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(None, {name: np.asarray(tensor) for name, tensor in feeds.items()})[0])


def list_runtime_operators(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path.with_name("optimized.onnx")), 3
    onnxruntime.InferenceSession(path, options)
    return [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]


def build_mlp():
    return nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 8)).eval()


def compute_simulated_ms(content):
    """A float weight costs twice as much as an integer one."""
    weights = [tensor for tensor in onnx.load_from_string(content).graph.initializer if len(tensor.dims) > 1]
    return (
        sum(np.prod(tensor.dims) * (1 if tensor.data_type == onnx.TensorProto.INT8 else 2) for tensor in weights) / 1e3
    )


@pytest.fixture
def simulated_runtime(simulated_clock, monkeypatch):
    def prepare_call(artifact, batch, decoding):
        return nullcontext(lambda: compute_simulated_ms(artifact.file.contents["model.onnx"]))

    monkeypatch.setattr(OnnxArtifact, "prepare_call", prepare_call)
    monkeypatch.setattr("secateur.targets.int8_recipes.measure_interleaved", simulated_clock.measure_interleaved)


@pytest.fixture
def without_ranking(monkeypatch):
    monkeypatch.setattr("secateur.context.rank_units", lambda *_: pytest.fail("the long work started"))


@pytest.fixture(scope="module")
def convolutional_run():
    torch.manual_seed(0)
    model = randomize_constants(nn.Sequential(build_conv_block(3, 64), build_conv_block(64, 64), build_head(64))).eval()
    images, state = make_images(64) * 3 * torch.rand(64, 3, 1, 1), copy.deepcopy(model.state_dict())
    test_data = [(images, labels := torch.randint(5, (64,)))]
    result = secateur.prune(model, [make_images(64)], max_bytes=0.2, test_data=test_data, **INT8)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    return SimpleNamespace(result=result, images=images, labels=labels)


def test_the_report_describes_the_exported_file(convolutional_run, tmp_path):
    result, images = convolutional_run.result, convolutional_run.images
    result.export(path := tmp_path / "net.onnx")
    report, logits = result.report, run_file(path, input=images)
    assert path.stat().st_size == report.after.bytes
    assert 0.17 * report.before.bytes < report.after.bytes <= 0.2 * report.before.bytes < report.quantized.bytes
    assert report.after.test_score == (logits.argmax(1) == convolutional_run.labels).double().mean()
    assert report.quantized.params == report.before.params > report.after.params
    assert next(result.model.parameters()).dtype == torch.float32
    assert run_file(path, input=make_images(3, 12)).shape == (3, 5)
    calibration_like = make_images(16)
    expected = result.model(calibration_like)
    assert 0 < (run_file(path, input=calibration_like) - expected).norm() < 0.02 * expected.norm()
    for text in repr(report), result._repr_html_():
        assert all(title in text for title in ("Dense int8", "Result", "Over int8"))


def test_the_runtime_runs_the_convolutions_in_integers(convolutional_run, tmp_path):
    convolutional_run.result.export(tmp_path / "model.onnx")
    operators = list_runtime_operators(tmp_path / "model.onnx")
    assert operators.count("QLinearConv") == 2 and not {"Conv", "Relu", "MatMul", "Gemm"} & set(operators)


def test_a_checkpoint_holds_the_same_file(convolutional_run, tmp_path):
    convolutional_run.result.save(tmp_path / "out")
    convolutional_run.result.export(tmp_path / "model.onnx")
    assert (tmp_path / "out/model.onnx").read_bytes() == (tmp_path / "model.onnx").read_bytes()


def test_a_file_that_is_stale_or_of_another_format_is_refused(convolutional_run, tmp_path):
    result = copy.deepcopy(convolutional_run.result)
    with pytest.raises(secateur.SecateurError, match=r"must end in \.onnx"):
        result.export(tmp_path / "model.pt2")
    next(result.model.parameters()).data += 1
    with pytest.raises(secateur.SecateurError, match="have changed since"):
        result.export(tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())
    result.save(tmp_path / "out")
    assert not (tmp_path / "out/model.onnx").exists()


def test_another_models_tokenizer_is_not_replaced(convolutional_run, tmp_path):
    for name in "first.onnx", "second.onnx":
        convolutional_run.result.export(tmp_path / name, preprocessor=build_tokenizer())
    expected = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(secateur.CheckpointError, match=r"tokenizer.*differs"):
        convolutional_run.result.export(tmp_path / "third.onnx", preprocessor=build_tokenizer(["[UNK]", "other"]))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == expected


def test_large_weights_follow_the_name_of_the_file(convolutional_run, monkeypatch, tmp_path):
    monkeypatch.setattr("secateur.export.session._MAX_EMBEDDED_BYTES", 0)
    source, images = convolutional_run.result.deployment.file, convolutional_run.images
    OnnxFile.from_graph(source.load_graph()).write_to(tmp_path / "large.onnx")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["large.onnx", "large.onnx.data"]
    source.write_to(tmp_path / "small.onnx")
    assert torch.equal(run_file(tmp_path / "large.onnx", input=images), run_file(tmp_path / "small.onnx", input=images))


def test_speed_is_relative_to_the_float_model_and_quantization_comes_first(simulated_runtime, tmp_path):
    unpruned, pruned = secateur.sweep(build_mlp(), [torch.randn(256, 32)], min_speedup=[1.9, 4], **INT8)
    assert unpruned.report.after.params == unpruned.report.before.params
    pruned.export(path := tmp_path / "model.onnx")
    float_ms = 2 * (32 * 128 + 128 * 8) / 1e3
    assert float_ms / 4.6 < compute_simulated_ms(path.read_bytes()) <= float_ms / 4
    latencies = [model.latency_ms for model in (pruned.report.before, pruned.report.quantized, pruned.report.after)]
    assert latencies == pytest.approx([float_ms, float_ms / 2, compute_simulated_ms(path.read_bytes())])


def test_another_machines_table_prices_int8(simulated_runtime, tmp_path):
    model, data, table = build_mlp(), [torch.randn(256, 32)], tmp_path / "table.json"
    secateur.profile(model, data, table, **INT8)
    with pytest.raises(secateur.SecateurError, match="measured with quantize='int8'"):
        secateur.prune(model, data, min_speedup=4, runtime=table)
    result = secateur.prune(model, data, min_speedup=4, runtime=table, quantize="int8")
    assert result.report.speed["predicted"] and 4 <= result.report.speed["speedup"] < 4.6
    assert 48 <= result.model[0].out_features <= 64


def test_max_drop_holds_on_the_file_of_a_half_precision_model(simulated_runtime, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "secateur.pipeline.accuracy_search._TUNING", AccuracySearchTuning(quick_trials=1, full_trials=1)
    )
    model, inputs = build_mlp(), torch.randn(1024, 32)
    labels = model(inputs).argmax(1)
    result = secateur.prune(model.half(), [torch.randn(512, 32)], max_drop=0.45, val_data=[(inputs, labels)], **INT8)
    result.export(path := tmp_path / "model.onnx")
    accuracy = float((run_file(path, input=inputs).argmax(1) == labels).double().mean())
    assert result.report.after.val_score == accuracy > 0.55
    assert result.report.after.macs < result.report.before.macs


def test_budgets_that_quantization_cannot_meet_fail_before_the_long_work(simulated_runtime, without_ranking):
    model, inputs = build_mlp(), torch.randn(4096, 32)
    val_data = [(inputs, model(inputs).argmax(1))]  # every flipped near-tie is an error
    with pytest.raises(secateur.BudgetError, match="quantize='int8' alone breaks max_drop"):
        secateur.prune(model, [inputs[:256]], max_drop=0.002, val_data=val_data, **INT8)
    with pytest.raises(secateur.BudgetError, match="allows 300 bytes, and the smallest file"):
        secateur.prune(model, [inputs[:256]], max_bytes=300, **INT8)


def test_a_model_that_int8_destroys_is_refused(without_ranking):
    """The second output is a small difference of large values, in every channel alike."""

    def run_model(m, x):
        return {"logits": m.head(x), "offsets": m.first(x + 1000) - m.second(x.flip(0) + 1000)}

    model = Net(run_model, head=nn.Linear(32, 4), first=nn.Linear(32, 64), second=nn.Linear(32, 64))
    model.second.load_state_dict({name: tensor * (1 + 1e-6) for name, tensor in model.first.state_dict().items()})
    with pytest.raises(secateur.ModelError, match="the dense model diverges"):
        secateur.prune(model, [torch.randn(256, 32)], max_macs=1.0, **INT8)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"quantize": "int8"}, "use runtime='onnxruntime'"),
        ({"quantize": "q4_0", "runtime": "onnxruntime"}, "only mode is 'int8'"),
        ({"quantize": True, "runtime": "onnxruntime"}, "only mode is 'int8'"),
        (INT8 | {"structure": "blocks"}, "without block-sparse kernels"),
    ],
)
def test_a_mode_that_the_runtime_lacks_is_refused_before_the_model_is_read(keywords, message):
    with pytest.raises(secateur.SecateurError, match=message):
        secateur.prune(None, None, max_macs=0.5, **keywords)


def test_the_cuda_provider_is_used_where_it_is_installed_and_requested(monkeypatch):
    def get_provider_device(**keywords):
        return parse_config(runtime="onnxruntime", **keywords).target.device

    def create_session(model, options, providers):
        requests.append(providers)
        return SimpleNamespace(get_providers=lambda: loaded_providers)

    assert get_provider_device(device="cuda:1").type == "cpu"
    loaded_providers, requests = ["CUDAExecutionProvider", "CPUExecutionProvider"], []
    monkeypatch.setattr(onnxruntime, "get_available_providers", loaded_providers.copy)
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_session)
    assert get_provider_device().type == "cpu"
    open_session(b"", get_provider_device(device="cuda:1"))
    assert requests == [[("CUDAExecutionProvider", {"device_id": 1}), "CPUExecutionProvider"]]
    with pytest.raises(secateur.SecateurError, match="CUDA provider has no kernels"):
        get_provider_device(device="cuda", quantize="int8")
    del loaded_providers[0]
    with pytest.raises(secateur.SecateurError, match="cannot load its CUDA provider"):
        open_session(b"", torch.device("cuda"))


def test_a_call_bound_to_a_device_gives_the_same_outputs(convolutional_run):
    session, images = convolutional_run.result.deployment.file.open_session(), convolutional_run.images
    call = bind_on_device(session, {"input": images.clone()}, torch.device("cpu"))
    for _ in range(2):
        np.testing.assert_array_equal(call()[0].numpy(), session.run(None, {"input": images.numpy()})[0])


def test_the_command_writes_a_fused_file_with_its_tokenizer(run_cli, assets, simulated_runtime, tmp_path):
    path, data = tmp_path / "served" / "model.onnx", assets / "text.tsv"
    flags = "--runtime", "onnxruntime", "--quantize", "int8", "--max-macs", "60%", "--max-length", 8
    report = run_json(run_cli, "prune", assets / "bert", "--data", data, "--test-data", data, *flags, "--out", path)
    assert path.stat().st_size == report["after"]["bytes"] < report["quantized"]["bytes"]
    assert json.loads((path.parent / "preprocessing.json").read_text()) == {"max_length": 8}

    attention_nodes = [node for node in onnx.load(path).graph.node if node.op_type == "MultiHeadAttention"]
    head_counts = [onnx.helper.get_node_attr_value(node, "num_heads") for node in attention_nodes]
    assert head_counts == [group["after"] for group in report["groups"] if group["name"].endswith("query")]
    assert len(head_counts) == 2 and min(head_counts) < 8
    assert not {"MatMul", "MatMulInteger", "SkipLayerNormalization"} & set(list_runtime_operators(path))

    texts, labels = zip(*ROWS, strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent)
    feeds = tokenizer(list(texts), padding=True, truncation=True, max_length=8, return_tensors="np")
    accuracy = (run_file(path, **feeds).argmax(1) == torch.tensor(labels)).double().mean()
    assert report["after"]["test_score"] == accuracy


def test_a_timm_models_preprocessing_is_described(assets, tmp_path):
    ResultWriter(open_loader(assets / "resnet"), None).deployment_preprocessor.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "preprocessing.json").read_text())["timm"]
    expected = json.loads((assets / "resnet/config.json").read_text())["pretrained_cfg"]
    assert all(settings[name] == expected[name] for name in ("input_size", "mean", "std", "crop_pct", "interpolation"))
