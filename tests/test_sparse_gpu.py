"""The Triton kernel: its logic in the interpreter, and the rest where there is a GPU."""

import importlib.util

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sparse_helpers import assert_matches_dense, build_layer_pair
from torch import nn

from secateur.sparse.blocks import GPU_BLOCKS, list_block_shapes

pytest.importorskip("triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def interpreted():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        spec = importlib.util.find_spec("secateur.sparse.gpu")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        yield module


@settings(max_examples=60)
@given(
    sizes=st.tuples(st.integers(1, 300), st.integers(1, 300), st.integers(1, 300)),
    block=st.sampled_from([*GPU_BLOCKS, (16, 16)]),
    density=st.sampled_from([0.5, 1, 0]),
    bias=st.booleans(),
    data=st.data(),
)
def test_in_the_interpreter(interpreted, sizes, block, density, bias, data):
    tokens, inputs, outputs = sizes
    tiling = data.draw(st.sampled_from(interpreted.list_tilings(block, 4096, 227 * 1024, use_descriptors=True)))
    if tiling.use_descriptors:
        inputs, outputs = inputs + -inputs % 8, outputs + -outputs % 8
    layer, dense = build_layer_pair(nn.Linear(inputs, outputs, bias).half().requires_grad_(False), block, density)
    assume(len(layer.values) or not tiling.use_descriptors)

    def launch_kernel(x):
        y = x.new_full((tokens, outputs), torch.nan)
        interpreted.launch_kernel(x, layer.values, y, layer.columns, layer.offsets, layer.bias, tiling)
        return y

    assert_matches_dense(launch_kernel, dense, torch.randn(tokens, inputs).half())


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("block", [*GPU_BLOCKS, (16, 16), (4, 1)])
def test_on_the_gpu(block, dtype):
    assert list_block_shapes("cuda", dtype) == GPU_BLOCKS
    for inputs, outputs, density in (784, 1040, 0.5), (333, 517, 0.5), (784, 1040, 0):
        layers = build_layer_pair(nn.Linear(inputs, outputs).to("cuda", dtype), block, density)
        for tokens in 0, 1, 11:
            assert_matches_dense(*layers, torch.randn(inputs, tokens, 3).to("cuda", dtype).transpose(0, 2))


@needs_gpu
@pytest.mark.parametrize("block", GPU_BLOCKS)
def test_every_tiling_on_the_gpu(block, monkeypatch):
    from secateur.sparse import gpu

    layers = build_layer_pair(nn.Linear(1040, 784, bias=False).to("cuda", torch.bfloat16), block)
    x = torch.randn(700, 1040).to("cuda", torch.bfloat16)
    for tiling in gpu.list_tilings(
        block, 1024, gpu.get_shared_memory_bytes(x.device), torch.cuda.get_device_capability() >= (9, 0)
    ):
        monkeypatch.setattr(gpu, "_autotune_tiling", lambda *_, tiling=tiling: tiling)
        assert_matches_dense(*layers, x.normal_())


@needs_gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_convolution_on_the_gpu(layout, dtype):
    x = torch.randn(2, 64, 9, 11).to("cuda", dtype, memory_format=layout)
    for conv in nn.Conv2d(64, 128, 1), nn.Conv2d(64, 128, (3, 2), 2, (1, 2), (1, 2)):
        assert assert_matches_dense(*build_layer_pair(conv.to("cuda", dtype), (64, 64)), x).is_contiguous(
            memory_format=layout
        )


@needs_gpu
@torch.no_grad()
@pytest.mark.parametrize("warm", [False, True])
def test_cuda_graphs(warm):
    sparse, dense = build_layer_pair(nn.Linear(512, 384 + 128 * warm).to("cuda", torch.bfloat16), (128, 64))
    x, graph = torch.zeros(600, 512).to("cuda", torch.bfloat16), torch.cuda.CUDAGraph()
    if warm:
        sparse(x)
    with torch.cuda.graph(graph):
        y = sparse(x)
    x.normal_()
    graph.replay()
    assert_matches_dense(lambda _: y, dense, x)


@needs_gpu
def test_compiles_and_trains_under_autocast():
    sparse, dense = build_layer_pair(nn.Linear(512, 384).cuda(), (128, 64))
    x = torch.randn(600, 512).cuda()
    for layer in torch.compile(sparse, fullgraph=True), dense:
        with torch.autocast("cuda", torch.bfloat16):
            layer(x).square().mean().backward()
    sparse.values.data = sparse.values.grad
    torch.testing.assert_close(sparse.to_dense().weight, dense.weight.grad * (dense.weight != 0), atol=1e-5, rtol=0.05)
