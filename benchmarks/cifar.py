"""The CIFAR ResNets of He et al. (2016), with zero-padded shortcuts."""

import data
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, in_channels, width):
        super().__init__()
        self.padding = (width - in_channels) // 2
        self.conv1 = nn.Conv2d(in_channels, width, 3, 2 if self.padding else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x):
        shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding)) if self.padding else x
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + shortcut)


class ResNet(nn.Module):
    def __init__(self, depth=20):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(Block(in_channels, width), *(Block(width, width) for _ in range(depth // 6 - 1)))
            for in_channels, width in [(16, 16), (16, 32), (32, 64)]
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        x = self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x))))))
        return self.linear(x.mean((2, 3)))


def load_resnet(data_directory, train_count, depth=20):
    """The trained model, `train_count` training images and the test set."""
    model = ResNet(depth)
    model.load_state_dict(load_file(data_directory / f"cifar10/resnet{depth}.safetensors"))
    splits = ("train", train_count), ("test", None)
    return model.eval(), *(
        data.load_image_batches(data_directory / f"cifar10/{split}.parquet", 32, n, 128) for split, n in splits
    )
