"""Models of images."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from nets.parts import Net, build_conv_block, build_head, build_residual, embed_in_cnn, register_net


@register_net()
def build_plain_cnn():
    return nn.Sequential(build_conv_block(3, 32), build_conv_block(32, 64), build_conv_block(64, 32), build_head(32))


@register_net()
def build_residual_blocks():
    blocks = [build_residual(nn.Sequential(build_conv_block(32, 48), build_conv_block(48, 32)[:2])) for _ in range(2)]
    return embed_in_cnn(nn.Sequential(*blocks))


@register_net()
def build_flattened():
    return nn.Sequential(
        build_conv_block(3, 32), nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 5)
    )


def build_c2f_block(width=32):
    def forward(m, x):
        parts = list(m.first(x).chunk(2, 1))
        return m.last(torch.cat([*parts, m.inner(parts[-1])], 1))

    half = width // 2
    return Net(
        forward,
        first=build_conv_block(width, width, 1),
        inner=build_residual(build_conv_block(half, half)),
        last=build_conv_block(3 * half, width, 1),
    )


@register_net()
def build_c2f():
    return embed_in_cnn(build_c2f_block())


@register_net()
def build_equal_split():
    def forward(m, x):
        a, b = x.split(m.width, 1)
        return torch.cat([m.a(a), m.b(b)], 1)

    return embed_in_cnn(Net(forward, width=16, a=build_conv_block(16, 16), b=build_conv_block(16, 16)))


@register_net()
def build_unequal_split():
    def forward(m, x):
        a, b, c = torch.split(x, m.splits, 1)
        return torch.cat([m.a(a), b, m.c(c)], 1)

    return embed_in_cnn(Net(forward, splits=[8, 8, 16], a=build_conv_block(8, 8), c=build_conv_block(16, 16)))


@register_net()
def build_sliced():
    return embed_in_cnn(
        Net(lambda m, x: torch.cat([m.a(x[:, : m.cut]), x[:, m.cut :]], 1), cut=12, a=build_conv_block(12, 12))
    )


@register_net()
def build_sppf():
    def forward(m, x):
        pooled = [x]
        for _ in range(3):
            pooled.append(m.pool(pooled[-1]))
        return torch.cat(pooled, 1)

    return embed_in_cnn(Net(forward, pool=nn.MaxPool2d(3, 1, 1)), outputs=128)


@register_net()
def build_shared_module():
    return embed_in_cnn(
        Net(lambda m, x: m.f(m.f(x)), f=nn.Sequential(build_conv_block(32, 48), build_conv_block(48, 32)))
    )


@register_net()
def build_spatial_concat():
    def forward(m, x):
        top, bottom = x.chunk(2, 2)
        return torch.cat([m.a(top), m.b(bottom)], 3)

    return embed_in_cnn(Net(forward, a=build_conv_block(32, 32), b=build_conv_block(32, 32)))


@register_net()
def build_pixel_shuffle():
    return embed_in_cnn(nn.Sequential(nn.PixelShuffle(2), build_conv_block(8, 8), nn.PixelUnshuffle(2)))


@register_net()
def build_space_to_depth():
    def forward(m, x):
        b, c, h, w = x.shape
        return x.view(b, c, h // 2, 2, w // 2, 2).permute(0, 3, 5, 1, 2, 4).reshape(b, 4 * c, h // 2, w // 2)

    return embed_in_cnn(Net(forward), outputs=128)


@register_net()
def build_channel_shuffle():
    def forward(m, x):
        b, c, h, w = x.shape
        return x.view(b, 2, c // 2, h, w).transpose(1, 2).reshape(b, c, h, w)

    return embed_in_cnn(nn.Sequential(Net(forward), build_conv_block(32, 32), nn.ChannelShuffle(4)))


@register_net()
def build_detection_head():
    def forward(m, x):
        raw = m.boxes(m.body(x))
        raw = raw.view(len(x), 3, 6, -1).permute(0, 1, 3, 2)
        return torch.cat([raw[..., :2].sigmoid(), raw[..., 2:]], -1)

    return Net(
        forward, body=nn.Sequential(build_conv_block(3, 32), build_conv_block(32, 32)), boxes=nn.Conv2d(32, 18, 1)
    )


@register_net()
def build_padded_shortcut():
    def forward(m, x):
        return m.body(x) + F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 8, 8))

    return embed_in_cnn(
        Net(forward, body=nn.Sequential(build_conv_block(16, 32, stride=2), build_conv_block(32, 32))), inputs=16
    )


@register_net()
def build_grouped():
    return embed_in_cnn(
        nn.Sequential(
            build_conv_block(32, 32, groups=2), build_conv_block(32, 64, 1), build_conv_block(64, 64, groups=16)
        ),
        outputs=64,
    )


@register_net()
def build_depthwise():
    return embed_in_cnn(
        nn.Sequential(build_conv_block(32, 32, groups=32), build_conv_block(32, 64, groups=32)), outputs=64
    )


def _build_convolutions(rank):
    conv_class, transposed_class = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
    return nn.Sequential(
        *(
            conv_class(3, 32, 3, padding="same"),
            nn.GELU(),
            conv_class(32, 32, 3, 2, 2, dilation=2, groups=2),
            nn.GELU(),
        ),
        *(
            transposed_class(32, 32, 3, 2, 1, 1, groups=2),
            nn.PReLU(32),
            transposed_class(32, 16, 2, 1),
            nn.GELU(),
            conv_class(16, 4, 1),
        ),
    )


@register_net(lambda count=4, size=8: torch.randn(count, 3, 4 * size))
def build_convolutions_1d():
    return _build_convolutions(1)


@register_net()
def build_convolutions_2d():
    return _build_convolutions(2)


@register_net(lambda count=4, size=8: torch.randn(count, 3, 4, 4, size))
def build_convolutions_3d():
    return _build_convolutions(3)


@register_net()
def build_group_norm():
    return embed_in_cnn(
        nn.Sequential(
            nn.GroupNorm(4, 32),
            build_conv_block(32, 32),
            nn.GroupNorm(16, 32),
            build_conv_block(32, 32),
            nn.GroupNorm(1, 32),
        )
    )


@register_net()
def build_norm_then_in_place_activation():
    return nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.GroupNorm(2, 32), nn.ReLU(inplace=True), build_conv_block(32, 32), build_head(32)
    )


def build_gate(width=32):
    squeeze = nn.Sequential(nn.Linear(width, 16), nn.ReLU(), nn.Linear(16, width))
    return Net(lambda m, x: x * m.squeeze(x.mean((2, 3))).sigmoid()[:, :, None, None], squeeze=squeeze)


@register_net()
def build_gates():
    return embed_in_cnn(nn.Sequential(build_gate(), build_conv_block(32, 64), nn.GLU(1)))


@register_net()
def build_weight_norm():
    apply_weight_norm = nn.utils.parametrizations.weight_norm
    return nn.Sequential(
        apply_weight_norm(nn.Conv2d(3, 32, 3)),
        nn.ReLU(),
        apply_weight_norm(nn.Conv2d(32, 64, 3)),
        nn.ReLU(),
        build_head(64),
    )


class DoubleWeight(nn.Module):
    def forward(self, weight):
        return 2 * weight


@register_net()
def build_parametrized():
    model = build_plain_cnn()
    nn.utils.parametrize.register_parametrization(model[1][0], "weight", DoubleWeight())
    return model


class PaddedConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 1, 1, 1), mode="reflect"))


@register_net()
def build_subclassed_and_frozen():
    from torchvision.ops import FrozenBatchNorm2d

    return embed_in_cnn(nn.Sequential(PaddedConv(32, 48, 3), FrozenBatchNorm2d(48), nn.ReLU()), outputs=48)


@register_net()
def build_in_place_write():
    def forward(m, x):
        out = x.new_zeros(x.shape)
        out[:, :, :4] = m.a(x)[:, :, :4]
        out += x
        return out

    return embed_in_cnn(Net(forward, a=build_conv_block(32, 32)))


@dataclass
class Output:
    scores: torch.Tensor
    extras: dict


@register_net()
def build_nested_outputs():
    def forward(m, x):
        features = m.first(x)
        return Output(m.rest(features), {"features": [features, None]})

    return Net(
        forward,
        first=nn.Sequential(build_conv_block(3, 32), build_conv_block(32, 16)),
        rest=nn.Sequential(build_conv_block(16, 64), build_head(64)),
    )


@register_net()
def build_autocast_and_no_grad():
    def forward(m, x):
        with torch.no_grad():
            x = m.first(x)
        with torch.autocast("cpu", enabled=False):
            return m.rest(x.float())

    return Net(forward, first=build_conv_block(3, 32), rest=nn.Sequential(build_conv_block(32, 64), build_head(64)))


@register_net()
def build_auxiliary_head():
    def forward(m, x):
        features = m.first(x)
        return (m.rest(features), m.aux(features)) if m.training else m.rest(features)

    rest, aux = (nn.Sequential(build_conv_block(32, 32), nn.Dropout(), build_head(32)) for _ in range(2))
    return Net(forward, first=build_conv_block(3, 32), rest=rest, aux=aux)
