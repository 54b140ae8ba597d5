"""Small models, one for each kind of structure. NETS[name] is (model factory, batch factory)."""

from nets.convolutional import build_c2f_block, build_gate, build_plain_cnn, build_residual_blocks
from nets.parts import NETS, Net, build_conv_block, build_head, build_residual, embed_in_cnn, make_images, make_tokens
from nets.sequential import Attention, build_gated_mlp, build_transformer

__all__ = [
    "NETS",
    "Attention",
    "Net",
    "build_c2f_block",
    "build_conv_block",
    "build_gate",
    "build_gated_mlp",
    "build_head",
    "build_plain_cnn",
    "build_residual",
    "build_residual_blocks",
    "build_transformer",
    "embed_in_cnn",
    "make_images",
    "make_tokens",
]
