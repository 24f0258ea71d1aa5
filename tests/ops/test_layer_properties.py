"""Random layers and short chains of them: LiteRT against the reference against each instruction set that runs here."""

import math

import numpy as np
import pytest
import support
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis.strategies import data, sampled_from
from support import check, const, model_of, single_op, tensor
from support.layers import ACTIVATIONS, SCHEMES, activations, bias_type, layer, window

from nnkiln.backends.llvm import runnable_isas
from nnkiln.graph import DType
from nnkiln.ops.builder import GraphBuilder

pytestmark = pytest.mark.slow

EXAMPLES = 30
CHANNELS = [1, 2, *(size + offset for size in (4, 8, 16, 24, 32, 48, 64) for offset in (-1, 0, 0, 1))]
PIXELS = [*range(1, 15), 17, 25]


@pytest.fixture(params=runnable_isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("NNKILN_ISA", request.param)
    return request.param


def for_examples(count, isa, test):
    """Call `test(pick)` on `count` examples, which are the same in each run, and differ between instruction sets."""

    @seed(isa)
    @settings(
        max_examples=count,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink],
    )
    @given(data())
    def run(source):
        test(lambda *choices: source.draw(sampled_from(choices)))

    run()


class Chain:
    """Adds operators with random sizes and options, each to the output of the one before."""

    def __init__(self, pick, gains, constant=True):
        self.pick, self.gains, self.constant, self.builder = pick, gains, constant, GraphBuilder()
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
        note(f"{name} of {self.x} with {options}")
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
        self.apply(name, add(w), add(bias), like=y, **options, **({} if axis else bias_type(bias)))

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


def test_single_layers(isa):
    def test(pick):
        chain = Chain(pick, (1, 1, 0.3, 4, 1e-4, 3e3), constant=pick(True, True, True, False))
        pick(chain.conv, chain.conv, chain.depthwise, chain.fully_connected, chain.pool)()
        check(model_of(chain.builder.finish(chain.last)))

    for_examples(2 * EXAMPLES, isa, test)


def test_chains(isa):
    def test(pick):
        chain, outputs = Chain(pick, (1, 0.5, 3)), []
        for _ in range(pick(2, 3, 4)):
            outputs += pick([], [], [], [chain.last])  # a tensor in the middle may be an output as well
            pick(chain.conv, chain.depthwise, chain.fully_connected, chain.pool, chain.pad, chain.residual)()
        check(model_of(chain.builder.finish(*outputs, chain.last)), atol=1e-4)  # the contract for a whole model

    for_examples(EXAMPLES, isa, test)


def test_sums_at_rounding_ties(isa):
    """Each channel's sums run through 256 consecutive values around a tie, or through 256 ties, of either sign."""

    def test(pick):
        name = pick("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
        dtype, bias_dtype = pick((DType.INT8, DType.INT32), (DType.INT8, DType.INT32), (DType.INT16, DType.INT64))
        channels, rng = pick(1, 8, 19, 32), np.random.default_rng(pick(*range(64)))
        shifts = rng.integers(*pick((0, 4), (2, 12), (-3, 3), (10, 24), (20, 31)), channels)
        factors = (
            2.0**-shifts * rng.choice(pick([1], [1, 1.5, 1.25], [1 - 2**-24, 1 + 2**-23, 1 / 3]), channels)
        ).astype("f4")
        ties = (rng.integers(-40, 40, channels) + 0.5) / factors
        bias = const(np.rint(ties).clip(-(2**31) + 2**16, 2**31 - 2**16), tensor(bias_dtype, scale=factors))
        steps = np.minimum(np.where(rng.random(channels) < 0.5, 1, 2.0**shifts), 64)
        axis, shape = {"CONV_2D": (0, (-1, 1, 1, 1)), "DEPTHWISE_CONV_2D": (3, (1, 1, 1, -1))}.get(name, (0, (-1, 1)))
        w = const(np.ceil(steps).reshape(shape), tensor(DType.INT8, scale=factors, axis=axis))
        ramp = np.tile(np.arange(-128, 128).reshape(1, 16, 16, 1), channels if axis else 1)
        y = tensor(dtype, scale=1, zero_point=pick(0, -128, 127, 5) if dtype.bits == 8 else 0)
        options = {"fused_activation_function": pick("NONE", "RELU")}
        check(single_op(name, [support.given(ramp, tensor(dtype, scale=1)), w, bias], y, **options))

    for_examples(EXAMPLES, isa, test)
