"""A contraction seen as matrix products: what its elements are, where they lie, and how two are multiplied.

A layer is one product: a group of a grouped convolution, or an image that has weights of its own. Its rows are pixels
and its columns output channels. Its depth runs over the taps and then the channels, in steps of four elements.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from nnkiln.backends.opencl.kernels.indices import Indices
from nnkiln.backends.opencl.kernels.tiles import STEP, Problem
from nnkiln.backends.opencl.writer import KernelWriter, with_plain_rescales
from nnkiln.cache.weights import packed
from nnkiln.compiler.ir import (
    Buffer,
    Contraction,
    Depthwise,
    Expr,
    Op,
    Type,
    View,
    as_stored,
    const,
    loop_index,
    mul_add,
    per_channel,
    select,
    unravel,
)
from nnkiln.compiler.ir.rewrite import substitute, walk
from nnkiln.compiler.schedule.feeding import Fed, has_narrow_factors
from nnkiln.compiler.zero_points import centred_weights, input_share, sum_type
from nnkiln.graph import Array, DType
from nnkiln.graph.sizes import at_most, common_factor, is_one, same, typical

_EACH_BYTE = 0x01010101
_MOST_BYTE_PRODUCTS = 1 << 16  # whose sum cannot leave 32 bits


def operands_of(kernel: Contraction, half: bool) -> "Operands | None":
    """None for a kernel that must run as a plain Map."""
    if not has_narrow_factors(kernel):
        return None
    x, weights = kernel.input, kernel.weights.value
    depth = math.prod(kernel.taps) * kernel.depth
    if weights is None and not _by_depth(kernel):
        return None
    is_aligned = is_one(x.strides[3]) and all(
        common_factor(4, n) == 4 for n in (*x.strides[:3], x.offset, kernel.depth)
    )
    is_bytes = x.dtype.numpy.kind in "iu" and x.buffer.element_bytes == kernel.weights.buffer.element_bytes == 1
    is_short = at_most(depth, _MOST_BYTE_PRODUCTS) and sum_type(kernel) is Type.I32
    if weights is not None and is_one(kernel.weights.shape[0]) and is_aligned and is_bytes and is_short:
        return ByteOperands(kernel, weights)
    return (HalfOperands if half and kernel.weights.dtype is DType.FLOAT16 else Operands)(kernel, weights)


def _by_depth(kernel: Contraction) -> View | None:
    return kernel.weights.reshaped((*kernel.weights.shape[:2], math.prod(kernel.taps) * kernel.depth))


def by_column(weights: Array) -> View:
    """[layer, channel, depth], stored with the channels side by side. A whole step of zeros follows the last."""
    layers, channels, depth = *weights.shape[:2], math.prod(weights.shape[2:])

    def fill(stored: Array) -> None:
        stored[:, :depth] = weights.reshape(layers, channels, depth).transpose(0, 2, 1)

    stored = packed((layers, -(-depth // STEP) * STEP + STEP, channels), weights.dtype, fill, weights, "by column")
    return View.constant(stored).transposed((0, 2, 1))


def _by_channel(values: Array) -> Callable[[Expr], Expr]:
    """All its loads are from one table, so that neighbours make a vector."""
    index = loop_index(values.size)
    value = per_channel(values, index, Type.I32)
    return lambda channel: substitute(value, {index: channel})


class Operands:
    """Elements are single numbers, less their zero points."""

    channels_in_element = 1

    def __init__(self, kernel: Contraction, weights: Array | None) -> None:
        """`weights` are the kernel's as elements, if they are constant."""
        self.kernel, self.sum_type = kernel.rewritten(with_plain_rescales), sum_type(kernel)
        self.feeder = kernel.schedule.stages[0].rewritten(with_plain_rescales) if type(kernel.schedule) is Fed else None
        self.type = Type.F32 if self.sum_type.is_float else Type.I32  # of an element
        (batch, height, width, channels), own = kernel.output.shape, kernel.weights.shape[0]
        self._pixels, self._depth = (batch // own, height, width), kernel.depth // self.channels_in_element
        depth = math.prod(kernel.taps) * self._depth
        self.layers, self.rows, self.columns = own * kernel.groups, math.prod(self._pixels), channels // kernel.groups
        self.steps = (depth + STEP - 1) // STEP
        # The elements of a pixel, and the columns, that one load or store may take.
        self._run = 1 if self.feeder and self.channels_in_element > 1 else common_factor(STEP, self._depth)
        self.width = common_factor(STEP, self.columns)
        self._points, self._feeder_points = (_by_channel(k.weight_zero_points) for k in (kernel, self.feeder or kernel))
        self._constants = weights
        is_pointwise = same((*kernel.taps, *kernel.window.padding), (1, 1, 0, 0)) and not self.feeder
        is_pointwise = is_pointwise and same(kernel.input.shape[:3], kernel.output.shape[:3])
        is_pointwise = is_pointwise and kernel.window.stride == (1, 1)
        self._matrix = kernel.input.reshaped((own, self.rows, kernel.input.shape[3])) if is_pointwise else None

    @cached_property
    def _weights(self) -> View:
        if self._constants is not None:
            return by_column(self._constants)
        by_depth = _by_depth(self.kernel)
        assert by_depth
        return by_depth

    @cached_property
    def problem(self) -> Problem:
        """At the usual sizes."""
        kernel, feeder = self.kernel, self.feeder
        taps = math.prod(feeder.taps) * self.channels_in_element if feeder else 0
        epilogues = [stage.value for stage in (kernel, feeder) if stage]
        likeness = type(self).__name__, self.width, sum(n.op in (Op.LOAD, Op.MIN, Op.MAX) for n in walk(*epilogues))
        finishing = sum(kernel.accumulator in node.variables for node in walk(kernel.value))
        layers, rows, columns, steps = map(typical, (self.layers, self.rows, self.columns, self.steps))
        return Problem(
            layers, rows, columns, steps, STEP // self._run,
            self._matrix is None, taps, self.sum_type.bits // 8, finishing, "_".join(map(str, likeness)),
        )  # fmt: skip

    def position(self, layer: Expr, row: Expr, column: Expr) -> tuple[Expr, ...]:
        """The indices of an output element."""
        image, y, x = unravel(row, self._pixels)
        groups = self.kernel.groups
        return image + layer // groups, y, x, layer % groups * self.columns + column

    def fetch_pixels(self, at: Indices, layer: Expr, row: Expr, step: Expr, into: Buffer, start: Expr) -> None:
        """Of a step, which may lie past the last, to private or local memory."""
        pixel = [row] if self._matrix else at.unravel(row, self._pixels)
        runs = math.prod(self.kernel.taps) * (self._depth // self._run)
        with at.repeating(STEP // self._run, is_short=not self.feeder) as part:
            run = step * (STEP // self._run) + part
            is_there = at.below(run, runs)
            if self.feeder:
                stored = self._fed(at, self.feeder, pixel, at.clamped(run, runs - 1))
            else:
                stored = self._loaded(at, layer, pixel, run, is_there)
            elements = [self._element(value, is_there) for value in stored]
            at.writer.store_all(into, [(start + part * self._run + n, value) for n, value in enumerate(elements)])

    def weights(self, at: Indices, layer: Expr, columns: Sequence[Expr], step: Expr, lane: Expr) -> list[Expr]:
        depth = (step if self._constants is None else at.clamped(step, self.steps)) * STEP + lane
        channels = [self.position(layer, const(0), column)[3] for column in columns]
        return [self._weight(self._weights.get((layer // self.kernel.groups, c, depth)), c) for c in channels]

    def added(self, writer: KernelWriter, total: str, pixels: Sequence[str], weights: Sequence[str]) -> str:
        """The C for `total` plus the products of one step."""
        dialect = writer.dialect
        if self.sum_type.is_integer:
            signed, unsigned = dialect.type_name(self.sum_type), dialect.unsigned_name(self.sum_type)
            products = "".join(f" + ({unsigned}){a} * {b}" for a, b in zip(pixels, weights, strict=True))
            return f"({signed})({total}{products})"
        for a, b in zip(pixels, weights, strict=True):
            total = dialect.function(Op.MUL_ADD, Type.F32, a, b, total)
        return total

    @property
    def ones(self) -> list[str]:
        """The weights of a step that give the sum of a row's pixels, if `with_row_sum` needs that."""
        return []

    def with_row_sum(self, total: Expr, row_sum: Expr, channel: Expr) -> Expr:
        return total

    def finished(self, total: Expr, channel: Expr) -> Expr:
        """The kernel's accumulator, from the sum over the whole depth."""
        return total

    def _element(self, stored: Expr, is_there: Expr) -> Expr:
        centred = (stored if stored.type.is_float else stored - self.kernel.input_zero_point).cast(self.type)
        return select(is_there, centred, 0) if self.feeder else centred

    def _weight(self, stored: Expr, channel: Expr) -> Expr:
        return (stored if stored.type.is_float else stored - self._points(channel)).cast(self.type)

    def _in_elements(self, writer: KernelWriter, x: View) -> tuple[View, int]:
        """The input, and what lies off its edges."""
        return x, self.kernel.input_zero_point

    def _loaded(self, at: Indices, layer: Expr, pixel: Sequence[Expr], run: Expr, is_there: Expr) -> list[Expr]:
        kernel, groups, runs = self.kernel, self.kernel.groups, self._depth // self._run
        x, outside = self._in_elements(at.writer, self._matrix or kernel.input)
        pitch = x.strides[-1]
        shape, strides = (groups, runs, self._run), (pitch * self._depth, pitch * self._run, pitch)
        x = View(x.buffer, (*x.shape[:-1], *shape), (*x.strides[:-1], *strides), x.offset)
        if self._matrix:
            place = [layer // groups, pixel[0]]
            outside = outside if self.channels_in_element == 1 else 0  # a word past the last is dropped anyway
        else:
            tap, run = at.divided(run, runs)
            y, column = (
                at.window(kernel, axis, pixel[1 + axis], t) for axis, t in enumerate(at.divided(tap, kernel.taps[1]))
            )
            place = [pixel[0] + layer // groups, select(is_there, y, -1), column]
        return [x.get((*place, layer % groups, run, lane), outside) for lane in range(self._run)]

    def _fed(self, at: Indices, feeder: Depthwise, pixel: Sequence[Expr], run: Expr) -> list[Expr]:
        writer, type, count = at.writer, feeder.accumulator.type, self._run * self.channels_in_element
        channels = [run * count + n for n in range(count)]
        totals = [writer.variable(type, "0", feeder.accumulator.bounds) for _ in channels]
        with writer.unrolled(feeder.taps[0]) as tap_y, writer.unrolled(feeder.taps[1]) as tap_x:
            y, x = at.window(feeder, 0, pixel[1], tap_y), at.window(feeder, 1, pixel[2], tap_x)
            sums = []
            for channel, total in zip(channels, totals, strict=True):
                value = feeder.input.get((pixel[0], y, x, channel // feeder.multiplier), feeder.input_zero_point)
                value = (value if value.type.is_float else value - feeder.input_zero_point).cast(type)
                weight = feeder.weights[tap_y, tap_x, channel]
                weight = (weight if weight.type.is_float else weight - self._feeder_points(channel)).cast(type)
                sums.append(mul_add(value, weight, total) if type.is_float else total + value * weight)
            for total, name in zip(totals, writer.values(sums), strict=True):
                writer.line(f"{writer.value(total)} = {name};")
        stored = as_stored(feeder.value, feeder.output.dtype)
        return [
            substitute(stored, {feeder.accumulator: total, **dict(zip(feeder.indices, [*pixel, c], strict=True))})
            for c, total in zip(channels, totals, strict=True)
        ]


class HalfOperands(Operands):
    """Each step is multiplied and summed in half precision. The steps add up in float32, so errors do not grow."""

    def added(self, writer: KernelWriter, total: str, pixels: Sequence[str], weights: Sequence[str]) -> str:
        part = f"(half){pixels[0]} * (half){weights[0]}"
        for a, b in zip(pixels[1:], weights[1:], strict=True):
            part = f"fma((half){a}, (half){b}, {part})"
        return f"{total} + (float)({part})"


class ByteOperands(Operands):
    """Elements are words of four signed bytes, for a dot-product instruction. See `zero_points`."""

    channels_in_element = 4

    def __init__(self, kernel: Contraction, weights: Array) -> None:
        self._flip = Type.I32.wrap(0x80 * _EACH_BYTE) if kernel.input.dtype is DType.UINT8 else 0
        points = np.broadcast_to(kernel.weight_zero_points, weights.shape[1])
        centred = centred_weights(kernel)
        # Few unsigned ones would fit, and those do better to share a function with the rest.
        fits = weights.dtype.kind == "i" and centred.min() >= -128 and centred.max() <= 127
        self._rests = points * 0 if fits else points - (weights.dtype.kind == "u") * 128
        signed = (centred + self._rests.astype(np.int16).reshape(-1, 1, 1, 1)).astype(np.int8, order="C")
        offsets = input_share(kernel, centred, kernel.input_zero_point - (128 if self._flip else 0))
        self._rest = _by_channel(self._rests)
        self._offsets = View.constant(offsets[0].astype(np.int32))
        super().__init__(kernel, signed.view(np.int32))

    def added(self, writer: KernelWriter, total: str, pixels: Sequence[str], weights: Sequence[str]) -> str:
        for a, b in zip(pixels, weights, strict=True):
            total = writer.dialect.dot(a, b, total)
        return total

    @property
    def ones(self) -> list[str]:
        return [str(_EACH_BYTE)] * STEP if self._rests.any() else []

    def with_row_sum(self, total: Expr, row_sum: Expr, channel: Expr) -> Expr:
        return total - self._rest(channel) * row_sum

    def finished(self, total: Expr, channel: Expr) -> Expr:
        return total + self._offsets[channel]

    def _element(self, stored: Expr, is_there: Expr) -> Expr:
        return select(is_there, stored ^ self._flip, 0)

    def _weight(self, stored: Expr, channel: Expr) -> Expr:
        return stored

    def _in_elements(self, writer: KernelWriter, x: View) -> tuple[View, int]:
        shape, strides = (*x.shape[:-1], x.shape[-1] // 4), (*(n // 4 for n in x.strides[:-1]), 1)
        words = replace(x, buffer=writer.as_words(x.buffer), shape=shape, strides=strides, offset=x.offset // 4)
        return words, Type.I32.wrap((self.kernel.input_zero_point & 0xFF) * _EACH_BYTE)

    def _fed(self, at: Indices, feeder: Depthwise, pixel: Sequence[Expr], run: Expr) -> list[Expr]:
        lanes = ", ".join(f"(char){name}" for name in at.writer.values(super()._fed(at, feeder, pixel, run)))
        return [at.writer.variable(Type.I32, f"as_int((char4)({lanes}))")]
