"""Runs a uint8 CNN through PyTorch's NNAPI back end, in both memory formats, and compares it with PyTorch's result."""

import torch
from torch import nn
from torch.ao import quantization
from torch.backends._nnapi.prepare import convert_model_to_nnapi


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 8, 1))
        self.skip = nn.quantized.FloatFunctional()
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))

    def forward(self, x):
        x = self.stem(x)
        features = self.skip.add(x, self.block(x))
        return features, self.head(features)


torch.manual_seed(0)
torch.backends.quantized.engine = "qnnpack"
whole = nn.Sequential(quantization.QuantStub(), Network()).eval()
whole.qconfig = quantization.get_default_qconfig("qnnpack")
quantization.prepare(whole, inplace=True)(torch.randn(8, 3, 24, 20))
quantize, network = quantization.convert(whole)
for memory_format in (torch.contiguous_format, torch.channels_last):
    example, x = (quantize(torch.randn(2, 3, 24, 20)).contiguous(memory_format=memory_format) for _ in range(2))
    example.nnapi_nhwc = memory_format is torch.channels_last
    with torch.no_grad():
        converted = convert_model_to_nnapi(torch.jit.trace(network, example), [example])
        for ours, theirs in zip(converted(x), network(x), strict=True):
            assert (ours.q_scale(), ours.q_zero_point()) == (theirs.q_scale(), theirs.q_zero_point())
            # QNNPACK rescales in float and NNAPI in fixed point, so two layers may each move a value by a step.
            assert (ours.int_repr().int() - theirs.int_repr().int()).abs().max() <= 2
            assert theirs.int_repr().unique().numel() > 8
    print(memory_format)
