"""The CPU kernels against dense products in float64."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sparse_helpers import assert_matches_dense, build_layer_pair
from torch import nn

from secateur import SecateurError
from secateur.sparse.blocks import list_block_shapes
from secateur.sparse.cpu import host

BLOCKS = st.sampled_from([*list_block_shapes("cpu", torch.float32), (3, 5), (128, 64)])
DENSITIES = st.sampled_from([0, 0.05, 0.5, 1])
THREADS = st.sampled_from([1, 2, 3])


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def apply_layout(x, layout):
    """Return `x` with the strides that `layout` names, and NaN in any gaps between elements."""
    if layout == "gaps":
        return torch.stack([x, torch.full_like(x, torch.nan)], -1)[..., 0]
    if layout == "channels":
        return x.transpose(1, -1).contiguous().transpose(1, -1) if x.dim() > 1 else x
    if layout == "last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x[:1].expand_as(x) if layout == "expanded" else x


@settings(max_examples=250)
@given(
    inputs=st.integers(1, 200),
    outputs=st.integers(1, 300),
    rows=st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 16, 33]), max_size=2),
    block=BLOCKS,
    density=DENSITIES,
    bias=st.booleans(),
    layout=st.sampled_from(["plain", "gaps", "channels", "expanded"]),
    threads=THREADS,
)
def test_linear(inputs, outputs, rows, block, density, bias, layout, threads):
    torch.set_num_threads(threads)
    layers = build_layer_pair(nn.Linear(inputs, outputs, bias), block, density)
    assert assert_matches_dense(*layers, apply_layout(torch.randn(*rows, inputs), layout)).is_contiguous()


@settings(max_examples=300)
@given(
    axes=st.lists(st.tuples(*(st.integers(1, maximum) for maximum in (3, 3, 3, 2, 22))), min_size=1, max_size=2),
    channels=st.tuples(st.integers(1, 40), st.integers(1, 90)),
    images=st.integers(0, 3),
    block=BLOCKS,
    density=DENSITIES,
    layout=st.sampled_from(["plain", "plain", "last", "last", "gaps", "channels", "expanded"]),
    threads=THREADS,
)
def test_convolution(axes, channels, images, block, density, layout, threads):
    torch.set_num_threads(threads)
    kernel, stride, padding, dilation, extent = zip(*axes, strict=True)
    conv_class = nn.Conv1d if len(axes) == 1 else nn.Conv2d
    module = conv_class(*channels, kernel, stride, tuple(side - 1 for side in padding), dilation)
    size = [margin + spacing * (side - 1) for margin, spacing, side in zip(extent, dilation, kernel, strict=True)]
    assert_matches_dense(
        *build_layer_pair(module, block, density), apply_layout(torch.randn(images, channels[0], *size), layout)
    )


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wide_layers(rows, dtype):
    torch.set_num_threads(2)
    assert_matches_dense(*build_layer_pair(nn.Linear(9000, 200, dtype=dtype)), torch.randn(rows, 9000, dtype=dtype))


@pytest.mark.parametrize("rows", [1, 2, 40])
def test_a_nan_token_does_not_affect_other_tokens(rows):
    sparse, _ = build_layer_pair(nn.Linear(37, 50), (4, 4), 1)
    x = torch.randn(rows + 1, 37)
    x[0] = torch.nan
    with torch.no_grad():
        assert sparse(x).isnan().any(1).tolist() == [True] + [False] * rows


def test_calls_from_several_threads():
    torch.set_num_threads(2)
    layers = build_layer_pair(nn.Linear(256, 256))
    with ThreadPoolExecutor(4) as pool:
        assert (
            len(list(pool.map(lambda rows: assert_matches_dense(*layers, torch.randn(rows, 256)), range(200)))) == 200
        )


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_runs_in_forked_loader_workers():
    torch.set_num_threads(2)
    layers, x = build_layer_pair(nn.Linear(256, 256)), torch.randn(64, 256)
    expected = assert_matches_dense(*layers, x)
    loader = torch.utils.data.DataLoader(
        [x],
        None,
        collate_fn=lambda x: assert_matches_dense(*layers, x),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    torch.testing.assert_close(next(iter(loader)), expected)


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize(("name", "index"), [("columns", 0), ("columns", -1), ("offsets", 3), ("offsets", -1)])
@pytest.mark.parametrize("value", [-1, 10**9])
def test_indices_changed_in_place_are_refused(rows, name, index, value):
    torch.set_num_threads(2)
    sparse, _ = build_layer_pair(nn.Linear(300, 300))
    getattr(sparse, name)[index] = value
    with pytest.raises(SecateurError, match="outside its matrix"), torch.no_grad():
        sparse(torch.randn(rows, 300))


KERNEL_SCRIPT = """
import sys, torch
from sparse_helpers import assert_matches_dense, build_layer_pair
assert "numba" not in sys.modules and "triton" not in sys.modules
for block in (4, 1), (8, 4):
    for rows in 1, 9, 70:
        assert_matches_dense(*build_layer_pair(torch.nn.Linear(70, 133), block), torch.randn(rows, 70))
    for layout in torch.contiguous_format, torch.channels_last:
        for stride in 1, 2:
            x = torch.randn(2, 19, 13, 11).to(memory_format=layout)
            assert_matches_dense(*build_layer_pair(torch.nn.Conv2d(19, 70, 3, stride, 1), block), x)
from secateur.sparse.cpu import host
print(host.LANES)
"""


def run_in_subprocess(**environment):
    command = [sys.executable, "-c", KERNEL_SCRIPT]
    process = subprocess.run(
        command, env=os.environ | environment, cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2")
def test_avx2_and_the_disk_cache(tmp_path):
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    assert run_in_subprocess(**avx2, NUMBA_CACHE_DIR=str(tmp_path)) == "8\n"
    log = run_in_subprocess(**avx2, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")
    assert log.count("data loaded") == 3 and "saved" not in log


def increment_value(value):
    return value + 1


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_a_truncated_cache_file_is_rewritten(tmp_path, monkeypatch, pattern, kept_fraction):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    host.compile_cfunc(increment_value, "int64(int64)")
    (path,) = tmp_path.rglob(pattern)
    os.truncate(path, int(path.stat().st_size * kept_fraction))
    assert host.compile_cfunc(increment_value, "int64(int64)").ctypes(2) == 3
    assert host.compile_cfunc(increment_value, "int64(int64)").cache_hits == 1


def test_four_lanes_and_an_unwritable_cache_directory(tmp_path):
    (tmp_path / "file").touch()
    unwritable_cache = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file/cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    assert run_in_subprocess(NUMBA_CPU_NAME="generic", **unwritable_cache) == "4\n"
