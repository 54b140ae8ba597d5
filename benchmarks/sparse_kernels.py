"""The block-sparse kernels against dense layers and PyTorch's sparse layouts, on random patterns."""

import argparse
import copy
import statistics
import time
import warnings
from contextlib import suppress
from functools import partial
from itertools import product

import data
import torch
from torch import nn

from secateur.sparse.blocks import get_grid_shape, list_block_shapes
from secateur.sparse.layers import get_weight_matrix, sparsify_layer

# (inputs, outputs). ViT-B's layers have BERT-base's shapes.
BERT = [(768, 768), (768, 3072), (3072, 768)]
SMOLLM2 = [(576, 192), (576, 576), (576, 1536), (1536, 576)]
SPARSITIES = [0.5, 0.75, 0.9]


def _sparsify_randomly(module, block, sparsity):
    row_count, column_count = get_grid_shape(get_weight_matrix(module).shape, block)
    order = torch.randperm(row_count * column_count).view(row_count, column_count)
    return sparsify_layer(module, block, order >= sparsity * row_count * column_count)


def _sparsify_model(model, block, sparsity, prefix=""):
    """A copy in which the nested layers whose paths start with `prefix` are block-sparse."""
    sparse_model = copy.deepcopy(model)
    for path, module in model.named_modules():
        if get_weight_matrix(module) is not None and "." in path and path.startswith(prefix):
            sparse_model.set_submodule(path, _sparsify_randomly(module, block, sparsity))
    return sparse_model


def _time_call(call, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _measure_medians(calls, rounds=7, timer=_time_call):
    """The calls are interleaved. Short ones are repeated for two milliseconds, so their weights are in cache."""
    for call in calls:
        call()
    repeats = [max(1, int(0.002 / timer(call))) for call in calls]
    times = [list(map(timer, calls, repeats, strict=True)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def _print_header(*names):
    print()
    data.print_header(*names)


def compare_with_dense(block):
    """Speed-up over nn.Linear, Python included. MKL is slow on some processors, so oneDNN is timed too."""
    _print_header("Layer", "Rows", "nn.Linear, µs", "oneDNN", *(f"{sparsity:.0%}" for sparsity in SPARSITIES))
    for (inputs, outputs), rows in product(BERT + SMOLLM2, [1, 16, 128, 1024]):
        layer, x = nn.Linear(inputs, outputs), torch.randn(rows, inputs)
        packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, rows)
        onednn = partial(torch.ops.mkldnn._linear_pointwise, x, packed, layer.bias, "none", [], "")
        sparse = [partial(_sparsify_randomly(layer, block, sparsity), x) for sparsity in SPARSITIES]
        dense_seconds, *other_seconds = _measure_medians([partial(layer, x), onednn, *sparse])
        data.print_row(
            f"{inputs} → {outputs}",
            rows,
            f"{dense_seconds * 1e6:.0f}",
            *(f"{dense_seconds / other:.1f}" for other in other_seconds),
        )


def _list_layout_calls(weight, x, block):
    """PyTorch's layouts of the same matrix, each given its input in every form, and no bias to add."""
    matrices = {"CSR": weight.to_sparse_csr(), "BSR": weight.to_sparse_bsr(block)}
    matrices["square BSR"] = weight.to_sparse_bsr(block[0])
    calls = []
    for (name, matrix), columns in product(matrices.items(), [x.T, x.T.contiguous().squeeze(1)]):
        # MKL would convert int64 indices in every call.
        components = matrix.crow_indices().int(), matrix.col_indices().int(), matrix.values()
        matrix = torch.sparse_compressed_tensor(*components, matrix.shape, layout=matrix.layout, check_invariants=True)
        call = partial(torch.matmul, matrix, columns)
        with suppress(RuntimeError):  # Not every layout has a product.
            calls.append((min(_time_call(call) for _ in range(3)), name, call))
    return calls


def compare_with_sparse_layouts(block):
    """Speed-up over the fastest of PyTorch's layouts, on the block and on the square that suits BSR."""
    cases = [(block, sparsity) for sparsity in SPARSITIES] + [((block[0], block[0]), 0.75)]
    _print_header("Layer", "Rows", *(f"{shape[0]}x{shape[1]}, {sparsity:.0%}" for shape, sparsity in cases))
    for (inputs, outputs), rows in product([BERT[0], BERT[1], SMOLLM2[3]], [1, 16, 128, 1024]):
        cells, x = [], torch.randn(rows, inputs)
        for shape, sparsity in cases:
            layer = _sparsify_randomly(nn.Linear(inputs, outputs), shape, sparsity)
            _, best_layout, call = min(
                _list_layout_calls(layer.to_dense().weight.detach(), x, shape), key=lambda peer: peer[0]
            )
            sparse_seconds, peer = _measure_medians([partial(layer, x), call], rounds=5)
            cells.append(f"{peer / sparse_seconds:.1f} ({best_layout})")
        data.print_row(f"{inputs} → {outputs}", rows, *cells)


def benchmark_models(block):
    """Complete models with random weights, in which every layer but the first and the head is replaced."""
    import timm
    import transformers

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=30, vocab_size=49152)
    resnet, images = timm.create_model("resnet50"), torch.randn(4, 3, 224, 224)
    distilbert = transformers.DistilBertModel(transformers.DistilBertConfig())
    channels_last = {"memory_format": torch.channels_last}
    _print_header("Model", "Dense, ms", *(f"{sparsity:.0%}" for sparsity in SPARSITIES))
    for name, model, x in [
        ("DistilBERT, 8 x 48", distilbert, torch.randint(999, (8, 48))),
        ("SmolLM2-135M, 1 token", transformers.LlamaForCausalLM(config), torch.randint(999, (1, 1))),
        ("ResNet-50, 4 images", resnet, images),
        ("ResNet-50, channels last", copy.deepcopy(resnet).to(**channels_last), images.to(**channels_last)),
    ]:  # fmt: skip
        versions = [model.eval()] + [_sparsify_model(model, block, sparsity) for sparsity in SPARSITIES]
        dense_seconds, *other_seconds = _measure_medians([partial(version, x) for version in versions])
        data.print_row(name, f"{dense_seconds * 1e3:.1f}", *(f"{dense_seconds / other:.2f}" for other in other_seconds))


def _measure_graph_medians(calls, call_count=10):
    """Device time per call, with `call_count` calls in each CUDA graph."""
    graphs = [torch.cuda.CUDAGraph() for _ in calls]
    for call, graph in zip(calls, graphs, strict=True):
        call()
        with torch.cuda.graph(graph):
            for _ in range(call_count):
                call()

    def time_replay(replay, repeats=1):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        replay()  # Keeps the device busy while the timed replays are queued.
        start.record()
        for _ in range(repeats):
            replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / repeats

    return [seconds / call_count for seconds in _measure_medians([graph.replay for graph in graphs], timer=time_replay)]


def _list_bsr_calls(layer, x):
    """PyTorch's BSR on the layer's pattern: its public product, and its Triton kernel with other launches."""
    from torch.sparse._triton_ops import bsr_dense_addmm

    weight, default_calls = layer.to_dense().weight.detach(), []
    matrix = weight.to_sparse_bsr(layer.block)
    for version, columns in product([matrix, weight.to_sparse_bsr(min(layer.block))], [x, x.T]):
        with suppress(RuntimeError):
            torch.matmul(version, columns)
            default_calls.append(partial(torch.matmul, version, columns))
    tuned_calls = []
    for warps, stages in product([4, 8], [3, 5]):
        split = len(x) * layer.block[0] // (4096 * warps)
        meta = {"SPLIT_N": split, "GROUP_SIZE_ROW": 4, "num_warps": warps, "num_stages": stages}
        tuned_calls.append(partial(bsr_dense_addmm, torch.empty_like(x), matrix, x, beta=0, meta=meta))
    return default_calls, tuned_calls


def benchmark_gpu(_):
    """Speed-up over cuBLAS at 75% in bfloat16, then over PyTorch's BSR, with default and tuned launches."""
    import timm

    print(torch.cuda.get_device_name())
    tensor_options = {"device": "cuda", "dtype": torch.bfloat16}
    blocks = list_block_shapes(**tensor_options)
    _print_header("Layer", "Rows", "cuBLAS, µs", *(f"{height}x{width}" for height, width in blocks))
    for (inputs, outputs), rows in [((4096, 4096), 4096), ((4096, 4096), 16), *product(BERT[1:], [8192, 1024, 128])]:
        layer, x = nn.Linear(inputs, outputs, bias=False, **tensor_options), torch.randn(rows, inputs, **tensor_options)
        versions = [layer] + [_sparsify_randomly(layer, block, 0.75) for block in blocks]
        dense_seconds, *other_seconds = _measure_graph_medians([partial(version, x) for version in versions])
        data.print_row(
            f"{inputs} → {outputs}",
            rows,
            f"{dense_seconds * 1e6:.1f}",
            *(f"{dense_seconds / other:.2f}" for other in other_seconds),
        )
    vit = timm.create_model("vit_base_patch16_224").eval().to(**tensor_options)
    x = torch.randn(128, 3, 224, 224, **tensor_options)
    versions = [vit] + [_sparsify_model(vit, block, 0.75, prefix="blocks.") for block in blocks]
    dense_seconds, *other_seconds = _measure_graph_medians([partial(version, x) for version in versions], call_count=1)
    data.print_row(
        "ViT-B, end to end",
        f"{len(x)} images",
        f"{dense_seconds * 1e6:.0f}",
        *(f"{dense_seconds / other:.2f}" for other in other_seconds),
    )

    _print_header("Block, at 4096 cubed", "µs", "Against BSR", "Against tuned BSR")
    x = torch.randn(4096, 4096, **tensor_options)
    for block in blocks[-2:]:
        layer = _sparsify_randomly(nn.Linear(4096, 4096, bias=False, **tensor_options), block, 0.75)
        default_calls, tuned_calls = _list_bsr_calls(layer, x)
        sparse_seconds, *peers = _measure_graph_medians([partial(layer, x), *default_calls, *tuned_calls])
        ratios = (f"{min(times) / sparse_seconds:.2f}" for times in (peers[: len(default_calls)], peers))
        data.print_row(f"{block[0]}x{block[1]}", f"{sparse_seconds * 1e6:.1f}", *ratios)


def main():
    tables = {
        "dense": compare_with_dense,
        "layouts": compare_with_sparse_layouts,
        "models": benchmark_models,
        "gpu": benchmark_gpu,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--block", type=int, nargs=2, default=(4, 1), help="outputs and inputs, on the CPU")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse .* beta state")
    print(data.describe_machine())
    torch.manual_seed(0)
    with torch.no_grad():
        for name in arguments.tables:
            tables[name](tuple(arguments.block))


if __name__ == "__main__":
    main()
