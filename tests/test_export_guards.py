"""An exported file equals the model at every input shape that it accepts, and raises at the others."""

import zipfile
from itertools import product
from math import ceil
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from nets import Net
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from test_export import assert_close, build_mlp, export_to_path
from torch import nn

onnxruntime.set_default_logger_severity(4)
SHAPE_ERRORS = AssertionError, Fail, InvalidArgument, RuntimeException
SUFFIXES = ".onnx", ".pt2"


def load_runner(path):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    names = [value.name for value in session.get_inputs()]
    return lambda *inputs: torch.from_numpy(
        session.run(None, {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)})[0]
    )


def find_accepted_sizes(path, model, sizes):
    """The (batch size, length) pairs that the file accepts. Asserts that its outputs are correct there."""
    run_file, accepted_sizes = load_runner(path), set()
    for size in sizes:
        inputs = torch.randn(*size, 8)
        try:
            outputs = run_file(inputs)
        except SHAPE_ERRORS:
            continue
        assert_close(outputs, model(inputs))
        accepted_sizes.add(size)
    return accepted_sizes


BRANCH_CONDITIONS = {
    "bounds": lambda batch_size, length: length > 32 or length < 6 or batch_size > 8,
    "parity_and_inequality": lambda batch_size, length: length % 2 == 1 or length == 32,
    "arithmetic": lambda batch_size, length: batch_size * length // 3 > 60 or ceil(length / 2.5) == 13,
    "size_one": lambda batch_size, length: batch_size == 1 or length == 1,
    "bound_at_batch_size_one": lambda batch_size, length: batch_size == 1 and length > 32,
}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", BRANCH_CONDITIONS)
def test_a_file_accepts_exactly_the_shapes_of_the_traced_branch(name, suffix, tmp_path, recwarn):
    takes_branch = BRANCH_CONDITIONS[name]
    model = Net(lambda m, x: m.body(-x if takes_branch(*x.shape[:2]) else x), body=nn.Linear(8, 4))
    path = export_to_path(model, torch.randn(4, 16, 8), tmp_path / f"model{suffix}")
    sizes = set(product([1, 2, 8, 9], [1, 2, 5, 6, 30, 31, 32, 33, 100]))
    assert find_accepted_sizes(path, model, sizes) == {size for size in sizes if not takes_branch(*size)}
    if name != "bound_at_batch_size_one":
        assert any("branches on the shape" in str(warning.message) for warning in recwarn)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_truncated_sequence_is_rejected_with_its_bound(suffix, tmp_path):
    model = Net(lambda m, x: m.body(x[:, :32] if x.shape[1] > 32 else x).mean(1), body=build_mlp())
    with pytest.warns(UserWarning, match=r"x.size\(\)\[1\] <= 32"):
        path = export_to_path(model, torch.randn(4, 16, 8), tmp_path / f"model{suffix}")
    assert find_accepted_sizes(path, model, [(2, 0), (1, 32), (1, 33)]) == {(1, 32)}
    with pytest.raises(SHAPE_ERRORS, match="<= 32"):
        load_runner(path)(torch.randn(2, 100, 8))


@pytest.mark.filterwarnings("ignore:The model's code")
@pytest.mark.parametrize(("batch_size", "expected"), [(1, {1}), (16, {9, 16, 40})])
def test_the_example_selects_the_branch(batch_size, expected, tmp_path):
    model = Net(lambda m, x: m.body(x) * (2 if x.shape[0] == 1 else 3 if x.shape[0] > 8 else 1), body=build_mlp())
    path = export_to_path(model, torch.randn(batch_size, 8), tmp_path / "model.pt2")
    accepted_sizes = find_accepted_sizes(path, model, [(size,) for size in (1, 3, 8, 9, 16, 40)])
    assert accepted_sizes == {(size,) for size in expected}


def test_a_branch_on_two_inputs_is_enforced(tmp_path):
    def forward(model, batch):
        left, right = batch
        return model(left).mean(1) * (2 if left.shape[1] == right.shape[1] else 1) + model(right).mean(1)

    model, left = build_mlp(), torch.randn(2, 7, 8)
    path = export_to_path(model, (torch.randn(4, 5, 8), torch.randn(4, 5, 8)), tmp_path / "model.onnx", forward)
    run_file = load_runner(path)
    assert_close(run_file(left, -left), forward(model, (left, -left)))
    with pytest.raises(SHAPE_ERRORS, match="shape_guard"):
        run_file(left, left[:, :3])


@pytest.mark.filterwarnings("error:The model's code")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_slicing_and_pooling_restrict_no_length(suffix, tmp_path):
    def forward(model, x):
        pooled = model.pool(x.mT).mean(2)
        return model.linear(x[:, :32]).mean(1) + (x[:, :20] @ model.linear.weight).mean(1) + pooled

    pool = nn.Sequential(nn.Conv1d(8, 8, 3, stride=2), nn.MaxPool1d(3, 2, padding=1))
    model = Net(forward, linear=nn.Linear(8, 8), pool=pool)
    path, sizes = export_to_path(model, torch.randn(4, 16, 8), tmp_path / f"model{suffix}"), {(1, 9), (2, 100)}
    assert find_accepted_sizes(path, model, sizes) == sizes


@pytest.mark.filterwarnings("error:The model's code")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_u_net_accepts_the_multiples_of_its_stride(suffix, tmp_path):
    model = Net(lambda m, x: torch.cat([x, m.up(m.down(x))], 1), down=nn.Conv2d(3, 2, 8, 8), up=nn.Upsample(None, 8))
    run_file = load_runner(export_to_path(model, torch.randn(2, 3, 8, 16), tmp_path / f"model{suffix}"))
    for images in torch.randn(1, 3, 8, 8), torch.randn(5, 3, 40, 24):
        assert_close(run_file(images), model(images))
    with pytest.raises(SHAPE_ERRORS):
        run_file(torch.randn(2, 3, 16, 20))


def test_a_branch_on_image_size_is_enforced(tmp_path):
    model = Net(lambda m, x: m.conv(-x if x.shape[3] > 32 else x), conv=nn.Conv2d(3, 2, 1))
    run_file = load_runner(export_to_path(model, torch.randn(2, 3, 16, 16), tmp_path / "model.onnx"))
    assert_close(run_file(images := torch.randn(1, 3, 50, 32)), model(images))
    with pytest.raises(SHAPE_ERRORS, match="<= 32"):
        run_file(torch.randn(1, 3, 16, 33))


def test_a_model_without_branches_gets_no_guard_nodes(tmp_path):
    path = export_to_path(build_mlp(), torch.randn(4, 8), tmp_path / "model.onnx")
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Gemm", "Relu", "Gemm"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_holds_no_source_path(suffix, tmp_path):
    def forward(model, x):
        with torch.autocast("cpu", enabled=False):  # traced as a subgraph
            return model.body(x) + 1

    path = export_to_path(Net(forward, body=build_mlp()), torch.randn(4, 8), tmp_path / f"model{suffix}")
    content = path.read_bytes()
    if suffix == ".pt2":
        with zipfile.ZipFile(path) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    for source in Path(__file__).parent, Path(torch.__file__).parent, tmp_path, ".py":
        assert str(source).encode() not in content
