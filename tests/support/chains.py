"""Random operators on tensors of rank 4, for tests to string together: layers, and steps that move data."""

import math
from dataclasses import replace

import numpy as np

from nnkiln.graph import DType
from nnkiln.ops.builder import GraphBuilder
from support.flow import ints
from support.layers import ACTIVATIONS, SCHEMES, activations, bias_type, layer, window
from support.models import f32, i8, i32, weights

CHANNELS = [1, 2, *(size + offset for size in (4, 8, 16, 24, 32, 48, 64) for offset in (-1, 0, 0, 1))]
PIXELS = [*range(1, 15), 17, 25]


class Chain:
    """Adds operators with random sizes and options, each to the output of the one before."""

    def __init__(self, pick, gains, constant=True, note=lambda step: None):
        self.pick, self.gains, self.constant, self.builder = pick, gains, constant, GraphBuilder()
        self.note = note
        self.scheme = pick("int8 per channel", "float", "int8", "uint8", "int16x8")
        self.dtype = SCHEMES[self.scheme].input
        shape = pick(1, 1, 2), pick(*PIXELS), pick(*PIXELS), pick(*CHANNELS)
        self.last = self.builder.input(activations(self.dtype, *shape, zero_point=self.zero_point()))

    @property
    def x(self):
        return self.builder.tensors[self.last]

    def zero_point(self):
        if self.dtype.bits > 8:
            return 0
        least, greatest = self.dtype.limits
        return self.pick(least + 128, least, greatest, least + 101)

    def apply(self, name, *others, like=None, **options):
        self.note(f"{name} of {self.x} with {options}")
        self.last = self.builder.apply(name, self.last, *others, like=like, **options)

    def window(self, dilates=True):
        """A filter's size and options."""
        pick = self.pick
        taps = pick((3, 3), (1, 1), (3, 3), (1, 1), (5, 5), (2, 2), (1, 4), (3, 1))
        dilation = pick((1, 1), (1, 1), (1, 1), (2, 2), (1, 3)) if dilates else (1, 1)
        fits = all((t - 1) * d < size for t, d, size in zip(taps, dilation, self.x.shape[1:], strict=False))
        padding, stride = pick("SAME", "VALID") if fits else "SAME", pick((1, 1), (1, 1), (2, 2), (1, 2), (3, 1))
        return taps, window(padding, stride, dilates and dilation, pick(*ACTIVATIONS))

    def weighted(self, name, shape, axis, options):
        has_zero_point = self.scheme == "uint8" or (self.scheme, name) == ("int8", "FULLY_CONNECTED")
        zero_points = 0, self.zero_point() if has_zero_point else 0, self.zero_point()
        fields = {"zero_points": zero_points, "gain": self.pick(*self.gains), "seed": self.last}
        _, w, bias, y = layer(self.scheme, self.x, shape, axis=axis, constant=self.constant, **fields)
        add = self.builder.add if self.constant else self.builder.input
        self.apply(name, add(self.thinned(w, axis)), add(bias), like=y, **options, **({} if axis else bias_type(bias)))

    def thinned(self, w, axis):
        return w

    def conv(self):
        (taps, options), depth = self.window(), self.x.shape[3]
        groups = math.gcd(depth, self.pick(1, 1, 1, 2, 3))
        channels = -(-self.pick(*CHANNELS) // groups) * groups
        self.weighted("CONV_2D", (channels, *taps, depth // groups), 0, options)

    def depthwise(self):
        (taps, options), multiplier = self.window(), self.pick(1, 1, 1, 2, 8 if self.x.shape[3] < 8 else 1)
        shape = 1, *taps, self.x.shape[3] * multiplier
        self.weighted("DEPTHWISE_CONV_2D", shape, 3, options | {"depth_multiplier": multiplier})

    def fully_connected(self):
        options = {"keep_num_dims": True, "fused_activation_function": self.pick(*ACTIVATIONS)}
        self.weighted("FULLY_CONNECTED", (self.pick(*CHANNELS), self.x.shape[3]), 0, options)

    def pool(self):
        (height, width), options = self.window(dilates=False)
        self.apply(self.pick("MAX_POOL_2D", "AVERAGE_POOL_2D"), filter_height=height, filter_width=width, **options)

    def pad(self):
        borders = [
            (0, 0),
            *(self.pick((1, 1), (0, 1), (2, 0), (0, 0)) for _ in "hw"),
            self.pick((0, 0), (0, 0), (0, 3)),
        ]
        self.apply("PAD", self.builder.constant(borders, DType.INT32))
        self.pick(self.conv, self.depthwise, self.pool)()

    def residual(self):
        shortcut, depth = self.last, self.x.shape[3]
        options = window(activation=self.pick(*ACTIVATIONS))
        if self.pick(True, False):
            self.weighted("DEPTHWISE_CONV_2D", (1, 3, 3, depth), 3, options | {"depth_multiplier": 1})
        self.weighted("CONV_2D", (depth, *self.pick((1, 1), (3, 3)), depth), 0, options)
        like = activations(self.dtype, reach=self.pick(5, 2, 40), zero_point=self.zero_point())
        self.apply("ADD", shortcut, like=like, fused_activation_function=self.pick(*ACTIVATIONS), pot_scale_int16=False)


class Steps:
    """Each public method takes a tensor of rank 4 and gives another."""

    def __init__(self, builder, rng):
        self.builder, self.rng = builder, rng

    def _apply(self, name, x, *operands, **options):
        return self.builder.apply(name, x, *(ints(self.builder, operand) for operand in operands), **options)

    def _shape(self, x):
        return np.array(self.builder.tensors[x].shape)

    def _axis(self):
        return int(self.rng.integers(4))

    def transpose(self, x):
        return self._apply("TRANSPOSE", x, self.rng.permutation(4))

    def reshape(self, x):
        return self._apply("RESHAPE", x, self.rng.permutation(self._shape(x)))

    def slice(self, x):
        steps = self.rng.choice([1, 1, 1, 2, -1, -2], 4)
        begin = self.rng.integers(0, self._shape(x) // 3 + 1)
        return self._apply("STRIDED_SLICE", x, np.where(steps > 0, begin, -1 - begin), [0] * 4, steps, end_mask=15)

    def pad(self, x):
        return self._apply("PAD", x, self.rng.integers(0, 3, (4, 2)) * [[0], [1], [1], [self.rng.integers(2)]])

    def mirror(self, x):
        return self._apply("MIRROR_PAD", x, self.rng.integers(0, 2, (4, 2)), mode="SYMMETRIC")

    def broadcast(self, x):
        result = self._apply("BROADCAST_TO", x, np.where(self._shape(x) == 1, 3, self._shape(x)))
        self.builder.operators[-1] = replace(self.builder.operators[-1], version=2)  # LiteRT has no version 1
        return result

    def tile(self, x):
        return self._apply("TILE", x, 1 + np.eye(4)[self._axis()])

    def gather(self, x):
        axis = self._axis()
        return self._apply("GATHER", x, self.rng.integers(0, self._shape(x)[axis], self.rng.integers(1, 5)), axis=axis)

    def join(self, x):
        return self.builder.apply("CONCATENATION", self.add(x), x, axis=self._axis())

    def blocks(self, x):
        odd = self._shape(x)[1:3] % 2
        return self._apply(
            "SPACE_TO_DEPTH", self._apply("PAD", x, [[0, 0], [odd[0], 0], [0, odd[1]], [0, 0]]), block_size=2
        )

    def add(self, x):
        return self.builder.apply(
            "ADD", x, self._apply("REVERSE_V2", x, [self._axis()]), fused_activation_function="NONE"
        )

    def pool(self, x):
        window = {"filter_height": 2, "filter_width": 3, "stride_h": 1, "stride_w": 2, "padding": "SAME"}
        return self.builder.apply("MAX_POOL_2D", x, **window)

    def convolve(self, x):
        _, height, width, depth = self._shape(x).tolist()
        channels, is_float = int(self.rng.integers(1, 20)), self.builder.tensors[x].dtype.is_float
        shape = channels, min(height, 3), min(width, 2), depth
        kernel = f32(*shape, span=(-0.3, 0.3)) if is_float else i8(*shape, scale=1 / 512, span=(-127, 127))
        bias = f32(channels) if is_float else i32(channels, scale=1 / 8192)
        operands = (self.builder.add(weights(like)) for like in (kernel, bias))
        padding = str(self.rng.choice(["SAME", "VALID"]))
        return self.builder.apply("CONV_2D", x, *operands, stride_h=1, stride_w=1, padding=padding)
