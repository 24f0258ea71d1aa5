"""A 3 × 3 convolution as three kernels: transform tiles of the input, multiply matrices, and transform back.

That takes 2.25 or 4 times fewer multiplications. With F(2, 3) and a doubled filter matrix every step is in whole
numbers and gives four times the sum, so quantised layers gain too and stay exact.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nnkiln.backends.llvm.builder import Builder, Value, element_of
from nnkiln.backends.llvm.evaluator import Evaluator
from nnkiln.backends.llvm.function import KernelCode, KernelFunction
from nnkiln.backends.llvm.isa.base import Isa
from nnkiln.backends.llvm.kernels.epilogue import Epilogue, channel_order, split_bias, strips_of
from nnkiln.backends.llvm.kernels.operands import centred_weights, dot_for, weight_bounds
from nnkiln.backends.llvm.kernels.tiling import choose_tiling, input_offset
from nnkiln.backends.llvm.kernels.winograd_math import F2, F4, Transform
from nnkiln.backends.llvm.memory import ALIGNMENT
from nnkiln.compiler.ir import (
    Buffer,
    Contraction,
    Expr,
    Kernel,
    Type,
    View,
    const,
    loop_index,
    minimum,
    select,
    variable,
)
from nnkiln.compiler.ir.kernels import fields_of
from nnkiln.compiler.ir.rewrite import loads
from nnkiln.graph import Array, DType, Shape

_FEWEST_CHANNELS = 12  # below this the transforms cost more than they save
_MEMORY_BYTES_PER_CYCLE = 5  # transformed weights are larger, and large ones come from main memory
_CACHED_WEIGHT_BYTES = 1 << 20


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage(Contraction):
    transform: Transform
    planes: View  # [position in a tile, 1, tile, channel]

    @property
    def tiles(self) -> Shape:
        return _tiles(self, self.transform)


@dataclass(frozen=True, eq=False, kw_only=True)
class InputStage(Stage):
    @property
    def multiply_adds(self) -> int:
        return 0

    def reads(self) -> list[Buffer]:
        return [self.input.buffer]

    def writes(self) -> list[Buffer]:
        return [self.planes.buffer]


@dataclass(frozen=True, eq=False, kw_only=True)
class OutputStage(Stage):
    order: Array

    @property
    def multiply_adds(self) -> int:
        return 0

    def reads(self) -> list[Buffer]:
        return [self.planes.buffer, *(node.attr for node in loads(self.value))]


def _tiles(kernel: Contraction, transform: Transform) -> Shape:
    batch, height, width = kernel.output.shape[:3]
    return batch, -(-height // transform.outputs), -(-width // transform.outputs)


def with_winograd(kernel: Kernel, isa: Isa) -> list[Kernel]:
    transform = _best_transform(kernel, isa) if isinstance(kernel, Contraction) else None
    if transform is None or not isinstance(kernel, Contraction):
        return [kernel]
    is_float, tiles = kernel.accumulator.type.is_float, math.prod(_tiles(kernel, transform))
    order = channel_order(kernel.output.shape[3], _strip_channels(kernel, isa), isa, in_pack_order=True)
    matrix = transform.filter_matrix() * (1 if is_float else 2)
    by_tap = centred_weights(kernel, channel_axis=1)[0, order].transpose(1, 2, 0, 3).reshape(9, -1)
    weights = (np.kron(matrix, matrix).astype(np.float32) @ by_tap.astype(np.float32)).astype(
        kernel.input.dtype.numpy, copy=False
    )
    inputs = _planes(kernel.input.dtype, transform, tiles, kernel.depth)
    products = _planes(DType.of(kernel.accumulator.type.numpy), transform, tiles, order.size)
    total = variable(kernel.accumulator.type)
    multiply = Contraction(
        output=products,
        indices=tuple(map(loop_index, products.shape)),
        value=total,
        origins=kernel.origins,
        input=inputs,
        weights=View.constant(weights.reshape(transform.size**2, order.size, 1, 1, kernel.depth)),
        accumulator=total,
        weight_zero_points=np.zeros(1, np.int64),
    )
    return [
        InputStage(**fields_of(kernel, Contraction), transform=transform, planes=inputs),
        multiply,
        OutputStage(**fields_of(kernel, Contraction), transform=transform, planes=products, order=order),
    ]


def _strip_channels(kernel: Contraction, isa: Isa) -> int:
    return isa.lanes * (1 if kernel.accumulator.type.is_float else 2)


def _planes(dtype: DType, transform: Transform, tiles: int, channels: int) -> View:
    line = ALIGNMENT // dtype.numpy.itemsize
    pitch = (-(-tiles * channels // line) | 1) * line  # an odd number of lines, so the planes spread over the cache
    buffer = Buffer(dtype, transform.size**2 * pitch, slack_bytes=ALIGNMENT)
    return View(buffer, (transform.size**2, 1, tiles, channels), (pitch, 0, channels, 1))


def _best_transform(kernel: Contraction, isa: Isa) -> Transform | None:
    window, (_, height, width, channels), dot = kernel.window, kernel.output.shape, dot_for(kernel, isa)
    is_plain = kernel.taps == (3, 3) and window.stride == window.dilation == (1, 1) and kernel.groups == 1
    if not is_plain or kernel.weights.value is None or kernel.weights.shape[0] > 1 or dot is isa.byte_dot:
        return None
    if min(channels, kernel.depth) < _FEWEST_CHANNELS or not (dot.input.is_float or _stays_exact(kernel)):
        return None
    element_bytes, vectors = dot.input.numpy.itemsize, (kernel.depth + channels) / isa.lanes

    def with_fetching(cycles: float, positions: int) -> float:
        weight_bytes = positions * kernel.depth * channels * element_bytes
        fetching = weight_bytes / _MEMORY_BYTES_PER_CYCLE if weight_bytes > _CACHED_WEIGHT_BYTES else 0
        return max(cycles, fetching) + min(cycles, fetching) / 3

    def cycles_of(transform: Transform) -> float:
        points = math.prod(_tiles(kernel, transform)) * transform.size**2
        products = -(-channels // isa.lanes) * (kernel.depth / dot.depth + 4) * 0.55
        return with_fetching(points * products, transform.size**2) + points * vectors * 2

    fitting = [each for each in ((F2, F4) if dot.input.is_float else (F2,)) if min(height, width) >= each.outputs]
    best = min(fitting, key=cycles_of, default=None)
    return best if best and cycles_of(best) < 0.9 * with_fetching(choose_tiling(kernel, isa, dot).cycles, 9) else None


def _stays_exact(kernel: Contraction) -> bool:
    """Transformed inputs and weights fit int16, and four times the sum int32. Sums on the way may wrap."""
    largest = (4 * max(map(abs, kernel.input.buffer.bounds)), 9 * max(map(abs, weight_bounds(kernel))))
    fits = kernel.accumulator.type is Type.I32 and kernel.accumulator.within(-(1 << 29), (1 << 29) - 1)
    return fits and not kernel.input_zero_point and max(largest) <= DType.INT16.limits[1]


def _combine(b: Builder, terms: Sequence[tuple[float, Value]]) -> Value:
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    prefix = "f" if total.is_float else ""
    if factor != 1:
        total = b.binary(prefix + "mul", total, factor)
    for factor, value in rest:
        if abs(factor) == 1:
            total = b.binary(prefix + ("add" if factor > 0 else "sub"), total, value)
        else:
            total = b.intrinsic("fmuladd", value, factor, total)
    return total


def _emit_tiles(
    kernel: Stage, function: KernelFunction, emit: Callable[[Evaluator, tuple[Expr, ...], Expr], None]
) -> KernelCode:
    """Calls `emit` with each tile's first pixel and its number."""
    b, (batch, rows, columns), step = function.b, kernel.tiles, kernel.transform.outputs
    height, width = kernel.output.shape[1:3]
    # The last tile overlaps its neighbour, and rounds differently. One item takes both, so that the same one wins.
    items = rows - bool(height % step)
    item, row, column = loop_index(batch * items), loop_index(rows), loop_index(columns)
    corner = (item // items, minimum(row * step, height - step), minimum(column * step, width - step))

    def emit_item(counter: Value) -> None:
        scope, first = Evaluator(function).scope({item: counter}), item % items

        def emit_row(at: Value) -> None:
            inner, number = scope.scope({row: at}), (corner[0] * rows + row) * columns + column
            b.for_each(0, columns, lambda at: emit(inner.scope({column: at}), corner, number))

        b.for_each(scope.index(first), scope.index(select(first.equals(items - 1), rows, first + 1)), emit_row)

    b.for_each(function.begin, function.end, emit_item)
    name = f"winograd_{'input' if isinstance(kernel, InputStage) else 'output'}_{step}x{step}"
    return function.finish(name, item.extent, 2 * kernel.planes.size / function.isa.lanes)


def generate_input_stage(kernel: InputStage, isa: Isa) -> KernelCode:
    function, size, planes = KernelFunction(isa), kernel.transform.size, kernel.planes
    b, strides, element = function.b, kernel.input.strides, element_of(planes.dtype.numpy)
    lanes = min(_strip_channels(kernel, isa), 1 << kernel.depth.bit_length() - 1)
    vector, transform = loop_index(-(-kernel.depth // lanes)), partial(kernel.transform.data, partial(_combine, b))
    channel = minimum(vector * lanes, kernel.depth - lanes)

    def emit_vector(scope: Evaluator, corner: tuple[Expr, ...], number: Expr) -> None:
        source = scope.address(kernel.input.buffer, input_offset(kernel, corner) + channel)
        target = scope.address(planes.buffer, planes.offset_of((0, 0, number, channel)))
        rows = [
            transform(
                [
                    b.load(b.advance(source, y * strides[1] + x * strides[2], element), element, lanes)
                    for x in range(size)
                ]
            )
            for y in range(size)
        ]
        for x, column in enumerate(zip(*rows, strict=True)):
            for y, value in enumerate(transform(column)):
                b.store(b.advance(target, (y * size + x) * planes.strides[0], element), value)

    def emit_tile(scope: Evaluator, corner: tuple[Expr, ...], number: Expr) -> None:
        b.for_each(0, vector.extent, lambda at: emit_vector(scope.scope({vector: at}), corner, number))

    return _emit_tiles(kernel, function, emit_tile)


def generate_output_stage(kernel: OutputStage, isa: Isa) -> KernelCode:
    kernel, biases = split_bias(kernel)
    function, size, planes = KernelFunction(isa), kernel.transform.size, kernel.planes
    b, element, width = function.b, element_of(planes.dtype.numpy), _strip_channels(kernel, isa)
    epilogue, transform = Epilogue(kernel, isa, kernel.order), partial(kernel.transform.result, partial(_combine, b))
    ordered_biases = Buffer.constant(biases[kernel.order])

    def register_sums(scope: Evaluator, number: Expr, lane: Expr) -> list[Value]:
        source = scope.address(planes.buffer, planes.offset_of((0, 0, number, lane)))
        addresses = (b.advance(source, position * planes.strides[0], element) for position in range(size * size))
        rows = [transform([b.load(next(addresses), element, isa.lanes) for _ in range(size)]) for _ in range(size)]
        sums = [value for column in zip(*rows, strict=True) for value in transform(column)]
        bias = b.load(scope.address(ordered_biases, lane), element, isa.lanes)
        return [
            _combine(b, [(1, total if total.is_float else b.binary("ashr", total, 2)), (1, bias)]) for total in sums
        ]

    def emit_strip(scope: Evaluator, corner: tuple[Expr, ...], number: Expr, first: Expr, channels: int) -> None:
        strips, steps = strips_of(channels, isa, in_pack_order=True), range(kernel.transform.outputs)
        registers = [register_sums(scope, number, first + lane) for lane in range(0, channels, isa.lanes)]
        pixels = [(corner[0], corner[1] + y, corner[2] + x) for x in steps for y in steps]
        epilogue.emit(scope, pixels, list(zip(*registers, strict=True)), strips, first, first)

    def emit_tile(scope: Evaluator, corner: tuple[Expr, ...], number: Expr) -> None:
        whole, rest = divmod(kernel.output.shape[3], width)
        if whole:
            strip = loop_index(whole)
            b.for_each(0, whole, lambda at: emit_strip(scope.scope({strip: at}), corner, number, strip * width, width))
        if rest:
            emit_strip(scope, corner, number, const(whole * width), rest)

    return _emit_tiles(kernel, function, emit_tile)
