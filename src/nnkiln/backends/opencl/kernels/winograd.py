"""A float 3 × 3 convolution as three launches: transform tiles of the input, multiply 16 matrices, transform back.

F(2, 3) takes 2.25 times fewer multiplications. Unlike larger transforms it mixes no pixel into an output whose window
does not hold it, so it needs no guard against outliers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.kernels.indices import Indices
from nnkiln.backends.opencl.kernels.tile_costs import copy_cycles
from nnkiln.backends.opencl.kernels.tiles import STEP, Problem
from nnkiln.backends.opencl.kernels.tiling import least_cycles
from nnkiln.backends.opencl.writer import KernelCode, KernelWriter
from nnkiln.compiler.ir import Buffer, Contraction, Expr, Map, Type, View, loop_index, variable
from nnkiln.compiler.ir.kernels import Schedule
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.compiler.schedule.winograd import FLOAT_TRANSFORMS
from nnkiln.graph import DType, Shape
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import common_factor, is_one, same, typical

_TRANSFORM = FLOAT_TRANSFORMS[0]
_SIDE, _OUTPUTS = _TRANSFORM.size, _TRANSFORM.outputs
_GROUP_ITEMS = 128
_WORTHWHILE = 0.9  # of the direct time


@frozen(eq=False)
class Transforming(Schedule):
    """Makes a convolution do just its first or its last step."""

    planes: View  # [position in a tile, 1, tile, channel]
    is_first: bool

    def reads(self, kernel: Contraction) -> list[Buffer]:
        return [kernel.input.buffer] if self.is_first else [self.planes.buffer, *kernel.loaded]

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
    tiles = typical(math.prod(_tiles(kernel)))
    products = replace(direct, layers=_SIDE**2, rows=tiles, steps=kernel.depth // STEP, has_window=False, epilogue=1)
    transforms = (4 * channels * (direct.rows + _SIDE**2 * tiles) for channels in (kernel.depth, direct.columns))
    cycles = least_cycles(products, device) + sum(copy_cycles(nbytes, device) for nbytes in transforms)
    weights = kernel.weights.value
    assert weights is not None
    return cycles < _WORTHWHILE * least_cycles(direct, device) and bool(np.isfinite(weights).all())


def in_steps(kernel: Contraction) -> list[Contraction]:
    tiles, channels, weights = math.prod(_tiles(kernel)), kernel.output.shape[3], kernel.weights.value
    assert weights is not None
    shapes = ((_SIDE**2, 1, tiles, depth) for depth in (kernel.depth, channels))
    inputs, products = (View.dense(Buffer(DType.FLOAT32, math.prod(shape)), shape) for shape in shapes)
    both_ways = np.kron(*[_TRANSFORM.filter_matrix()] * 2).astype(np.float32)
    transformed = (both_ways @ weights[0].transpose(1, 2, 3, 0).reshape(9, -1)).reshape(
        -1, 1, 1, kernel.depth, channels
    )
    total = variable(kernel.accumulator.type)
    multiply = Contraction(
        output=products,
        indices=tuple(map(loop_index, products.shape)),
        value=total,
        origins=kernel.origins,
        input=inputs,
        weights=View.constant(transformed).transposed((0, 4, 1, 2, 3)),
        accumulator=total,
        weight_zero_points=np.zeros(1, np.int64),
    )
    first, last = Transforming(inputs, is_first=True), Transforming(products, is_first=False)
    return [replace(kernel, schedule=first), multiply, replace(kernel, schedule=last)]


def generate_transform(kernel: Contraction, step: Transforming, writer: KernelWriter) -> KernelCode:
    """A work-item takes four channels of a tile."""
    at, planes, items = Indices(writer), step.planes, min(_GROUP_ITEMS, writer.device.group_items)
    grid = planes.shape[2], planes.shape[3] // STEP
    groups = (math.prod(grid) + items - 1) // items
    place = writer.work_item("get_global_id", groups * items)
    with writer.when(at.below(place, math.prod(grid))):
        tile, vector = at.unravel(place, grid)
        channels, corner = [vector * STEP + n for n in range(STEP)], at.unravel(tile, _tiles(kernel))
        if step.is_first:
            with _transformed(at, _TRANSFORM.data, lambda y, x: _pixels(at, kernel, corner, y, x, channels)) as results:
                y, x, values = results
                offsets = [planes.offset_of((y * _SIDE + x, 0, tile, channel)) for channel in channels]
                writer.store_all(planes.buffer, list(zip(offsets, values, strict=True)))
        else:
            with _transformed(
                at, _TRANSFORM.result, lambda y, x: [planes[y * _SIDE + x, 0, tile, c] for c in channels]
            ) as results:
                _finish(at, kernel, corner, channels, *results)
    return writer.finish(f"winograd_{'input' if step.is_first else 'output'}", groups, items)


def _tiles(kernel: Contraction) -> Shape:
    batch, height, width = kernel.output.shape[:3]
    return batch, (height + _OUTPUTS - 1) // _OUTPUTS, (width + _OUTPUTS - 1) // _OUTPUTS


def _pixels(
    at: Indices, kernel: Contraction, corner: Sequence[Expr], y: Expr, x: Expr, channels: Sequence[Expr]
) -> list[Expr]:
    row, column = (at.window(kernel, axis, corner[1 + axis] * _OUTPUTS, tap) for axis, tap in enumerate((y, x)))
    return [kernel.input.get((corner[0], row, column, channel)) for channel in channels]


@contextmanager
def _transformed(
    at: Indices, transform: Callable[..., list[Expr]], source: Callable[[Expr, Expr], Sequence[Expr]]
) -> Iterator[tuple[Expr, Expr, list[Expr]]]:
    """Each position of a tile whose rows and then columns have been transformed, with its four channels."""
    writer = at.writer
    tile = writer.private_array(Type.F32, (_SIDE, _SIDE, STEP))
    with at.unrolled(_SIDE) as y, at.unrolled(_SIDE) as x:
        writer.store_all(tile.buffer, [(tile.offset_of((y, x, n)), value) for n, value in enumerate(source(y, x))])
    for lines in (tile, tile.transposed((1, 0, 2))):
        with at.unrolled(_SIDE) as line, at.unrolled(STEP) as n:
            results = transform(_combined, [lines[line, along, n] for along in range(_SIDE)])
            writer.store_all(tile.buffer, [(lines.offset_of((line, k, n)), value) for k, value in enumerate(results)])
    with at.unrolled(len(results)) as y, at.unrolled(len(results)) as x:
        yield y, x, [tile[y, x, n] for n in range(STEP)]


def _combined(terms: Sequence[tuple[float, Expr]]) -> Expr:
    first, *others = (value * factor for factor, value in terms)
    return sum(others, start=first)


def _finish(
    at: Indices,
    kernel: Contraction,
    corner: Sequence[Expr],
    channels: Sequence[Expr],
    y: Expr,
    x: Expr,
    totals: Sequence[Expr],
) -> None:
    (height, width), elements = kernel.output.shape[1:3], []
    row, column = at.sum(y, (corner[1], _OUTPUTS)), at.sum(x, (corner[2], _OUTPUTS))
    with at.writer.when(at.below(row, height) & at.below(column, width)):
        pixel = corner[0], at.clamped(row, height - 1), at.clamped(column, width - 1)
        for channel, total in zip(channels, totals, strict=True):
            known = {kernel.accumulator: total, **dict(zip(kernel.indices, (*pixel, channel), strict=True))}
            elements.append((kernel.output.offset_of((*pixel, channel)), substitute(kernel.value, known)))
        at.writer.store_all(kernel.output.buffer, elements)
