"""Convolutions, matrix products, pools and resizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnkiln.graph import Array, DType, Quantization, Tensor
from nnkiln.nnapi.codes import OperandCode, PaddingCode
from nnkiln.nnapi.translation.elementwise import activated
from nnkiln.nnapi.translation.scope import Call, Layout, translates
from nnkiln.nnapi.validation import product_of_scales
from nnkiln.transform.values import Value, element, with_sizes

Borders = Sequence[tuple[int, int]]  # (before, after) for the height, then for the width
_BIAS_SCALE_TOLERANCE = 1e-6  # relative; Android's, where LiteRT's is far wider


def _same_border(size: int, span: int, stride: int) -> tuple[int, int]:
    total = max((-(-size // stride) - 1) * stride + span - size, 0)
    return total // 2, total - total // 2


@dataclass(frozen=True)
class _Window:
    """The padding and the strides, which follow each other among the inputs of every windowed operation."""

    scheme: str  # "SAME" or "VALID"
    borders: Borders | None  # added to the image first
    strides: tuple[int, int]
    next: int  # the position of the input after them

    @staticmethod
    def read(call: Call, first: int, is_explicit: bool) -> "_Window":
        at = first + (4 if is_explicit else 1)
        strides = call.positive(at + 1, "the stride"), call.positive(at, "the stride")
        if not is_explicit:
            code = call.integer(first)
            call.require(code in list(PaddingCode), f"{code} is no PaddingCode")
            return _Window(PaddingCode(code).name.removeprefix("PADDING_"), None, strides, at + 2)
        left, right, top, bottom = widths = call.integers(first, 4)
        call.require(min(widths) >= 0, f"the padding {widths} is negative")
        return _Window("VALID", [(top, bottom), (left, right)] if any(widths) else None, strides, at + 2)

    def fitted(self, call: Call, image: Value, spans: Sequence[int]) -> "_Window":
        """Checked against the filter's spans, and with SAME in place of borders that amount to it."""
        for border, span in zip(self.borders or (), spans, strict=False):
            call.require(max(border) < span, f"the padding {list(border)} must be less than the filter's span, {span}")
        sizes = [size for size in (image.sizes or ())[1:3] if size]
        is_same = self.borders == list(map(_same_border, sizes, spans, self.strides))
        return replace(self, scheme="SAME", borders=None) if is_same else self

    def padded(self, image: Value, fill: float | None = None) -> Value:
        if self.borders is None:
            return image
        widths = [(0, 0), *self.borders, (0, 0)]
        if fill is None:
            return image.apply("PAD", widths)
        return image.apply("PADV2", widths, image.builder.constant_value([fill], image.tensor))

    @property
    def options(self) -> dict[str, Any]:
        return {"padding": self.scheme, "stride_h": self.strides[0], "stride_w": self.strides[1]}


def _with_sign(tensor: Tensor, dtype: DType) -> Tensor:
    """The same real numbers as uint8 or as int8."""
    return element(dtype, tensor.scale, tensor.zero_point - tensor.dtype.limits[0] + dtype.limits[0])


def _require_bias_scale(call: Call) -> None:
    source, weights, bias = call.operation.inputs[:3]
    wanted, found = product_of_scales(source, weights), bias.type.scale
    is_close = abs(wanted - found) <= _BIAS_SCALE_TOLERANCE * min(wanted, found)
    call.require(is_close, f"the bias, {bias}, must have the scale {wanted}, the input's times the filter's")


def _weighted(call: Call, name: str, x: Value, *before: Value, **options: Any) -> Value:
    """An operator with a filter and a bias. In TFLite, only int8 has scales per channel and only uint8 zero points."""
    weights, bias, output = call[1], call[2], call.output()
    filter = weights.tensor.quantization
    like = output
    if filter is not None:
        is_per_channel = call.operation.inputs[1].channels is not None
        dtype = DType.INT8 if is_per_channel else DType.UINT8 if filter.zero_point else x.dtype
        x, like = x.quantized(_with_sign(x.tensor, dtype)), _with_sign(output, dtype)
        scales = np.float32(x.tensor.scale) * filter.scales
        if is_per_channel:
            bias = bias.apply("RESHAPE", [scales.size], like=replace(bias.tensor, quantization=Quantization.of(scales)))
            call.builder.tensors[bias.index] = with_sizes(bias.tensor, scales.shape)
        else:
            _require_bias_scale(call)
            weights = weights.quantized(_with_sign(weights.tensor, dtype))
    inputs = [*before, weights, x, bias] if before else [x, weights, bias]
    return call.builder.emit(name, inputs, [like], **options)[0].quantized(output)


@translates("CONV_2D", "DEPTHWISE_CONV_2D", "GROUPED_CONV_2D")
def _convolution(call: Call) -> Value:
    has_factor = call.name != "CONV_2D"  # the depth multiplier, or the number of groups
    types = [operand.type.code for operand in call.operation.inputs]
    is_explicit = call.count > 7 + has_factor and types[7 + has_factor] is OperandCode.INT32
    window = _Window.read(call, 3, is_explicit)
    at = window.next + has_factor
    layout = Layout(call, at + 1)
    dilations = [call.positive(at + n, "the dilation") if call.count > at + n else 1 for n in (3, 2)]
    options = {"dilation_h_factor": dilations[0], "dilation_w_factor": dilations[1]}
    x, factor = layout.image(), call.positive(window.next, "the factor") if has_factor else 1
    call.require_rank(1, 4)
    channels, depth = x.sizes[3] if x.sizes else None, call.size(1, 3)
    if call.name == "DEPTHWISE_CONV_2D":
        options["depth_multiplier"] = factor
        fits = channels is None or channels * factor == depth
    else:
        fits = channels in (None, depth * factor) and call.size(1, 0) % factor == 0
    call.require(fits, f"the filter, {call.operation.inputs[1]}, does not fit {channels} input channel(s)")
    window = window.fitted(call, x, [(call.size(1, 1 + n) - 1) * dilations[n] + 1 for n in (0, 1)])
    name = call.name.removeprefix("GROUPED_")
    options |= window.options | {"fused_activation_function": call.activation(at)}
    return layout.restored(_weighted(call, name, window.padded(x), **options))


@translates("TRANSPOSE_CONV_2D")
def _transposed_convolution(call: Call) -> Value:
    """Explicit padding is cut off the full result."""
    is_explicit = call.count == 11
    window = _Window.read(call, 3 if is_explicit else 4, is_explicit)
    layout = Layout(call, window.next + 1)
    call.require_rank(1, 4)
    x, (channels, *taps) = layout.image(), (call.size(1, axis) for axis in range(3))
    if window.scheme == "SAME":
        wanted = call.array(3)
        call.require(wanted.size == 4, f"the output shape, {call.operation.inputs[3]}, must have four elements")
        sizes = [int(wanted[layout.axis(axis)]) for axis in (1, 2)]
        shape = x.shape() * [1, 0, 0, 0] + [0, *sizes, channels]
    else:
        overhang = [size - stride for size, stride in zip(taps, window.strides, strict=True)]
        shape = x.shape() * [1, *window.strides, 0] + [0, *overhang, channels]
    y = _weighted(
        call, "TRANSPOSE_CONV", x, shape, fused_activation_function=call.activation(window.next), **window.options
    )
    if window.borders:
        (top, bottom), (left, right) = window.borders
        y = y.crop((0, top, left, 0), (0, bottom, right, 0))
        call.require(0 not in (y.sizes or ())[1:3], f"the padding {window.borders} leaves nothing of the output")
    return layout.restored(y)


@translates("FULLY_CONNECTED")
def _fully_connected(call: Call) -> Value:
    return _weighted(call, "FULLY_CONNECTED", call[0], fused_activation_function=call.activation(3))


@translates("BATCH_MATMUL")
def _batch_matmul(call: Call) -> Value:
    left, right, adjoint_left, adjoint_right = call[0], call[1], call.flag(2), call.flag(3)
    if left.sizes and right.sizes:
        call.require_rank(1, len(left.sizes))
    if left.dtype is not DType.INT32:
        return left.apply("BATCH_MATMUL", right, like=call.output(), adj_x=adjoint_left, adj_y=adjoint_right)
    # The builtin has no int32: multiply [..., row, 1, k] by [..., 1, column, k], and sum.
    depths = call.size(0, -2 if adjoint_left else -1), call.size(1, -1 if adjoint_right else -2)
    call.require(depths[0] == depths[1], f"rows of {depths[0]} cannot be multiplied by columns of {depths[1]}")
    rank = call.rank(0)
    call.require_rank(1, rank)
    swapped = (*range(rank - 2), rank - 1, rank - 2)
    rows = left.transpose(*swapped) if adjoint_left else left
    columns = right if adjoint_right else right.transpose(*swapped)
    return (rows.apply("EXPAND_DIMS", -2) * columns.apply("EXPAND_DIMS", -3)).reduce("SUM", -1)


def _coverage(layout: Layout, window: _Window, spans: Sequence[int]) -> Array:
    """For each step of the window, [y, x, 1], the share of it that lies on the image."""
    shares = []
    for axis, (before, after), span, stride in zip((1, 2), window.borders or (), spans, window.strides, strict=True):
        size = layout.size(axis)
        starts = np.arange(-before, size + after - span + 1, stride)
        shares.append(np.maximum(np.minimum(starts + span, size) - np.maximum(starts, 0), 1) / span)
    return np.asarray(np.outer(*shares)[..., None])


@translates("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def _pool(call: Call) -> Value:
    """Padding does not count towards a mean."""
    window = _Window.read(call, 1, is_explicit=call.count >= 10)
    spans = call.positive(window.next + 1, "the filter's size"), call.positive(window.next, "the filter's size")
    activation, layout = call.activation(window.next + 2), Layout(call, window.next + 3)
    x = layout.image()
    window = window.fitted(call, x, spans)
    options = window.options | {"filter_height": spans[0], "filter_width": spans[1]}
    if window.borders is None or call.name == "MAX_POOL_2D":
        padded = window.padded(x, x.dtype.limits[0] if x.is_quantized else -math.inf)
        return layout.restored(padded.apply(call.name, fused_activation_function=activation, **options))
    coverage = _coverage(layout, window, spans)
    y = window.padded(x.cast(DType.FLOAT32)).apply(call.name, **options)
    y /= np.sqrt(coverage) if call.name == "L2_POOL_2D" else coverage
    if x.is_quantized:
        # A mean of stored values is a multiple of 1 / count, so this rounds ties up whatever the float's last bit.
        y = (y + (0.5 + 0.25 / math.prod(spans))).apply("FLOOR").apply("CAST", like=x.tensor)
    return layout.restored(activated(y, activation))


@translates("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(call: Call) -> Value:
    layout, size = Layout(call, 3), []
    for axis, position in ((1, 2), (2, 1)):
        given = call.positive(position, "the output's size or scale")
        with np.errstate(over="ignore"):
            scaled = given if isinstance(given, int) else np.float32(layout.size(axis)) * np.float32(given)
        call.require(1 <= scaled < 2**31, f"input {position} makes the output's size {scaled}")
        size.append(int(scaled))
    corners, centers = call.flag(4), call.flag(5)
    call.require(not (corners and centers), "it cannot both align corners and use half-pixel centres")
    x = source = layout.image()
    if x.dtype is DType.INT8 and call.name == "RESIZE_BILINEAR":
        x = x.quantized(_with_sign(x.tensor, DType.UINT8))  # on int8 the builtin's short fractions drift by steps
    y = x.apply(call.name, size, align_corners=corners, half_pixel_centers=centers)
    return layout.restored(y.quantized(source.tensor))
