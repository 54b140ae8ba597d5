"""Random compositions of the structures, pruned at random."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import (
    Attention,
    Net,
    build_c2f_block,
    build_conv_block,
    build_gate,
    build_gated_mlp,
    build_head,
    build_residual,
    make_images,
)
from oracles import assert_same_outputs, build_masked_dense, count_macs, count_params, randomize_constants
from torch import nn

from secateur.calibration.reader import BatchReader
from secateur.checkpoint import history
from secateur.cost.counts import count_costs
from secateur.graph.dependency_graph import build_graph


def apply_to_tokens(block):
    return Net(lambda m, x: x + m.block(x.flatten(2).mT).mT.reshape(x.shape), block=block)


def build_dense_block(width):
    return Net(lambda m, x: torch.cat([x, m.grow(x)], 1), grow=build_conv_block(width, 8)), width + 8


def build_uneven_split(width):
    def forward(m, x):
        first, second = x.split(m.sizes, 1)
        return torch.cat([second, m.inner(first)], 1)

    return Net(forward, sizes=[6, width - 6], inner=build_conv_block(6, 6)), width


def build_recurrent(width):
    return apply_to_tokens(
        Net(lambda m, x: m.out(m.rnn(x)[0]), rnn=nn.GRU(width, 8, batch_first=True), out=nn.Linear(8, width))
    ), width


BLOCK_BUILDERS = {
    "conv": lambda w: (build_conv_block(w, 24), 24),
    "residual": lambda w: (build_residual(nn.Sequential(build_conv_block(w, 12), build_conv_block(12, w))), w),
    "depthwise": lambda w: (build_conv_block(w, w, groups=w), w),
    "grouped": lambda w: (build_conv_block(w, 16, groups=4), 16),
    "transposed": lambda w: (nn.ConvTranspose2d(w, 16, 3, padding=1, groups=2), 16),
    "group_norm": lambda w: (nn.GroupNorm(2, w), w),
    "gate": lambda w: (build_gate(w), w),
    "c2f": lambda w: (build_c2f_block(w), w),
    "dense": build_dense_block,
    "split": build_uneven_split,
    "shuffle": lambda w: (nn.ChannelShuffle(2), w),
    "pixels": lambda w: (nn.Sequential(nn.PixelShuffle(2), build_conv_block(w // 4, 4), nn.PixelUnshuffle(2)), 16),
    "shared": lambda w: (Net(lambda m, x: m.f(m.f(x)), f=build_conv_block(w, w, 1)), w),
    "attention": lambda w: (apply_to_tokens(Attention("fused", "matmul", width=w)), w),
    "grouped_query": lambda w: (apply_to_tokens(Attention(kv_heads=2, width=w)), w),
    "mlp": lambda w: (apply_to_tokens(nn.Sequential(nn.LayerNorm(w), build_gated_mlp(w))), w),
    "recurrent": build_recurrent,
}


@settings(max_examples=80)
@given(names=st.lists(st.sampled_from(sorted(BLOCK_BUILDERS)), min_size=1, max_size=5), seed=st.integers(0, 999))
def test_a_randomly_pruned_model_equals_the_masked_model_and_its_predicted_cost(names, seed):
    torch.manual_seed(seed)
    blocks, width = [build_conv_block(3, 16)], 16
    for name in names:
        block, width = BLOCK_BUILDERS[name](width)
        blocks.append(block)
    dense, batch = (
        randomize_constants(nn.Sequential(*blocks, build_conv_block(width, 8), build_head(8))),
        make_images(2, 4),
    )
    graph = build_graph(dense, [BatchReader(dense).convert_batch(batch)])
    rng = np.random.default_rng(seed)
    widths = [rng.integers(2, group.size + 1) for group in graph.units.groups]
    cut = graph.create_cut(graph.units.compute_keep_mask(widths, rng.random(len(graph.units.group_of))))
    pruned = cut.apply_to(dense)
    history.attach_history(pruned, history.extend_history(dense, cut))

    assert_same_outputs(pruned, build_masked_dense(dense, pruned), make_images(3, 5))
    costs, sizes = count_costs(graph), [group.size for group in graph.units.groups]
    assert costs.macs([widths, sizes]).tolist() == [count_macs(model, batch[:1]) for model in (pruned, dense)]
    assert costs.params(widths) == count_params(pruned)
