"""Runs a CNN through PyTorch's NNAPI back end, in both memory formats, and compares it with PyTorch's own result.

Given a folder, it saves each input and result there.
"""

import sys

import numpy as np
import torch
from torch import nn
from torch.backends._nnapi.prepare import convert_model_to_nnapi


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU6(), nn.Conv2d(8, 8, 1))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10), nn.Softmax(1))

    def forward(self, x):
        x = self.stem(x)
        features = x + self.block(x)
        return features, self.head(features)


torch.manual_seed(0)
network = Network().eval()
for memory_format in (torch.contiguous_format, torch.channels_last):
    example, x = (torch.randn(2, 3, 24, 20).contiguous(memory_format=memory_format) for _ in range(2))
    example.nnapi_nhwc = memory_format is torch.channels_last
    with torch.no_grad():
        converted = convert_model_to_nnapi(torch.jit.trace(network, example), [example])
        torch.testing.assert_close(converted(x), network(x), atol=1e-5, rtol=0, check_stride=False)
        for folder in sys.argv[1:]:
            np.savez(f"{folder}/{memory_format}.npz", x, *network(x))
    print(memory_format)
