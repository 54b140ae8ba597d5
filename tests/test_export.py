"""Exported files, run in their runtimes at shapes other than the example's."""

import subprocess
import sys
from typing import TYPE_CHECKING

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from nets import NETS, Net, build_plain_cnn, make_images, make_tokens
from onnxruntime.quantization import quantize_dynamic
from oracles import randomize_constants
from tiny_models import TINY, make_text_batch
from torch import nn

import secateur
from secateur.calibration.reader import BatchReader
from secateur.export.onnx import convert_to_onnx
from secateur.export.onnx_timing import export_draft, is_single_layer, serialize_float_layer
from secateur.export.program import ExportWrapper, trace_program
from secateur.export.verified import export_model

if TYPE_CHECKING:
    from torch import Tensor


def export_to_path(model, batch, path, forward=None, **options):
    export_model(model, BatchReader(model, forward).convert_batch(batch), path, **options)
    return path


def run_onnx(path, **feeds):
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {name: tensor.numpy() for name, tensor in feeds.items()})
    return {out.name: torch.from_numpy(a) for out, a in zip(session.get_outputs(), outputs, strict=True)}


def get_input_shapes(path):
    return {model_input.name: model_input.shape for model_input in onnxruntime.InferenceSession(path).get_inputs()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def build_mlp():
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 16))


def build_one_layer_model(name):
    """Tracing takes seconds per layer."""
    model = TINY[name][0]()
    model.config.update({"num_hidden_layers": 1} | ({"num_decoder_layers": 1} if name == "t5" else {}))
    return type(model)(model.config).eval()


@pytest.mark.filterwarnings("error:The model's code")
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_batch_and_sequence_are_dynamic(name, tmp_path):
    make_batch = TINY[name][1]
    model = secateur.prune(
        build_one_layer_model(name), [make_batch()], max_macs=0.6, search="uniform", recover="none"
    ).model
    path = export_to_path(model, make_batch(), tmp_path / "model.onnx")
    assert get_input_shapes(path)["input_ids"] == ["batch", "sequence"]
    for count, length in (1, 1), (6, 23):
        test_input = make_text_batch(count, length) | (
            {"decoder_input_ids": make_tokens(count, 2)} if name == "t5" else {}
        )
        test_input["attention_mask"][-1, 15:] = 0
        assert_close(run_onnx(path, **test_input)["logits"], model(**test_input).logits)
    assert model.config.use_cache


def test_a_pruned_cnn_exported_from_one_sample_in_training_mode(tmp_path):
    result = secateur.prune(randomize_constants(build_plain_cnn()), [make_images(1), make_images()], max_macs=0.5)
    model = result.model.train()
    result.export(tmp_path / "model.onnx")
    assert model.training
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    assert get_input_shapes(tmp_path / "model.onnx") == {"input": ["batch", 3, "height", "width"]}
    test_input = torch.randn(7, 3, 21, 50)
    assert_close(run_onnx(tmp_path / "model.onnx", input=test_input)["output"], model.eval()(test_input))


def test_a_pixel_mask_shares_the_axes_of_its_image(tmp_path):
    def forward(model, batch):  # as DETR does, which accepts a mask of any size
        features = model(batch["pixel_values"])
        return features * nn.functional.interpolate(batch["pixel_mask"][:, None].float(), features.shape[2:])

    def make_batch(count, *size):
        return {"pixel_mask": torch.randint(2, (count, *size)), "pixel_values": torch.randn(count, 3, *size)}

    model, test_input = nn.Conv2d(3, 2, 2, stride=2), make_batch(1, 10, 22)
    path = export_to_path(model, make_batch(4, 8, 8), tmp_path / "model.onnx", forward)
    expected = {"pixel_mask": ["batch", "height", "width"], "pixel_values": ["batch", 3, "height", "width"]}
    assert get_input_shapes(path) == expected
    assert_close(run_onnx(path, **test_input)["output"], forward(model, test_input))


@pytest.mark.filterwarnings("error:The model's code")
@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, x: x + torch.ones(8, 8), [8, 8]),
        (lambda m, x: x + torch.ones(8, 1), [8, "width"]),
        (lambda m, x: nn.functional.adaptive_avg_pool2d(x, 2), [8, 8]),
        # The branch is skipped during tracing, so only a comparison at another size finds it.
        (lambda m, x: x * (2 if torch.compiler.is_exporting() or x.shape[2] == 8 else 3), [8, 8]),
    ],
    ids=["position_embedding", "fixed_height", "fixed_by_conversion", "wrong_at_other_sizes"],
)
def test_image_axes_that_cannot_vary_stay_static(forward, expected, tmp_path):
    model, test_input = Net(forward), torch.randn(2, 3, 8, 8)
    path = export_to_path(model, test_input, tmp_path / "model.onnx")
    assert get_input_shapes(path) == {"x": ["batch", 3, *expected]}
    assert_close(run_onnx(path, x=test_input)["output"], model(test_input))


def test_a_program_runs_without_secateur_or_transformers(tmp_path):
    model = secateur.prune(build_one_layer_model("gpt2"), [make_text_batch()], max_macs=0.6, recover="none").model
    program = torch.export.load(export_to_path(model, make_text_batch(), tmp_path / "model.pt2"))
    assert not program.example_inputs[1]["input_ids"].any()
    test_input = make_text_batch(1, 17)
    torch.save((test_input, model(**test_input).logits), tmp_path / "io")
    script = (
        "import sys, torch; sys.modules.update(secateur=None, transformers=None); x, y = torch.load('io');"
        "torch.testing.assert_close(torch.export.load('model.pt2').module()(**x)['logits'], y)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


@pytest.mark.filterwarnings("error:The model's code fixes")
def test_a_custom_forward_exports_only_the_inputs_that_it_reads(tmp_path):
    def forward(model, batch):
        return model(batch["left side"]) - model(batch["right"]), model(batch["right"]).argmax(-1)

    model, batch = (
        build_mlp(),
        {"left side": torch.randn(4, 8), "right": torch.randn(4, 8), "labels": torch.ones(4, 6)},
    )
    path = export_to_path(model, batch, tmp_path / "model.onnx", forward)
    assert get_input_shapes(path) == {"left_side": ["batch", 8], "right": ["batch", 8]}
    left, right = torch.randn(2, 5, 8)
    outputs = run_onnx(path, left_side=left, right=right)
    assert_close(tuple(outputs.values()), forward(model, {"left side": left, "right": right}))


@pytest.mark.parametrize("shape", [(4, 8), (4, 5, 8)])
def test_int8_quantisation_of_the_file(shape, tmp_path):
    model, test_input = secateur.prune(build_mlp(), [torch.randn(64, 8)], max_macs=0.5).model, torch.randn(shape)
    quantize_dynamic(export_to_path(model, test_input, tmp_path / "model.onnx"), tmp_path / "int8.onnx")
    assert "MatMulInteger" in {node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node}
    expected = model(test_input)
    assert 0 < (run_onnx(tmp_path / "int8.onnx", input=test_input)["output"] - expected).norm() < 0.2 * expected.norm()


def test_large_weights_are_stored_as_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 100)
    model, test_input = build_mlp().bfloat16(), torch.randn(4, 8)
    path = export_to_path(model, test_input, tmp_path / "model.onnx")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert model[0].weight.dtype == torch.bfloat16
    assert_close(run_onnx(path, input=test_input)["output"], model.float()(test_input))
    with pytest.raises(secateur.CheckpointError, match="earlier export"):
        export_to_path(model, test_input, path)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_a_file_that_is_wrong_at_another_shape_is_not_written(suffix, tmp_path):
    # The branch is skipped during tracing, so it records no guard.
    model = Net(
        lambda m, x: m.body(x) * (1 if torch.compiler.is_exporting() or x.shape[0] < 4 else 2), body=build_mlp()
    )
    (path := tmp_path / f"model{suffix}").write_text("old")
    with pytest.raises(secateur.ModelError, match=r"\(4, 8\)"):
        export_to_path(model, torch.randn(4, 8), path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(path.name, "old")]


def test_a_length_that_the_code_fixes_is_reported(tmp_path):
    model = Net(lambda m, x: sum(m.body(x[:, index]) for index in range(x.shape[1])), body=build_mlp())
    with pytest.warns(UserWarning, match="fixes axis 1"):
        path = export_to_path(model, torch.randn(4, 2, 8), tmp_path / "model.onnx")
    assert get_input_shapes(path) == {"x": ["batch", 2, 8]}


@pytest.mark.parametrize("name", ["bare_parameters", "lstm"])
def test_len_and_recurrent_layers_keep_axes_dynamic(name, tmp_path):
    model, test_input = NETS[name][0]().eval(), make_tokens(6, 13)
    assert_close(
        run_onnx(export_to_path(model, make_tokens(), tmp_path / "model.onnx"), x=test_input)["output"],
        model(test_input),
    )


def test_refusals(tmp_path):
    with pytest.raises(secateur.SecateurError, match=r"\.onnx or \.pt2"):
        export_to_path(build_mlp(), torch.randn(4, 8), tmp_path / "model.pt")
    with pytest.raises(secateur.DataError, match="rejects"):
        export_to_path(build_mlp(), torch.randn(4, 9), tmp_path / "model.onnx")
    with pytest.raises(secateur.ModelError, match="cannot be exported"):
        export_to_path(Net(lambda m, x: x if x.sum() > 0 else -x), torch.randn(4, 8), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(8, 4), (3, 8)),
        (nn.Linear(8, 4), (3, 5, 8)),
        (nn.Linear(8, 4, bias=False), (3, 5, 8)),
        (nn.Conv1d(4, 6, 3, dilation=2), (2, 4, 9)),
        (nn.Conv2d(4, 6, (3, 5), stride=(2, 1), padding=(1, 2), groups=2, bias=False), (2, 4, 9, 9)),
        (nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 9, 9)),
    ],
)
def test_a_timed_call_computes_what_the_layer_does(layer, shape):
    test_input = torch.randn(shape)
    batch = BatchReader(layer).convert_batch(test_input)
    is_direct = is_single_layer(layer, batch)
    file = serialize_float_layer(layer, test_input) if is_direct else export_draft(ExportWrapper(layer, batch))
    (output,) = file.open_session().run(None, {"input": test_input.numpy()})
    np.testing.assert_allclose(output, layer(test_input).detach(), atol=1e-5)


class Annotated(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


@pytest.mark.parametrize("make_batch", [lambda x: (x, torch.zeros(len(x))), lambda x: [{"x": x}]])
def test_annotations_may_name_what_is_imported_only_for_type_checking(make_batch, tmp_path):
    x = torch.randn(64, 8)
    result = secateur.prune(Annotated(*build_mlp()), [make_batch(x)], max_macs=0.5)
    result.save(tmp_path / "out")
    result.export(tmp_path / "model.onnx")
    result.export(tmp_path / "model.pt2")
    (actual,) = run_onnx(tmp_path / "model.onnx", x=x).values()
    assert_close(actual, secateur.load(tmp_path / "out", model=Annotated(*build_mlp()))(x))


def test_nodes_are_named_after_their_modules():
    def forward(model, x):
        features = model.up(model.stem(model.embedding(x).mT.unsqueeze(-1))).mean(3).mT
        return model.head(model.shared(model.shared(model.lstm(features)[0])).mean(1))

    layers = {"embedding": nn.Embedding(100, 4), "stem": nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))}
    layers |= {"up": nn.ConvTranspose2d(4, 4, 1), "lstm": nn.LSTM(4, 4, batch_first=True)}
    model = randomize_constants(Net(forward, **layers, shared=nn.Linear(4, 4), head=nn.Linear(4, 2)))
    call = ExportWrapper(model, BatchReader(model).convert_batch(make_tokens(2, 3)))
    operators = {node.name: node.op_type for node in convert_to_onnx(trace_program(call, {})).model.graph}
    expected = {"embedding": "Gather", "stem.0": "Conv", "up": "ConvTranspose", "lstm": "LSTM"}
    assert operators.items() >= (expected | {"shared": "MatMul", "shared#1": "MatMul", "head": "Gemm"}).items()
    assert "BatchNormalization" not in operators.values()
