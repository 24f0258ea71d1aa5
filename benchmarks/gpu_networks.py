"""MobileNetV2 and ResNet-50 with seeded weights, each built once as a graph and as PyTorch calls.

Batch norms are folded into the convolutions on both sides, as a converter does. That spares PyTorch a third of its
launches.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnkiln.graph import Array, DType, Model, Tensor
from nnkiln.ops.builder import GraphBuilder

Step = tuple[int, Callable[..., Any], tuple[int, ...], tuple[Array, ...]]  # output, function, inputs, weights


class Network:
    """Tensors are named by their indices in the graph."""

    def __init__(self, name: str, batch: int) -> None:
        self.graph, self._rng = GraphBuilder(), np.random.default_rng(0)
        self.images = self._rng.uniform(-1, 1, (batch, 224, 224, 3)).astype(np.float32)
        self._steps: list[Step] = []
        self._input = self.graph.input(Tensor("images", DType.FLOAT32, self.images.shape))
        self._output = ARCHITECTURES[name](self, self._input)
        self.model = Model((self.graph.finish(self._output),))

    def channels(self, x: int) -> int:
        return self.graph.tensors[x].shape[-1]

    def convolve(self, x: int, channels: int, size: int = 1, stride: int = 1, activation: str = "NONE") -> int:
        """Depthwise if `channels` is 0."""
        graph, depth, padded = self.graph, self.channels(x), x
        weights, bias = self._weights((channels or depth, depth if channels else 1, size, size), activation)
        if stride > 1 and size > 1:  # PyTorch pads both sides alike, and SAME does not
            padded = graph.apply("PAD", x, graph.constant([[0, 0], *[[size // 2] * 2] * 2, [0, 0]], DType.INT32))
        stored = graph.constant(weights.transpose((0, 2, 3, 1) if channels else (1, 2, 3, 0)))
        y = graph.apply(
            "CONV_2D" if channels else "DEPTHWISE_CONV_2D", padded, stored, graph.constant(bias),
            padding="SAME" if padded == x else "VALID", stride_h=stride, stride_w=stride,
            fused_activation_function=activation, **({} if channels else {"depth_multiplier": 1}),
        )  # fmt: skip

        def call(torch: Any, *operands: Any) -> Any:
            result = torch.conv2d(*operands, stride, size // 2, 1, 1 if channels else depth)
            return result.relu_() if activation == "RELU" else result.clamp_(0, 6) if activation == "RELU6" else result

        self._steps.append((y, call, (x,), (weights, bias)))
        return y

    def add(self, x: int, shortcut: int, relu: bool = False) -> int:
        y = self.graph.apply("ADD", x, shortcut, fused_activation_function="RELU" if relu else "NONE")
        self._steps.append((y, lambda _, a, b: a.add_(b).relu_() if relu else a.add_(b), (x, shortcut), ()))
        return y

    def max_pool(self, x: int) -> int:
        y = self.graph.apply("MAX_POOL_2D", x, padding="SAME", stride_h=2, stride_w=2, filter_height=3, filter_width=3)
        self._steps.append((y, lambda torch, a: torch.max_pool2d(a, 3, 2, 0, 1, True), (x,), ()))
        return y

    def classify(self, x: int) -> int:
        graph, weights = self.graph, self._weights((1000, self.channels(x)), "NONE")
        pooled = graph.apply("MEAN", x, graph.constant([1, 2], DType.INT32))
        y = graph.apply("FULLY_CONNECTED", pooled, *map(graph.constant, weights))
        self._steps.append((y, lambda torch, a, w, b: torch.addmm(b, a.mean((2, 3)), w.t()), (x,), weights))
        return y

    def in_pytorch(self, torch: Any, channels_last: bool) -> tuple[Callable[[], Array], Callable[[], Array]]:
        """One inference on the GPU, from and to host memory: eager, and as a CUDA graph."""
        layout = torch.channels_last if channels_last else torch.contiguous_format

        def tensor(array: Array) -> Any:
            return torch.from_numpy(array).contiguous(
                memory_format=layout if array.ndim == 4 else torch.contiguous_format
            )

        steps = [(y, call, inputs, [tensor(w).cuda() for w in weights]) for y, call, inputs, weights in self._steps]
        images = tensor(self.images.transpose(0, 3, 1, 2))

        @torch.inference_mode()
        def forward(on_device: Any) -> Any:
            values = {self._input: on_device}
            for y, call, inputs, weights in steps:
                values[y] = call(torch, *[values[x] for x in inputs], *weights)
            return values[self._output]

        graph, taken = torch.cuda.CUDAGraph(), images.cuda()
        forward(taken)  # cuDNN chooses its kernels, which it cannot do during a capture
        with torch.cuda.graph(graph):
            given = forward(taken)

        def replay() -> Array:
            taken.copy_(images)
            graph.replay()
            return given.cpu().numpy()

        return lambda: forward(images.cuda()).cpu().numpy(), replay

    def _weights(self, shape: tuple[int, ...], activation: str) -> tuple[Array, Array]:
        """Scaled so that activations neither fade nor grow."""
        spread = ((0.7 if activation == "NONE" else 2) / np.prod(shape[1:])) ** 0.5
        weights, bias = (self._rng.standard_normal(size, np.float32) for size in (shape, shape[0]))
        return weights * np.float32(spread), bias * np.float32(0.05)


def _mobilenet_v2(net: Network, x: int) -> int:
    x = net.convolve(x, 32, 3, 2, "RELU6")
    blocks = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    for expansion, channels, count, stride in blocks:
        for block in range(count):
            y = net.convolve(x, net.channels(x) * expansion, activation="RELU6") if expansion > 1 else x
            y = net.convolve(net.convolve(y, 0, 3, 1 if block else stride, "RELU6"), channels)
            x = net.add(y, x) if block else y
    return net.classify(net.convolve(x, 1280, activation="RELU6"))


def _resnet_50(net: Network, x: int) -> int:
    x = net.max_pool(net.convolve(x, 64, 7, 2, "RELU"))
    for channels, count, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for block in range(count):
            shortcut = x if block else net.convolve(x, 4 * channels, stride=stride)
            y = net.convolve(net.convolve(x, channels, activation="RELU"), channels, 3, 1 if block else stride, "RELU")
            x = net.add(net.convolve(y, 4 * channels), shortcut, relu=True)
    return net.classify(x)


ARCHITECTURES = {"MobileNetV2": _mobilenet_v2, "ResNet-50": _resnet_50}
