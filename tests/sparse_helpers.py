"""Build and compare block-sparse and dense layers with equal weights."""

import copy

import torch

from secateur.sparse.layers import sparsify_layer


def build_layer_pair(module, block=(4, 1), density=0.5):
    """Return a sparse layer with about `density` of the blocks, and a copy of `module` with the others zeroed."""
    dense = copy.deepcopy(module)
    weight = dense.weight.detach()
    matrix = weight.T if hasattr(module, "nf") else weight.view(len(weight), -1)
    mask = torch.rand([-(-size // side) for size, side in zip(matrix.shape, block, strict=True)]) < density
    if len(mask) > 2 and density < 1:
        mask[1] = False
    rows, columns = (torch.arange(size) // side for size, side in zip(matrix.shape, block, strict=True))
    matrix *= mask[rows][:, columns].to(matrix.device)
    return sparsify_layer(module, block, mask), dense


@torch.no_grad()
def assert_matches_dense(sparse, dense, x):
    actual, expected = sparse(x), copy.deepcopy(dense).double()(x.double())
    tolerance = max(1e-4 if x.dtype is torch.float32 else 1e-12, 2 * torch.finfo(x.dtype).eps)
    assert actual.dtype is x.dtype
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)
    return actual
