"""A 3 × 3 convolution as three kernels: transform tiles of the input, multiply matrices, and transform back.

That takes 2.25 or 4 times fewer multiplications. Quantised layers gain too, and stay exact. Float ones have a guard
against outliers (`winograd_guard.py`).
"""

import math
from dataclasses import replace

import numpy as np

from nnkiln.backends.cpu.kernels.epilogue import channel_order
from nnkiln.backends.cpu.kernels.operands import dot_for, suits_winograd
from nnkiln.backends.cpu.kernels.packing import pack
from nnkiln.backends.cpu.kernels.tiling import Costs, choose_tiling
from nnkiln.backends.cpu.kernels.winograd_guard import MIDDLE_PIXELS, Guard
from nnkiln.backends.cpu.memory import ALIGNMENT
from nnkiln.cache.weights import packed
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import (
    Buffer,
    Contraction,
    Kernel,
    Map,
    Role,
    Type,
    View,
    clamp,
    loop_index,
)
from nnkiln.compiler.ir.kernels import Schedule
from nnkiln.compiler.schedule.chains import Chain, Span, is_balanced
from nnkiln.compiler.schedule.winograd import FLOAT_TRANSFORMS, WHOLE_TRANSFORMS, Transform, products_of
from nnkiln.compiler.zero_points import centred_weights, split_bias, weight_bounds
from nnkiln.graph import Array, DType, Shape
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import is_symbolic, larger, largest, typical

_MEMORY_BYTES_PER_CYCLE = 5  # transformed weights are larger, and large ones come from main memory
_CACHED_WEIGHT_BYTES = 1 << 20
_BLOCK_BYTES = 256 << 10
_TRANSFORMED_AT_ONCE = 512  # filters: they stay in the cache, and BLAS starts no threads for them
_FEWEST_TILES = 24
_FEWEST_TILES_IN_A_BAND = 8


@frozen(eq=False, kw_only=True)
class Transforming(Schedule):
    """Makes a convolution do just its first or its last step. Its items are rows of tiles.

    An image's last row overlaps its neighbour and rounds differently, so one item takes both, and the same one wins.
    """

    transform: Transform
    planes: View  # [position in a tile, 1, tile, channel]
    block_rows: int  # of tiles that the planes hold, counted from an image's bottom; 0 if they hold the whole batch
    guard: Guard | None  # for floats

    def multiply_adds(self, defined: int) -> int:
        return 0


class InputTransform(Transforming):
    def reads(self, kernel: Contraction) -> list[Buffer]:
        return [kernel.input.buffer]

    def writes(self, kernel: Map) -> list[Buffer]:
        return [self.planes.buffer, *([self.guard.margins.buffer] if self.guard else [])]


@frozen(eq=False, kw_only=True)
class OutputTransform(Transforming):
    order: Array

    def reads(self, kernel: Contraction) -> list[Buffer]:
        guarded = [self.guard.margins.buffer, kernel.input.buffer] if self.guard else []
        return [self.planes.buffer, *guarded, *kernel.loaded]


def tiles_of(kernel: Contraction, transform: Transform) -> Shape:
    batch, height, width = kernel.output.shape[:3]
    return batch, -(-height // transform.outputs), -(-width // transform.outputs)


def with_winograd(kernel: Contraction, isa: Isa, threads: int) -> list[Kernel] | None:
    """The kernels, with packed weights, that do the same in less time; None if there are none."""
    transform = _best_transform(kernel, isa)
    if transform is None:
        return None
    order = channel_order(kernel.output.shape[3], strip_channels(kernel, isa), isa, in_pack_order=True)
    weights = _transformed_weights(kernel, transform, order)
    sum_type, (batch, rows, columns) = DType.of(kernel.accumulator.type.numpy), tiles_of(kernel, transform)
    row_bytes = transform.size**2 * columns * (kernel.depth * weights.itemsize + order.size * sum_type.numpy.itemsize)
    block_rows = _block_rows(kernel, transform, row_bytes, weights.nbytes, threads)
    tiles, role = (block_rows * columns, Role.SCRATCH) if block_rows else (batch * rows * columns, Role.TEMPORARY)
    inputs = _planes(kernel.input.dtype, transform, tiles, kernel.depth, role, 0)
    if sum_type.is_integer:
        reach = transform.data_gain * max(map(abs, kernel.input.buffer.bounds))
        inputs = replace(inputs, buffer=replace(inputs.buffer, promised_bounds=(-reach, reach)))
    products = _planes(sum_type, transform, tiles, order.size, role, inputs.buffer.nbytes if block_rows else 0)
    multiply = products_of(kernel, inputs, View.constant(weights), products)
    guard = _guard(kernel, order, isa, products, role) if sum_type.is_float else None
    first = InputTransform(transform=transform, planes=inputs, block_rows=block_rows, guard=guard)
    last = OutputTransform(transform=transform, planes=products, block_rows=block_rows, guard=guard, order=order)
    stages = replace(kernel, schedule=first), pack(multiply, isa)[0], replace(kernel, schedule=last)
    return [_in_blocks(stages, last)] if block_rows else list(stages)


def _in_blocks(stages: tuple[Contraction, Map, Contraction], last: OutputTransform) -> Map:
    """A few rows of tiles at a time, with the planes in the thread's scratch."""
    (batch, rows, _), held, step = tiles_of(stages[0], last.transform), last.block_rows, last.transform.outputs
    blocks, items = -(-rows // held), stages[0].output.shape[1] // step  # of each image
    piece = loop_index(batch * blocks)
    top = piece % blocks * held - -rows % held
    span = Span(batch, piece // blocks, items, clamp(top, 0, items), clamp(top + held, 0, items))
    return Chain(
        name=f"winograd_{step}x{step}",
        stages=stages,
        piece=piece,
        spans=(span, Span(), span),
        scratch_bytes=(last.guard.margins if last.guard else last.planes).buffer.nbytes,
        repeats=piece.extent,
    ).kernel()


def _guard(kernel: Contraction, order: Array, isa: Isa, products: View, role: Role) -> Guard:
    """In the scratch, its margins follow the products."""
    start, tiles = products.buffer.size if role is Role.SCRATCH else 0, products.shape[2]
    buffer = Buffer(DType.FLOAT32, start + tiles * MIDDLE_PIXELS, role)
    margins = View(buffer, (tiles, MIDDLE_PIXELS), (MIDDLE_PIXELS, 1), start)
    return Guard.of(centred_weights(kernel)[0], split_bias(kernel)[1], order, isa.lanes, margins)


def _transformed_weights(kernel: Contraction, transform: Transform, order: Array) -> Array:
    """G·g·Gᵀ of each filter. float32 holds the whole numbers of a quantised one exactly."""
    weights, matrix = centred_weights(kernel), transform.filter_matrix()
    both_ways = np.kron(matrix, matrix).astype(np.float32)

    def fill(transformed: Array) -> None:
        some = max(_TRANSFORMED_AT_ONCE // kernel.depth, 1)
        for first in range(0, order.size, some):
            by_tap = weights[0, order[first : first + some]].transpose(1, 2, 0, 3).reshape(9, -1)
            part = transformed[:, first : first + some]
            part[...] = (both_ways @ by_tap.astype(np.float32, copy=False)).reshape(part.shape)

    shape = transform.size**2, order.size, 1, 1, kernel.depth
    return packed(shape, kernel.input.dtype.numpy, fill, weights, "Winograd", order, transform)


def _block_rows(kernel: Contraction, transform: Transform, row_bytes: int, weight_bytes: int, threads: int) -> int:
    """Each block reads all the weights, so it has at least their size, and enough tiles to fill the registers."""
    batch, rows, columns = tiles_of(kernel, transform)
    fewest = largest([max(_BLOCK_BYTES, weight_bytes) // row_bytes, -(-_FEWEST_TILES // columns)], 2)
    if is_symbolic(batch, rows, columns):
        blocks = larger(rows // fewest, 1)
        return -(-rows // blocks) if typical(rows) >= threads * typical(fewest) else 0
    band = rows // threads if rows % threads == 0 and batch == 1 and threads > 1 else 0
    holds_an_item = band > bool(kernel.output.shape[1] % transform.outputs)  # the last may be two rows
    pays = band < fewest and band * columns >= _FEWEST_TILES_IN_A_BAND and weight_bytes < 2 * rows * row_bytes
    if holds_an_item and pays:
        return band  # each thread keeps its planes to itself
    if fewest > rows:
        return 0
    # The top block is multiplied in full, however few of its rows are real.
    block_rows = min(range(fewest, min(2 * fewest, rows) + 1), key=lambda count: -rows % count)
    blocks = batch * -(-rows // block_rows)
    return block_rows if blocks > 1 and is_balanced(blocks, threads) and -rows % block_rows * 16 <= rows else 0


def strip_channels(kernel: Contraction, isa: Isa) -> int:
    return isa.lanes * (1 if kernel.accumulator.type.is_float else 2)


def _planes(dtype: DType, transform: Transform, tiles: int, channels: int, role: Role, start_bytes: int) -> View:
    line, start = ALIGNMENT // dtype.numpy.itemsize, start_bytes // dtype.numpy.itemsize
    pitch = (
        -(-tiles * channels // line) // 2 * 2 + 1
    ) * line  # an odd number of lines, so the planes spread over the cache
    buffer = Buffer(dtype, start + transform.size**2 * pitch, role, slack_bytes=ALIGNMENT)
    return View(buffer, (transform.size**2, 1, tiles, channels), (pitch, 0, channels, 1), start)


def _best_transform(kernel: Contraction, isa: Isa) -> Transform | None:
    (_, height, width, channels), dot = kernel.output.shape, dot_for(kernel, isa)
    if dot.input.bits == 8 or not suits_winograd(kernel):
        return None
    element_bytes, vectors = dot.input.numpy.itemsize, (kernel.depth + channels) / isa.lanes

    def with_fetching(cycles: float, positions: int) -> float:
        weight_bytes = positions * kernel.depth * channels * element_bytes
        fetching = weight_bytes / _MEMORY_BYTES_PER_CYCLE if weight_bytes > _CACHED_WEIGHT_BYTES else 0
        return max(cycles, fetching) + min(cycles, fetching) / 3

    def cycles_of(transform: Transform) -> float:
        points = typical(math.prod(tiles_of(kernel, transform))) * transform.size**2
        products = -(-channels // isa.lanes) * (kernel.depth / dot.depth + 4) * 0.55
        return with_fetching(points * products, transform.size**2) + points * vectors * 2

    exact = FLOAT_TRANSFORMS if dot.input.is_float else [t for t in WHOLE_TRANSFORMS if _stays_exact(kernel, t)]
    direct = 0.9 * with_fetching(choose_tiling(kernel, isa, dot, Costs()).cycles, 9)
    faster = (each for each in sorted(exact, key=cycles_of) if cycles_of(each) < direct)
    return next((each for each in faster if height >= each.outputs and width >= each.outputs), None)


def _stays_exact(kernel: Contraction, transform: Transform) -> bool:
    """Transformed inputs and weights fit int16, and the sum the bits that the gain leaves. On the way it may wrap."""
    if kernel.accumulator.type is not Type.I32 or kernel.input_zero_point:
        return False
    inputs, weights = max(map(abs, kernel.input.buffer.bounds)), max(map(abs, weight_bounds(kernel)))
    largest, limit = max(transform.data_gain * inputs, transform.filter_gain * weights), 1 << 31 - transform.shift
    return kernel.accumulator.within(-limit, limit - 1) and largest <= DType.INT16.limits[1]
