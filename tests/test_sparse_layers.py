"""Block-sparse layers behave as the layers that they replace."""

import copy
import pickle
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
import transformers
from sparse_helpers import assert_matches_dense, build_layer_pair
from torch import nn
from torch.nn.utils import parametrizations, prune
from transformers.pytorch_utils import Conv1D

from secateur import CheckpointError, ModelError, SecateurError
from secateur.sparse import weight
from secateur.sparse.blocks import count_stored_bytes, list_block_shapes
from secateur.sparse.layers import BlockSparse, build_from_packed, densify, get_weight_matrix, sparsify_layer

LAYER_CASES = {
    "linear": (lambda: nn.Linear(21, 18), (2, 5, 21)),
    "no bias": (lambda: nn.Linear(21, 18, bias=False), (21,)),
    "gpt2": (lambda: Conv1D(18, 21), (2, 5, 21)),
    "conv1d": (lambda: nn.Conv1d(7, 10, 3, 2, 1), (2, 7, 12)),
    "conv2d": (lambda: nn.Conv2d(7, 10, (3, 2), (1, 2), (1, 0), bias=False), (2, 7, 6, 9)),
    "same": (lambda: nn.Conv2d(7, 10, (3, 2), padding="same"), (2, 7, 6, 9)),
    "reflect": (lambda: nn.Conv2d(7, 10, 3, padding=(1, 2), padding_mode="reflect"), (7, 6, 9)),
}


@pytest.fixture(params=LAYER_CASES)
def case(request):
    build_model, shape = LAYER_CASES[request.param]
    return *build_layer_pair(build_model(), (4, 4)), torch.randn(shape)


def sparsify_named_layers(model, names):
    """Return `model` with the layers in `names` made sparse, and a dense copy with equal weights."""
    reference = copy.deepcopy(model)
    for name in names:
        sparse, dense = build_layer_pair(model.get_submodule(name))
        model.set_submodule(name, sparse)
        reference.set_submodule(name, dense)
    return model, reference


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_any_dtype(case, dtype):
    assert_matches_dense(*(item.to(dtype) for item in case))


def test_autocast(case):
    sparse, dense, x = case
    with torch.autocast("cpu"):
        actual, expected = sparse(x), dense(x)
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0.03)
    actual.sum().backward()
    assert sparse.values.grad.dtype is torch.float32


def test_copying_pickling_and_densifying(case):
    sparse, dense, x = case
    for duplicate in copy.deepcopy(sparse), pickle.loads(pickle.dumps(sparse)), sparse.to_dense(), densify(sparse):
        assert_matches_dense(duplicate, dense, x)
    for densified in sparse.to_dense(), densify(sparse):
        assert type(densified) is type(dense) and vars(densified).keys() == vars(dense).keys()
        torch.testing.assert_close(densified.state_dict(), dense.state_dict(), atol=0, rtol=0)
    assert isinstance(sparse, BlockSparse)
    assert copy.deepcopy(sparse).to("meta")(x.to("meta")).shape == dense(x).shape


def test_training_follows_the_masked_dense_layer(case):
    sparse, dense, x = case
    kept = dense.weight != 0
    dense.weight.register_hook(lambda gradient: gradient * kept)
    input_gradients = []
    for layer in sparse, dense:
        optimizer = torch.optim.SGD(layer.parameters(), 0.1, weight_decay=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            source = x.clone().requires_grad_()
            layer(source).sin().mean().backward()
            optimizer.step()
        input_gradients.append(source.grad)
    torch.testing.assert_close(*input_gradients)
    torch.testing.assert_close(sparse.to_dense().state_dict(), dense.state_dict())
    assert_matches_dense(
        build_from_packed(dense, (4, 4), sparse.values, sparse.columns, sparse.offsets).eval(), sparse.to_dense(), x
    )


def test_derivatives_by_torch_func(case):
    *layers, x = case
    torch.testing.assert_close(*(torch.func.jvp(layer, (x,), (x.cos(),)) for layer in layers))
    torch.testing.assert_close(*(torch.func.vjp(layer, x)[1](layer(x)) for layer in layers))


def test_operators_are_registered_correctly():
    linear, conv = build_layer_pair(nn.Linear(9, 7))[0], build_layer_pair(nn.Conv2d(3, 7, 3))[0]
    for operator, layer, shape, settings in [
        (torch.ops.secateur.block_linear, linear, (2, 3, 9), ()),
        (torch.ops.secateur.block_conv2d, conv, (2, 3, 5, 5), ([3, 3, 1, 1, 1, 1, 1, 1], True)),
    ]:
        x = torch.randn(shape, requires_grad=True)
        arguments = (x, layer.values, layer.columns, layer.offsets, layer.bias, 7, *settings)
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("tracer", ["compile", "export", "vmap"])
def test_is_traced_without_graph_breaks(tracer):
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(-3), nn.Linear(72, 5))
    (model, reference), x = sparsify_named_layers(net, "03"), torch.randn(2, 3, 5, 5)
    with torch.no_grad():
        if tracer == "export":
            traced = torch.export.export(model, (x,)).module()
        else:
            traced = (
                torch.vmap(model) if tracer == "vmap" else torch.compile(model, fullgraph=True, backend="aot_eager")
            )
        assert_matches_dense(traced, reference, torch.randn_like(x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_memory_format_follows_the_input(layout, dtype):
    x = torch.randn(2, 20, 6, 6).to(dtype, memory_format=layout)
    assert assert_matches_dense(*build_layer_pair(nn.Conv2d(20, 20, 3).to(dtype)), x).is_contiguous(
        memory_format=layout
    )


@pytest.mark.parametrize("order", list(permutations(range(4))))
def test_memory_format_is_the_dense_one_for_any_strides(order):
    (sparse, dense), x = build_layer_pair(nn.Conv2d(5, 5, 2)), torch.randn(5, 5, 5, 5).permute(order)
    assert assert_matches_dense(sparse, dense, x).stride() == dense(x).stride()


def test_weight_is_current_and_read_only(case):
    sparse, dense, _ = case
    lazy_weight = sparse.weight
    sparse.values.data *= 2
    assert torch.equal(lazy_weight, 2 * dense.weight) and torch.equal(
        lazy_weight.data.flatten(), 2 * dense.weight.flatten()
    )
    lazy_weight.sum().backward()
    assert sparse.values.grad.sum() == dense.weight.count_nonzero()
    for write in (
        lambda: lazy_weight.data.zero_(),
        lambda: nn.init.normal_(lazy_weight),
        lambda: lazy_weight.__setitem__(0, 1),
        lambda: setattr(lazy_weight, "data", dense.weight),
        lambda: torch.neg(dense.weight.detach(), out=lazy_weight),
    ):
        with pytest.raises(SecateurError, match="read-only"):
            write()


def test_a_model_that_reads_dtypes_unpacks_nothing(monkeypatch):
    config = transformers.T5Config(vocab_size=20, d_model=16, d_ff=24, d_kv=4, num_layers=1, num_heads=2)
    model = transformers.T5EncoderModel(config).eval()
    model, reference = sparsify_named_layers(
        model, [name for name, layer in model.named_modules() if type(layer) is nn.Linear]
    )
    monkeypatch.setattr(weight.LazyWeight, "__torch_dispatch__", None)
    tokens = torch.randint(20, (2, 6))
    torch.testing.assert_close(model(tokens)[0], reference(tokens)[0])


@torch.no_grad()
@pytest.mark.parametrize("names", [["layers.0.linear1", "layers.0.self_attn.out_proj"], ["layers.1.linear1"]])
def test_a_model_that_reads_weights(names):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    model, reference = sparsify_named_layers(encoder, names)
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    actual, expected = (net(x, src_key_padding_mask=padding)[~padding] for net in (model, reference))
    torch.testing.assert_close(actual, expected)


def test_functional_linear_unpacks_nothing(monkeypatch):
    (sparse, dense), x, bias = build_layer_pair(nn.Linear(9, 7)), torch.randn(3, 9), torch.randn(7)
    monkeypatch.setattr(weight.LazyWeight, "__torch_dispatch__", None)
    torch.testing.assert_close(F.linear(x, sparse.weight), F.linear(x, dense.weight))
    torch.testing.assert_close(F.linear(x, weight=sparse.weight, bias=bias), F.linear(x, dense.weight, bias))


class Tagged(nn.Linear):
    tag = "kept"

    def double_output(self, x):
        return 2 * self(x)


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_attributes_and_hooks_are_preserved():
    module, x = Tagged(8, 8).eval().requires_grad_(False), torch.randn(3, 8)
    module.register_forward_hook(lambda _, inputs, output: output + 1)
    sparse, dense = build_layer_pair(module)
    assert (sparse.in_features, sparse.tag, sparse.training) == (8, "kept", False)
    assert not sparse.values.requires_grad and sparse.bias is not module.bias and "weight" in module.state_dict()
    torch.testing.assert_close(sparse.double_output(x), dense.double_output(x))
    torch.testing.assert_close(sparse.to_dense()(x), dense(x))


def test_densify_keeps_shared_layers_shared():
    sparse, dense = build_layer_pair(nn.Linear(8, 8))
    densified = densify(nn.Sequential(sparse, sparse))
    assert densified[0] is densified[1] and type(densified[0]) is nn.Linear and isinstance(sparse, BlockSparse)
    assert_matches_dense(densified, nn.Sequential(dense, dense), torch.randn(2, 8))


def test_unsupported_modules_are_not_replaced():
    patched = nn.Linear(4, 4)
    patched.forward = lambda x: x
    for module in (
        Scaled(4, 4),
        patched,
        nn.LazyLinear(4),
        nn.Embedding(4, 4),
        nn.Conv2d(4, 4, 1, groups=2),
        nn.ConvTranspose2d(4, 4, 1),
        nn.Linear(4, 4, dtype=torch.complex64),
        parametrizations.weight_norm(nn.Linear(4, 4)),
        prune.identity(nn.Linear(4, 4), "weight"),
        build_layer_pair(nn.Linear(4, 4))[0],
    ):
        assert get_weight_matrix(module) is None
        with pytest.raises(ModelError):
            sparsify_layer(module, (1, 1), torch.ones(4, 4, dtype=torch.bool))


def test_bad_calls_are_named():
    linear, conv = build_layer_pair(nn.Linear(8, 8))[0], build_layer_pair(nn.Conv2d(3, 8, 3))[0]
    for call, cause in [
        (lambda: sparsify_layer(nn.Linear(8, 8), (4, 0), torch.ones(2, 8) > 0), "integer"),
        (lambda: sparsify_layer(nn.Linear(8, 8), (4, 1), torch.ones(8, 2) > 0), "mask must be"),
        (lambda: linear(torch.randn(2, 9)), "8 inputs"),
        (lambda: linear(torch.randn(2, 8).double()), "float64"),
        (lambda: conv(torch.randn(1, 4, 5, 5)), "3 channels"),
        (lambda: conv(torch.randn(1, 3, 2, 5)), "smaller than"),
    ]:
        with pytest.raises(SecateurError, match=cause):
            call()


def test_the_stored_format():
    module = nn.Linear(3, 5)
    module.weight.data = torch.arange(1.0, 16).view(5, 3)
    mask = torch.tensor([[True, True], [False, False], [False, True]])
    layer = sparsify_layer(module, (2, 2), mask)
    assert layer.values.tolist() == [[[1, 2], [4, 5]], [[3, 0], [6, 0]], [[15, 0], [0, 0]]]
    assert (layer.columns.tolist(), layer.offsets.tolist()) == ([0, 1, 1], [0, 2, 2, 3])
    assert torch.equal(layer.mask(), mask) and layer.shape == (5, 3)
    assert count_stored_bytes((5, 3), (2, 2), 3, 4) == layer.values.nbytes + layer.columns.nbytes + layer.offsets.nbytes
    assert list_block_shapes("cpu", torch.float64) == list_block_shapes("meta", torch.float32) == []


def make_indices(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


@pytest.mark.parametrize(
    "corruption",
    [
        {"columns": make_indices(0, 2, 1)},
        {"columns": make_indices(-1, 1, 1)},
        {"columns": make_indices(1, 0, 1)},
        {"columns": make_indices(1, 1, 1)},
        {"columns": make_indices(0, 1)},
        {"columns": make_indices(0, 1, 1).long()},
        {"offsets": make_indices(1, 2, 2, 3)},
        {"offsets": make_indices(0, 2, 1, 3)},
        {"offsets": make_indices(0, 2, 2, 4)},
        {"offsets": make_indices(0, 2, 3)},
        {"values": torch.ones(3, 2, 2)},
        {"values": torch.zeros(3, 4)},
        {"values": torch.tensor(0.0)},
        {"values": torch.zeros(3, 2, 2, dtype=torch.int8)},
        {"values": torch.zeros(3, 2, 2).to(torch.float8_e5m2)},
    ],
)
def test_corrupt_tensors_are_refused(corruption):
    valid = {"values": torch.zeros(3, 2, 2), "columns": make_indices(0, 1, 1), "offsets": make_indices(0, 2, 2, 3)}
    layer = build_from_packed(nn.Linear(3, 5, bias=False), (2, 2), **copy.deepcopy(valid))
    layer.load_state_dict(valid)
    with pytest.raises(CheckpointError, match="damaged"):
        build_from_packed(nn.Linear(3, 5), (2, 2), **valid | corruption)
    with pytest.raises(CheckpointError, match="damaged"):
        nn.Sequential(layer).load_state_dict({f"0.{name}": item for name, item in (valid | corruption).items()})
    torch.testing.assert_close(dict(layer.state_dict()), valid)
