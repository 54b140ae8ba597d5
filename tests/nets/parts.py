"""Building blocks and batch factories for the test models."""

import torch
from torch import nn

NETS = {}


def make_images(count=16, size=8):
    return torch.randn(count, 3, size, size)


def make_tokens(count=16, size=8):
    return torch.randint(50, (count, size))


def register_net(make_batch=make_images):
    def register_factory(factory):
        NETS[factory.__name__.removeprefix("build_")] = factory, make_batch
        return factory

    return register_factory


def build_conv_block(inputs, outputs, kernel=3, **options):
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def build_head(inputs):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 5))


class Net(nn.Module):
    """A module that computes `forward_function(self, x)` and has `members` as attributes."""

    def __init__(self, forward_function, **members):
        super().__init__()
        self.forward_function = forward_function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.forward_function(self, x)


def build_residual(body):
    return Net(lambda m, x: x + m.body(x), body=body)


def embed_in_cnn(block, inputs=32, outputs=32):
    return nn.Sequential(build_conv_block(3, inputs), block, build_conv_block(outputs, 32), build_head(32))
