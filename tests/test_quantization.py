"""The steps of int8 quantisation, against PyTorch and ONNX Runtime."""

from itertools import pairwise

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Net, build_conv_block, make_images
from oracles import randomize_constants
from torch import nn
from torch.nn import functional

from secateur.calibration.reader import BatchReader
from secateur.export.fusion import optimize_graph
from secateur.export.onnx_file import OnnxFile
from secateur.export.onnx_timing import export_draft, serialize_int8_layer
from secateur.export.program import ExportWrapper
from secateur.export.session import run_session
from secateur.importance.layer_sensitivity import measure_layer_sensitivities
from secateur.quantization.activations import ChannelExtremes
from secateur.quantization.conversion import insert_integer_operators, list_quantizable_layers
from secateur.quantization.equalization import apply_scales, find_scaling_groups
from secateur.quantization.int8 import CalibratedGraph, quantize_draft
from secateur.quantization.layers import OnnxConvolution
from secateur.quantization.recipe import Recipe
from secateur.quantization.rounding import round_with_compensation


def export_graph(model, inputs, directory):
    export_draft(ExportWrapper(model.eval(), BatchReader(model).convert_batch(inputs))).write_to(
        path := directory / "model.onnx"
    )
    return optimize_graph(path)


def run_graph(graph, inputs):
    return run_session(OnnxFile.from_graph(graph).open_session(), {graph.graph.inputs[0].name: inputs})[0]


def calibrate_graph(model, inputs, directory):
    graph = export_graph(model, inputs, directory)
    sensitivities = measure_layer_sensitivities(model, [BatchReader(model).convert_batch(inputs)], seed=0)
    return CalibratedGraph(graph, [{graph.graph.inputs[0].name: inputs}], sensitivities)


def convert_graph(calibrated, recipe):
    rounded = calibrated.round_graph(recipe)
    return insert_integer_operators(rounded.model, recipe, rounded.ranges)


def compute_error(graph, model, inputs):
    expected = model(inputs).detach()
    return float((run_graph(graph, inputs) - expected).norm() / (expected - expected.mean(0)).norm())


@settings(max_examples=25)
@given(st.integers(1, 3), st.integers(1, 150), st.integers(0, 99))
def test_rounding_without_correlations_is_to_the_nearest_integer(group_count, width, seed):
    generator = torch.Generator().manual_seed(seed)
    values = 6 * torch.randn(group_count, 4, width, generator=generator)
    gram, bound = torch.rand(group_count, width, generator=generator).diag_embed(), torch.full_like(values, 7)
    assert torch.equal(round_with_compensation(values, bound / 7, -bound, bound, gram), values.round().clamp(-7, 7))


@settings(max_examples=10)
@given(st.integers(32, 150), st.integers(0, 99))
def test_compensation_halves_the_error_on_correlated_features(width, seed):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(1, 512, width // 8, generator=generator) @ torch.randn(
        width // 8, width, generator=generator
    )
    values, bound = 10 * torch.randn(1, 32, width, generator=generator), torch.full((1, 32, width), 64.0)
    integers = round_with_compensation(values, bound / 64, -bound, bound, (features.mT @ features).tril())
    assert torch.equal(integers, integers.round())
    assert (features @ (values - integers).mT).norm() < 0.5 * (features @ (values - values.round()).mT).norm()


@pytest.mark.parametrize("gram", [torch.zeros(1, 3, 3), torch.full((1, 3, 3), torch.nan), -torch.eye(3)[None]])
def test_a_degenerate_gram_matrix_rounds_to_nearest(gram):
    values = torch.tensor([[[0.4, -1.6, 2.2]]])
    assert round_with_compensation(values, values**0, values - 9, values + 9, gram).tolist() == [[[0, -2, 2]]]


@settings(max_examples=25)
@given(*[st.integers(1, 3)] * 5, st.integers(0, 2))
def test_features_times_the_matrix_are_the_convolution(rank, group_count, kernel, stride, dilation, padding):
    weight, inputs = (
        torch.randn(2 * group_count, 2, *[kernel] * rank),
        torch.randn(2, 2 * group_count, *(8, 9, 7)[:rank]),
    )
    window = {"strides": [stride] * rank, "dilations": [dilation] * rank, "pads": [padding] * 2 * rank}
    operands = [ir.val("input"), ir.val("weight", const_value=ir.tensor(weight.numpy()))]
    layer = OnnxConvolution(ir.node("Conv", operands, window | {"group": group_count}))
    patches = layer.extract_patches(inputs)
    products = layer.select_features(patches, torch.arange(layer.count_rows(patches))) @ layer.read_matrix().mT
    expected = getattr(functional, f"conv{rank}d")(inputs, weight, None, stride, padding, dilation, group_count)
    torch.testing.assert_close(products.transpose(0, 1).flatten(1), expected.movedim(1, -1).flatten(0, -2))


def build_hybrid_network():
    """Every way in which a scale can pass through, end in or be blocked by an operator."""

    def run_model(m, x):
        x = functional.max_pool2d(m.stem(x), 2)
        x = (x + m.branch(x)).relu()
        x = m.depthwise(functional.hardswish(m.expand(x)))
        x = m.project(m.gate(x.mean((2, 3), keepdim=True)).sigmoid() * x.relu())
        tokens = m.norm(x.flatten(2).mT)
        tokens = tokens + m.down(functional.gelu(m.up(tokens)))
        return m.head(m.shared(m.shared(m.final_norm(tokens)).relu()).mean(1))

    convolutions = {"expand": nn.Conv2d(8, 16, 1), "depthwise": nn.Conv2d(16, 16, 3, groups=16, padding=1, bias=False)}
    convolutions |= {"branch": nn.Conv2d(8, 8, 3, padding=1, groups=2), "gate": nn.Conv2d(16, 16, 1)}
    linears = {"up": nn.Linear(8, 24), "down": nn.Linear(24, 8, bias=False), "shared": nn.Linear(8, 8)}
    others = {"stem": build_conv_block(3, 8), "project": nn.Conv2d(16, 8, 1), "head": nn.Linear(8, 5)}
    norms = {"norm": nn.LayerNorm(8), "final_norm": nn.LayerNorm(8)}
    return randomize_constants(Net(run_model, **convolutions, **linears, **others, **norms))


def test_equalization_keeps_the_function_and_a_draft_has_the_final_operators(tmp_path):
    model, inputs = build_hybrid_network(), make_images(32)
    graph = export_graph(model, inputs, tmp_path)
    scaled = graph.clone()
    groups = find_scaling_groups(list_quantizable_layers(scaled.graph))
    assert {"branch.input", "gate.output"} <= {group.name for group in groups}
    assert not next(group for group in groups if group.name == "branch.input").multiplied_values
    for group in groups:
        apply_scales(group, (2 * torch.randn(group.channel_count)).exp())
    torch.testing.assert_close(run_graph(scaled, inputs), model(inputs), atol=1e-4, rtol=1e-4)

    calibrated = CalibratedGraph(graph, [{"x": inputs}], {})
    for mode in "dynamic", "static":
        recipe = Recipe(mode=mode, float_layers=("expand",), scaled_tensors=("depthwise.input", "down.input"))
        final, draft = convert_graph(calibrated, recipe), quantize_draft(graph.clone(), recipe)
        assert sorted(node.op_type for node in final.graph) == sorted(node.op_type for node in draft.graph)
        assert ("DynamicQuantizeLinear" in {node.op_type for node in final.graph}) == (mode == "dynamic")
        assert (run_graph(final, inputs) - model(inputs)).norm() < 0.03 * model(inputs).norm()


def test_the_file_holds_the_rounded_weights_in_seven_bits(tmp_path):
    """With equal weights and inputs at their maximum, 8 bits would saturate on a processor without VNNI."""
    model = nn.Sequential(nn.Conv2d(32, 16, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 8))
    for layer in model[0], model[3]:
        nn.init.uniform_(layer.weight, 0.9, 1)
    inputs = torch.rand(64, 1, 1, 1) * (1 + 0.05 * torch.rand(64, 32, 2, 2))
    inputs[::4] = 1.05
    rounded = calibrate_graph(model, inputs, tmp_path).round_graph(Recipe())
    graph = insert_integer_operators(rounded.model, Recipe(), rounded.ranges)
    constants = {name: value.const_value.numpy() for name, value in graph.graph.initializers.items()}
    for layer, axis in zip(list_quantizable_layers(rounded.model.graph), [(-1, 1, 1, 1), (-1,)], strict=True):
        weight = layer.node.inputs[1]
        integers, scales = constants[f"{weight.name}_quantized"], constants[f"{weight.name}_scale"]
        assert integers.dtype == np.int8 and np.abs(integers).max() == 64
        np.testing.assert_allclose(integers * scales.reshape(axis), weight.const_value.numpy(), rtol=1e-5)
    assert compute_error(graph, model, inputs) < 0.02


def test_channels_of_unequal_range_are_equalized_with_or_without_added_nodes(tmp_path):
    convolutions = [nn.Conv2d(width, 16, 3) for width in (3, 16, 16)]
    model = nn.Sequential(convolutions[0], nn.ReLU(), convolutions[1], nn.Hardswish(), convolutions[2])
    model.extend([nn.Flatten(), nn.Linear(64, 5)])
    with torch.no_grad():
        for producer, consumer in pairwise(convolutions):
            producer.weight[0] *= 300
            consumer.weight[:, 0] /= 300
    inputs = make_images(128)
    calibrated = calibrate_graph(model, inputs, tmp_path)
    recipe = calibrated.propose_recipe(Recipe(), kept_fraction=0.001)
    assert {"2.output", "4.input"} <= set(recipe.scaled_tensors) and "2.input" not in recipe.scaled_tensors
    assert compute_error(convert_graph(calibrated, Recipe()), model, inputs) > 0.3
    assert compute_error(convert_graph(calibrated, recipe), model, make_images(128)) < 0.06


@pytest.mark.parametrize(("outlier", "expected"), [(3, (-1, 2)), (40, (-1, 20))])
def test_a_range_clips_one_sample_by_half_at_most(outlier, expected):
    maxima = torch.tensor([[2.0, 1]] * 19 + [[1, outlier]])
    assert ChannelExtremes(-torch.ones(20, 2), maxima, 40).compute_range() == expected


def test_embedding_rows_keep_their_precision_and_the_last_convolution_stays_in_float(tmp_path):
    model = Net(
        lambda m, x: m.output(m.table(x).mT), table=nn.Embedding(512, 32), output=nn.Conv1d(32, 4, 1, bias=False)
    )
    model.table.weight.data[0] *= 1000
    tokens = torch.randint(1, 512, (8, 6))
    graph = quantize_draft(export_graph(model, tokens, tmp_path), Recipe())
    assert OnnxFile.from_graph(graph).byte_count < 0.35 * model.table.weight.nbytes
    assert compute_error(graph, model, tokens) < 0.01


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(8, 4), (3, 8)), (nn.Conv1d(4, 6, 3), (2, 4, 9)), (nn.Conv2d(4, 6, 3, 2, 1, groups=2), (2, 4, 9, 7))],
)
def test_a_timed_int8_layer_does_the_work_of_the_float_one(layer, shape):
    file, example = serialize_int8_layer(layer, torch.ones(shape))
    (output,) = run_session(file.open_session(), {"input": example})
    nn.init.ones_(layer.weight), nn.init.zeros_(layer.bias)
    torch.testing.assert_close(output.float(), layer(torch.ones(shape)).movedim(1, -1))
