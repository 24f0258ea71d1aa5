"""The tensors of a layer with weights, in each scheme of types, scaled so that its outputs fill their range."""

import math
from dataclasses import dataclass

import numpy as np

from nnkiln.graph import DType, Quantization, Tensor
from nnkiln.ops.builder import GraphBuilder
from support.models import const, model_of, single_op, tensor, weights
from support.oracle import run_litert


@dataclass(frozen=True)
class Scheme:
    input: DType
    weights: DType
    bias: DType
    per_channel: bool = False


SCHEMES = {
    "float": Scheme(DType.FLOAT32, DType.FLOAT32, DType.FLOAT32),
    "int8": Scheme(DType.INT8, DType.INT8, DType.INT32),
    "int8 per channel": Scheme(DType.INT8, DType.INT8, DType.INT32, True),
    "uint8": Scheme(DType.UINT8, DType.UINT8, DType.INT32),
    "int8x4": Scheme(DType.INT8, DType.INT4, DType.INT32, True),
    "int8x2": Scheme(DType.INT8, DType.INT2, DType.INT32, True),
    "int16x8": Scheme(DType.INT16, DType.INT8, DType.INT64, True),
    "int16x8 per tensor": Scheme(DType.INT16, DType.INT8, DType.INT64),
    "int16x8 bias32": Scheme(DType.INT16, DType.INT8, DType.INT32, True),
    "int16x4": Scheme(DType.INT16, DType.INT4, DType.INT64, True),
    "int16x16": Scheme(DType.INT16, DType.INT16, DType.INT64, True),
    "int16x16 per tensor": Scheme(DType.INT16, DType.INT16, DType.INT64),
    "hybrid": Scheme(DType.FLOAT32, DType.INT8, DType.FLOAT32),
    "hybrid per channel": Scheme(DType.FLOAT32, DType.INT8, DType.FLOAT32, True),
    "hybrid int4": Scheme(DType.FLOAT32, DType.INT4, DType.FLOAT32, True),
    "hybrid int2": Scheme(DType.FLOAT32, DType.INT2, DType.FLOAT32, True),
    "float16": Scheme(DType.FLOAT16, DType.FLOAT16, DType.FLOAT16),
    "float16 weights": Scheme(DType.FLOAT32, DType.FLOAT16, DType.FLOAT32),
}
COMMON = ["float", "int8", "int8 per channel", "uint8"]
ACTIVATIONS = ["NONE", "RELU", "RELU6", "RELU_N1_TO_1"]
_ZERO_POINTS = {DType.INT8: (-7, 0, 11), DType.UINT8: (120, 135, 101)}


def activations(dtype, *shape, reach=2.0, zero_point=0):
    """A tensor whose values span about ±`reach`."""
    if dtype.is_float:
        return tensor(dtype, *shape)
    return tensor(dtype, *shape, scale=reach / 2 ** (dtype.bits - 1) * 1.03, zero_point=zero_point)


def layer(scheme, x, weights_shape, *, axis=0, constant=True, zero_points=None, gain=1.0, seed=0):
    """Input, weights, bias and output, from the input or its shape. `zero_points` are theirs; `gain` saturates."""
    scheme = SCHEMES[scheme]
    x_zero, w_zero, y_zero = zero_points or _ZERO_POINTS.get(scheme.input, (0, 0, 0))
    channels = weights_shape[axis]
    reach = 2 / math.sqrt(max(math.prod(weights_shape) // max(channels, 1), 1))
    x = activations(scheme.input, *x, zero_point=x_zero) if isinstance(x, tuple) else x
    w, bias = tensor(scheme.weights, *weights_shape, span=(-reach, reach)), tensor(scheme.bias, channels)
    if scheme.weights.is_integer:
        spread = np.random.default_rng(seed).uniform(0.3, 1.2, channels if scheme.per_channel else 1)
        scales = spread * reach / 2 ** (scheme.weights.bits - 1)
        # LiteRT's hybrid kernels for x86 get the weight -128 wrong, which no converter writes.
        span = (-127, 127) if scheme.weights is DType.INT8 and scheme.input.is_float else None
        w = tensor(scheme.weights, *weights_shape, scale=scales, zero_point=w_zero, axis=axis, span=span)
    if scheme.input.is_integer:
        one = min(int(1 / (x.scale * w.scale)), scheme.bias.limits[1] // 4)
        bias = tensor(scheme.bias, channels, scale=x.scale * w.quantization.scales, span=(-one, one))
    if constant:
        w, bias = weights(w, seed), weights(bias, seed + 1)
    return x, w, bias, activations(scheme.input, reach=4 / gain, zero_point=y_zero)


def blanked(w, where):
    """Constant weights, with a real zero at the index `where`."""
    values = w.value.copy()
    values[where] = w.zero_point
    return w.with_value(values)


def window(padding="SAME", stride=(1, 1), dilation=(1, 1), activation="NONE"):
    """The options of a two-dimensional filter. Operators without dilation pass None."""
    options = {"padding": padding, "stride_h": stride[0], "stride_w": stride[1]}
    dilations = {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1]} if dilation else {}
    return options | dilations | {"fused_activation_function": activation}


def volume_options(padding, stride, dilation, activation="NONE"):
    return window(padding, stride[1:], dilation[1:], activation) | {
        "stride_d": stride[0],
        "dilation_d_factor": dilation[0],
    }


def bias_type(bias):
    """The option without which LiteRT reads a 32-bit bias of an int16 layer as 64-bit."""
    return {"quantized_bias_type": bias.dtype} if bias.dtype.is_integer else {}


def conv(scheme, input_shape, weights_shape, options=None, **fields):
    x, w, bias, y = layer(scheme, input_shape, weights_shape, **fields)
    return single_op("CONV_2D", [x, w, bias], y, **(options or window()), **bias_type(bias))


def depthwise(scheme, input_shape, weights_shape, options=None, **fields):
    x, w, bias, y = layer(scheme, input_shape, weights_shape, axis=3, **fields)
    multiplier = weights_shape[3] // input_shape[3]
    return single_op("DEPTHWISE_CONV_2D", [x, w, bias], y, depth_multiplier=multiplier, **(options or window()))


def fully_connected(scheme, input_shape, weights_shape, options=None, **fields):
    x, w, bias, y = layer(scheme, input_shape, weights_shape, **fields)
    return single_op("FULLY_CONNECTED", [x, w, bias], y, **(options or {}), **bias_type(bias))


def transpose_conv(scheme, input_shape, weights_shape, size, options=None, **fields):
    x, w, bias, y = layer(scheme, input_shape, weights_shape, **fields)
    shape = const([input_shape[0], *size, weights_shape[0]])
    return single_op("TRANSPOSE_CONV", [shape, w, x, bias], y, **(options or window(dilation=None)), **bias_type(bias))


def real(described, stored):
    """The real values, in float64, that `stored` stands for."""
    quantization, stored = described.quantization, np.asarray(stored, np.float64)
    if quantization is None:
        return stored
    shape = [-1 if axis == quantization.axis else 1 for axis in range(stored.ndim)]
    return (stored - quantization.zero_points.reshape(shape)) * quantization.scales.reshape(shape)


def stored(described, values):
    """`values` rounded to the type and the grid of `described`."""
    if described.quantization is None:
        return values.astype(described.dtype.numpy)
    return np.clip(np.rint(values / described.scale) + described.zero_point, *described.dtype.limits)


def through_floats(model):
    """For `check`'s `expected`, where LiteRT lacks a layer's types: its float32 kernel on the real values."""
    graph = model.subgraphs[0]
    (operator,) = graph.operators
    options = {key: value for key, value in operator.options.items() if key != "quantized_bias_type"}

    def expected(*arrays):
        fed = dict(zip(graph.inputs, arrays, strict=True))
        tensors = [(graph.tensors[number], fed.get(number, graph.tensors[number].value)) for number in operator.inputs]
        floats = [
            const(value) if t.dtype is DType.INT32 and not t.quantization else const(real(t, value).astype(np.float32))
            for t, value in tensors
        ]
        (result,) = run_litert(single_op(operator.name, floats, tensor(DType.FLOAT32), **options), [])
        return stored(graph.tensors[graph.outputs[0]], result)

    return expected


def pool(name, x, size, padding="SAME", stride=(1, 1), activation="NONE"):
    options = window(padding, stride, None, activation)
    return single_op(name, [x], x, filter_height=size[0], filter_width=size[1], **options)


def filtered(b, x, scheme, channels=None, size=(1, 1), **options):
    """A convolution to `channels`, or a depthwise one without."""
    source = b.tensors[x]
    depth = source.shape[3]
    shape, axis = ((channels, *size, depth), 0) if channels else ((1, *size, depth), 3)
    _, weights, bias, _ = layer(scheme, source.shape, shape, axis=axis, seed=len(b.tensors))
    name, extra = ("CONV_2D", {}) if channels else ("DEPTHWISE_CONV_2D", {"depth_multiplier": 1})
    return b.apply(name, x, b.add(weights), b.add(bias), like=source, **window(**options), **extra)


def image(scheme, *shape):
    x = layer(scheme, shape, (1, 1, 1, shape[3]))[0]
    return activations(x.dtype, *shape, zero_point=x.zero_point)


def separable(arithmetic, shape, taps, multiplier, channels, **options):
    """A depthwise filter and its projection, with a shortcut where the shapes allow one."""
    is_float, rng, depth = arithmetic is DType.FLOAT32, np.random.default_rng(0), shape[3] * multiplier
    middle = 128 * (arithmetic is DType.UINT8)

    def tensor(scale, zero_point):
        return Tensor("", arithmetic, shape, None if is_float else Quantization.of(scale, middle + zero_point))

    def weights(b, shape, axis):
        if is_float:
            return b.constant(rng.uniform(-0.3, 0.3, shape).astype(np.float32))
        codes = rng.integers(-127, 128, shape) + middle
        if middle:
            return b.constant(codes, arithmetic, Quantization.of(0.003, 101))
        return b.constant(codes, DType.INT8, Quantization.of(rng.uniform(0.001, 0.003, shape[axis]), 0, axis))

    def bias(count):
        kind = DType.FLOAT32 if is_float else DType.INT64 if arithmetic is DType.INT16 else DType.INT32
        return b.constant(rng.integers(-2, 3, count), kind, None if is_float else Quantization.of(3e-5 * step, 0))

    b = GraphBuilder()
    zero_point, step = (0, 1 / 256) if arithmetic is DType.INT16 else (-7, 1)
    x = b.input(tensor(0.02 * step, zero_point))
    options = {
        "stride_h": 1,
        "stride_w": 1,
        "depth_multiplier": multiplier,
        "fused_activation_function": "RELU6",
    } | options
    y = b.apply(
        "DEPTHWISE_CONV_2D",
        x,
        weights(b, (1, *taps, depth), 3),
        bias(depth),
        like=tensor(0.01 * step, zero_point),
        **options,
    )
    y = b.apply(
        "CONV_2D",
        y,
        weights(b, (channels, 1, 1, depth), 0),
        bias(channels),
        stride_h=1,
        stride_w=1,
        like=tensor(0.007 * step, -zero_point),
    )
    if b.tensors[y].shape == shape:
        y = b.apply("ADD", x, y, like=tensor(0.025 * step, 0))
    return model_of(b.finish(y))
