"""A float 3 × 3 convolution as three launches: transform tiles of the input, multiply 16 matrices, transform back.

F(2, 3) takes 2.25 times fewer multiplications. Unlike larger transforms it mixes no pixel into an output whose window
does not hold it, so an outlier does no harm. A tile whose sums are not finite is computed directly, since the
transforms would turn an infinity into NaN.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.kernels.indices import Indices
from nnkiln.backends.opencl.kernels.operands import by_column
from nnkiln.backends.opencl.kernels.tile_costs import copy_cycles
from nnkiln.backends.opencl.kernels.tiles import STEP, Problem
from nnkiln.backends.opencl.kernels.tiling import least_cycles
from nnkiln.backends.opencl.writer import KernelCode, KernelWriter
from nnkiln.compiler.ir import Buffer, Contraction, Expr, Map, Op, Type, View, unravel
from nnkiln.compiler.ir.kernels import Schedule
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.compiler.schedule.winograd import FLOAT_TRANSFORMS, products_of
from nnkiln.graph import DType, Shape
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import common_factor, is_one, is_symbolic, same

_TRANSFORM = FLOAT_TRANSFORMS[0]
_SIDE, _OUTPUTS = _TRANSFORM.size, _TRANSFORM.outputs
_GROUP_ITEMS = 128
_MOST_PLANE_BYTES = 128 << 20  # they are four times the tensors, and must not cost a model its room on the device
_WORTHWHILE = 0.9  # of the direct time


@frozen(eq=False)
class Transforming(Schedule):
    """Makes a convolution do just its first or its last step."""

    planes: View  # [position in a tile, 1, tile, channel]
    is_first: bool

    def reads(self, kernel: Contraction) -> list[Buffer]:
        return [kernel.input.buffer] if self.is_first else [self.planes.buffer, *kernel.factors, *kernel.loaded]

    def writes(self, kernel: Map) -> list[Buffer]:
        return [self.planes.buffer if self.is_first else kernel.output.buffer]

    def multiply_adds(self, defined: int) -> int:
        return 0


def pays(kernel: Contraction, direct: Problem, device: Device) -> bool:
    is_plain = same(
        (*kernel.taps, *kernel.window.stride, *kernel.window.dilation, kernel.groups), (3, 3, 1, 1, 1, 1, 1)
    )
    is_float = kernel.input.dtype is kernel.weights.dtype is DType.FLOAT32 and not kernel.schedule
    if not (is_plain and is_float and device.is_gpu and kernel.weights.is_constant and is_one(kernel.weights.shape[0])):
        return False
    if common_factor(STEP, kernel.depth) != STEP or direct.columns % STEP:
        return False
    tiles = math.prod(_tiles(kernel))
    if is_symbolic(tiles) or 4 * _SIDE**2 * tiles * (kernel.depth + direct.columns) > _MOST_PLANE_BYTES:
        return False
    products = replace(direct, layers=_SIDE**2, rows=tiles, steps=kernel.depth // STEP, has_window=False, epilogue=1)
    transforms = (4 * channels * (direct.rows + _SIDE**2 * tiles) for channels in (kernel.depth, direct.columns))
    cycles = least_cycles(products, device) + sum(copy_cycles(nbytes, device) for nbytes in transforms)
    if cycles >= _WORTHWHILE * least_cycles(direct, device):
        return False
    weights = kernel.weights.value  # last, as it may have to unpack them
    assert weights is not None
    return bool(np.isfinite(weights).all())


def in_steps(kernel: Contraction) -> list[Contraction]:
    tiles, channels, weights = math.prod(_tiles(kernel)), kernel.output.shape[3], kernel.weights.value
    assert weights is not None
    shapes = ((_SIDE**2, 1, tiles, depth) for depth in (kernel.depth, channels))
    inputs, products = (View.dense(Buffer(DType.FLOAT32, math.prod(shape)), shape) for shape in shapes)
    both_ways = np.kron(*[_TRANSFORM.filter_matrix()] * 2).astype(np.float32)
    transformed = (both_ways @ weights[0].transpose(1, 2, 3, 0).reshape(9, -1)).reshape(
        -1, 1, 1, kernel.depth, channels
    )
    multiply = products_of(kernel, inputs, View.constant(transformed).transposed((0, 4, 1, 2, 3)), products)
    first, last = Transforming(inputs, is_first=True), Transforming(products, is_first=False)
    plain = by_column(weights).sliced(2, 0, 9 * kernel.depth).reshaped(weights.shape)  # as a general program has them
    assert plain
    return [replace(kernel, schedule=first), multiply, replace(kernel, weights=plain, schedule=last)]


def generate_transform(kernel: Contraction, step: Transforming, writer: KernelWriter) -> KernelCode:
    """A work-item takes four channels of a tile."""
    at, items = Indices(writer), min(_GROUP_ITEMS, writer.device.group_items)
    grid = step.planes.shape[2], step.planes.shape[3] // STEP
    groups = (math.prod(grid) + items - 1) // items
    place = writer.work_item("get_global_id", groups * items)
    with writer.when(at.below(place, math.prod(grid))):
        work = _Item(kernel, step.planes, at, *at.unravel(place, grid))
        (work.transform_input if step.is_first else work.transform_output)()
    return writer.finish(f"winograd_{'input' if step.is_first else 'output'}", groups, items)


def _tiles(kernel: Contraction) -> Shape:
    batch, height, width = kernel.output.shape[:3]
    return batch, (height + _OUTPUTS - 1) // _OUTPUTS, (width + _OUTPUTS - 1) // _OUTPUTS


class _Item:
    def __init__(self, kernel: Contraction, planes: View, at: Indices, tile: Expr, vector: Expr) -> None:
        self.kernel, self.planes, self.at, self.writer = kernel, planes, at, at.writer
        self.tile, self.channels = tile, [vector * STEP + n for n in range(STEP)]
        self.image, *self.corner = at.unravel(tile, _tiles(kernel))
        self.values = self.writer.private_array(Type.F32, (_SIDE, _SIDE, STEP))

    def transform_input(self) -> None:
        kernel, at, writer = self.kernel, self.at, self.writer

        def pixel(y: Expr, x: Expr) -> list[Expr]:
            place = [at.window(kernel, axis, self.corner[axis] * _OUTPUTS, tap) for axis, tap in enumerate((y, x))]
            return [kernel.input.get((self.image, *place, channel)) for channel in self.channels]

        self._transform(pixel, _TRANSFORM.data)
        with writer.unrolled(_SIDE) as y, writer.unrolled(_SIDE) as x:
            offsets = [self.planes.offset_of((y * _SIDE + x, 0, self.tile, channel)) for channel in self.channels]
            self.writer.store_all(self.planes.buffer, [(offsets[n], self.values[y, x, n]) for n in range(STEP)])

    def transform_output(self) -> None:
        kernel, at, writer = self.kernel, self.at, self.writer
        self._transform(
            lambda y, x: [self.planes[y * _SIDE + x, 0, self.tile, c] for c in self.channels], _TRANSFORM.result
        )
        results = [self.values[place] for place in np.ndindex(_OUTPUTS, _OUTPUTS, STEP)]
        is_finite = abs(sum(results[1:], start=results[0])) < math.inf
        with (
            writer.when(is_finite),
            writer.unrolled(_OUTPUTS) as y,
            writer.unrolled(_OUTPUTS) as x,
            self._on_image(y, x) as pixel,
        ):
            values = [substitute(kernel.value, {kernel.accumulator: self.values[y, x, n]}) for n in range(STEP)]
            self._store(pixel, self.channels, values)
        with writer.when(~is_finite), at.loop(_OUTPUTS**2 * STEP) as number:
            y, x, n = unravel(number, (_OUTPUTS, _OUTPUTS, STEP))
            with self._on_image(y, x) as pixel:
                self._store(pixel, [self.channels[0] + n], [self._directly(pixel, self.channels[0] + n)])

    def _transform(self, source: Callable[[Expr, Expr], Sequence[Expr]], transform: Callable[..., list[Expr]]) -> None:
        """Along the rows, and then the columns."""
        writer, values, store = self.writer, self.values, partial(self.writer.store_all, self.values.buffer)
        with writer.unrolled(_SIDE) as y, writer.unrolled(_SIDE) as x:
            store([(values.offset_of((y, x, n)), value) for n, value in enumerate(source(y, x))])
        for lines in (values, values.transposed((1, 0, 2))):
            with writer.unrolled(_SIDE) as line, writer.unrolled(STEP) as n:
                results = transform(_combined, [lines[line, along, n] for along in range(_SIDE)])
                store([(lines.offset_of((line, along, n)), value) for along, value in enumerate(results)])

    def _directly(self, pixel: Sequence[Expr], channel: Expr) -> Expr:
        kernel, at, writer = self.kernel, self.at, self.writer
        total = writer.variable(Type.F32, "0")
        with at.loop(3) as tap_y, at.loop(3) as tap_x, at.loop(kernel.depth) as depth:
            y, x = (at.window(kernel, axis, pixel[1 + axis], tap) for axis, tap in enumerate((tap_y, tap_x)))
            weight = kernel.weights[0, channel, tap_y, tap_x, depth]
            writer.accumulate(writer.value(total), Op.ADD, kernel.input.get((self.image, y, x, depth)) * weight)
        return substitute(kernel.value, {kernel.accumulator: total})

    @contextmanager
    def _on_image(self, y: Expr, x: Expr) -> Iterator[Sequence[Expr]]:
        at, (height, width) = self.at, self.kernel.output.shape[1:3]
        row, column = at.sum(y, (self.corner[0], _OUTPUTS)), at.sum(x, (self.corner[1], _OUTPUTS))
        with self.writer.when(at.below(row, height) & at.below(column, width)):
            yield self.image, at.clamped(row, height - 1), at.clamped(column, width - 1)

    def _store(self, pixel: Sequence[Expr], channels: Sequence[Expr], values: Sequence[Expr]) -> None:
        output, elements = self.kernel.output, []
        for channel, value in zip(channels, values, strict=True):
            indices = dict(zip(self.kernel.indices, (*pixel, channel), strict=True))
            elements.append((output.offset_of((*pixel, channel)), substitute(value, indices)))
        self.writer.store_all(output.buffer, elements)


def _combined(terms: Sequence[tuple[float, Expr]]) -> Expr:
    first, *others = (value * factor for factor, value in terms)
    return sum(others, start=first)
