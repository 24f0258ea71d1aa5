"""Filters with constant weights as register tiles: a few neighbouring pixels by a few channels, or vectors of them.

They are routines, so one definition serves every core and the C source. Inputs are multiplied as they are stored, and
padding reads as the zero point, whose share each sum starts without.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from nnkiln.backends.firmware.constants import Narrower
from nnkiln.backends.firmware.kernels.operands import channel_rows, with_narrow_sums
from nnkiln.backends.firmware.kernels.scalar import element_offset, loops, taps_inside, without_unread
from nnkiln.backends.firmware.rescaling import with_scalar_rescales
from nnkiln.backends.firmware.targets import Core, Multiply
from nnkiln.codegen.llvm.lanes import Lanes
from nnkiln.compiler.ir import (
    Buffer,
    Contraction,
    Depthwise,
    Expr,
    Filter,
    Op,
    Role,
    Routine,
    RoutineBuilder,
    Type,
    View,
    const,
    load,
    mul_add,
    per_channel,
    unravel,
    variable,
)
from nnkiln.compiler.ir.rewrite import substitute, walk
from nnkiln.compiler.ir.statements import Assign, Write
from nnkiln.compiler.zero_points import centred_weights, initial_sums, input_share, sum_type
from nnkiln.graph import Array, DType

_MOST_VECTORS = 8  # of sums: each pixel takes a scalar register too
_MOST_PATCH_BYTES = 4096
_MOST_PRODUCTS_IN_A_ROW = 50  # of a depthwise tile

Pixel = Sequence[Expr]


def has_tiles(kernel: Filter) -> bool:
    if not kernel.weights.is_constant or not kernel.input.size or sum_type(kernel) not in (Type.I32, Type.F32):
        return False
    if kernel.input.type is not sum_type(kernel) or kernel.input.dtype is DType.BOOL:
        return False
    if (
        kernel.input.type is Type.I32
        and not kernel.input.dtype.limits[0] <= kernel.input_zero_point <= kernel.input.dtype.limits[1]
    ):
        return False
    return not isinstance(kernel, Contraction) or (kernel.groups == 1 and kernel.weights.shape[0] == 1)


class Tiles:
    """Writes the routine. With `lanes`, a channel here stands for a vector of them."""

    def __init__(self, kernel: Filter, row: Expr | None, core: Core, narrow: Narrower) -> None:
        self.core, self._narrow, self.routine = core, narrow, RoutineBuilder()
        self.type, centred = sum_type(kernel), centred_weights(kernel)
        self.weights = channel_rows(kernel)  # [channel, tap and depth]
        self.shares = np.zeros(len(self.weights), np.int64)
        if self.type is Type.I32:
            self.shares = input_share(kernel, centred, kernel.input_zero_point).reshape(-1)
        kernel, starts = initial_sums(kernel, centred)
        self.kernel, self.starts = with_narrow_sums(kernel), starts.reshape(-1).astype(self.type.numpy)
        self._row = None if row is None else self.local(row, row.bounds, lanes=False)
        width = math.gcd(core.float_lanes if self.type.is_float else core.lanes, kernel.output.shape[3])
        self.lanes = Lanes.natural(width) if width >= 4 and self.suits_vectors() else None
        self.width = width if self.lanes else 1
        self.sums = core.float_sums if self.type.is_float else core.sums
        if self.lanes:
            self.sums = min(core.vector_sums * 4 // width, _MOST_VECTORS)
        self.pixels_at_once = 1
        self.inside = [float(taps_inside(kernel, axis).mean()) for axis in (0, 1)]  # the part of all taps

    def suits_vectors(self) -> bool:
        return not self._narrow.packed_bits(Buffer.constant(self.stored(self.weights)[0]))

    def emit(self) -> None:
        raise NotImplementedError

    def generate(self) -> Routine:
        self.emit()
        return Routine(body=without_unread(self.routine.body), origins=self.kernel.origins).rewritten(self._narrow)

    def local(self, value: Expr, bounds: tuple[int, int] | None = None, *, lanes: bool = True) -> Expr:
        """An expression is a vector if it depends on the lane, so a local that holds one poses as a load."""
        if lanes and self.lanes:
            holder = Buffer(DType.of(value.type.numpy), self.width, promised_bounds=bounds)
            local = load(holder, self.lanes.index)
        else:
            local = variable(value.type, bounds)
        self.assign(local, value)
        return local

    def assign(self, local: Expr, value: Expr) -> None:
        self.routine.body.append(Assign(local, value))

    def add_product(self, total: Expr, x: Expr, weight: Expr) -> None:
        self.assign(total, mul_add(x, weight, total) if self.type.is_float else total + x * weight)

    def lane(self, channel: Expr) -> Expr:
        return channel * self.width + self.lanes.index if self.lanes else channel

    def stored(self, weights: Array, *, unsigned: bool = False) -> tuple[Array, int]:
        """In bytes if they fit, and what has been added to each for that."""
        if weights.dtype.kind == "f":
            return weights, 0
        least, greatest = int(weights.min()), int(weights.max())
        if greatest - least > 255:
            return weights.astype(np.int32), 0
        if unsigned or least < -128 or greatest > 127:
            return (weights.astype(np.int32) - least).astype(np.uint8), -least
        return weights.astype(np.int8), 0

    def start(self, channel: Expr) -> Expr:
        return substitute(self._start, {self.kernel.indices[3]: self.lane(channel)})

    @cached_property
    def _start(self) -> Expr:
        return per_channel(self.starts, self.kernel.indices[3], self.type)

    @cached_property
    def _value(self) -> Expr:
        return with_scalar_rescales(self.kernel.value, Multiply.UPPER if self.lanes else self.core.multiply)

    def total(self, start: Expr) -> Expr:
        """A sum that is known not to wrap is signed in C, where compilers then leave its order alone."""
        return self.local(start, self._partial_bounds)

    @cached_property
    def _partial_bounds(self) -> tuple[int, int] | None:
        if self.type.is_float:
            return None
        largest = 2 * max(map(abs, self.kernel.input.dtype.limits)) * (int(np.abs(self.weights).max()) + 512)
        reach = int(np.abs(self.starts.astype(np.int64)).max()) + largest * self.weights.shape[1]
        return (-reach, reach) if reach < 1 << 30 else None

    def line_length(self, *, crosses_rows: bool) -> int:
        shape = self.kernel.output.shape
        return math.prod(shape[:3]) if crosses_rows and self._row is None else shape[2]

    def each_tile(self, pixels: int, body: Callable[[list[Pixel]], None], *, crosses_rows: bool = False) -> None:
        shape, line = self.kernel.output.shape, self.line_length(crosses_rows=crosses_rows)
        is_flat = line != shape[2]
        with loops(self.routine, (1, 1) if is_flat or self._row is not None else shape[:2]) as (batch, y):
            for first, count in self.steps(line, pixels):
                places = [first + at for at in range(count)]
                row = y if self._row is None else self._row
                body([unravel(x, shape[:3]) if is_flat else (batch, row, x) for x in places])

    def steps(self, extent: int, size: int) -> Iterator[tuple[Expr, int]]:
        """A loop over whole steps, and then what is left: the first index of each, and how many it has."""
        whole, rest = divmod(extent, size)
        if whole:
            with loops(self.routine, [whole]) as (step,):
                yield step * size, size
        if rest:
            yield const(whole * size), rest

    def store(self, pixels: Sequence[Pixel], channel: Expr, sums: Sequence[Expr]) -> None:
        """What depends on the channel alone is worked out once for all the pixels."""
        kernel, value = self.kernel, self._value
        own, place = {kernel.indices[3]}, {kernel.indices[3]: self.lane(channel)}
        for node in walk(value) if len(pixels) > 1 else ():
            for arg in node.args if node.op is not Op.LOAD and (node.variables - own or node.type.bits == 64) else ():
                if arg.args and arg.variables == own and arg not in place and arg.type.bits == 32:
                    place[arg] = self.local(substitute(arg, place), arg.bounds)
        for pixel, total in zip(pixels, sums, strict=True):
            at = place | dict(zip(kernel.indices, pixel, strict=False))
            at[kernel.accumulator] = self.local(total, kernel.accumulator.bounds)
            self.routine.body.append(Write(kernel.output.buffer, substitute(kernel.offset, at), substitute(value, at)))

    def corner(self, pixel: Pixel, axis: int) -> Expr:
        window = self.kernel.window
        return pixel[1 + axis] * window.stride[axis] - window.padding[axis]

    @contextmanager
    def when(self, condition: Expr, chance: float) -> Iterator[None]:
        outer, self.routine.body = self.routine.body, []
        yield
        inner, self.routine.body = self.routine.body, outer
        if condition is const(True):
            outer += inner
        elif condition is not const(False):
            with self.routine.when(condition, chance):
                self.routine.body += inner

    def is_inside(self, place: Expr, axis: int) -> Expr:
        return (place >= 0) & (place < self.kernel.input.shape[1 + axis])

    @property
    def padding(self) -> Expr:
        return const(0 if self.type.is_float else self.kernel.input_zero_point, self.type)


def _best_tile(line: int, most: int, cost: Callable[[int], float]) -> int:
    """`cost` is that of a tile of so many pixels. A shorter tile at the end costs flash too."""

    def total(pixels: int) -> float:
        whole, rest = divmod(line, pixels)
        return (whole * cost(pixels) + cost(rest)) * 1.04 if rest else whole * cost(pixels)

    return min(range(min(most, line), 0, -1), key=total)


class Convolution(Tiles):
    """Where windows reach off the image, the patch that a tile reads is gathered first."""

    def emit(self) -> None:
        kernel, source, window = self.kernel, self.kernel.input, self.kernel.window
        self._gathers = any(
            window.padding[a] > 0
            or (kernel.output.shape[1 + a] - 1) * window.stride[a] - window.padding[a] + kernel.span[a]
            > source.shape[1 + a]
            for a in (0, 1)
        )
        is_pointwise = kernel.taps == (1, 1) and source.shape[:3] == kernel.output.shape[:3] and not self._gathers
        crosses_rows = is_pointwise and window.stride == (1, 1) and not any(window.padding) and source.is_contiguous
        self._channels = kernel.output.shape[3] // self.width
        most = self.most_pixels()
        while most > 1 and self._gathers and self._patch_size(most) * source.buffer.element_bytes > _MOST_PATCH_BYTES:
            most -= 1
        self._pixels = _best_tile(self.line_length(crosses_rows=crosses_rows), most, self.cost)
        self.pixels_at_once = 1 if self._gathers else self._pixels
        if self._gathers:
            patch = Buffer(source.dtype, self._patch_size(self._pixels), name="scratch")
            self._patch = View.dense(patch, (1, kernel.taps[0], self._columns(self._pixels), kernel.depth))
        self.pack()
        self.each_tile(self._pixels, self._emit_tile, crosses_rows=crosses_rows)

    def most_pixels(self) -> int:
        return self.sums if self.lanes or self.type.is_float else self.core.most_pixels

    def _block(self, pixels: int) -> int:
        """The channels of a tile: all that the registers hold, or nearly as many if that leaves none over."""
        most = min(max(self.sums // pixels, 1), self._channels)
        return next((count for count in range(most, most * 2 // 3, -1) if self._channels % count == 0), most)

    def cost(self, pixels: int) -> float:
        channels = self._block(pixels)
        return (pixels + channels * (2 if self.lanes else 1) + 2 * pixels * channels + 1) / channels

    def _columns(self, pixels: int) -> int:
        return (pixels - 1) * self.kernel.window.stride[1] + self.kernel.span[1]

    def _patch_size(self, pixels: int) -> int:
        return self.kernel.taps[0] * self._columns(pixels) * self.kernel.depth

    def pack(self) -> None:
        kernel = self.kernel
        unsigned = self.core.loads_unsigned and self.type is Type.I32 and self._channels >= 8
        # With the columns innermost, neighbouring pixels share their loads, given the registers to hold them.
        shares = kernel.window.stride[1] < kernel.taps[1] <= 4 and kernel.window.dilation[1] == 1 and self._pixels > 1
        self._axes = (0, 2, 1) if shares and self.sums >= 16 else (0, 1, 2)
        ordered = self.weights.reshape(-1, *kernel.taps, kernel.depth).transpose(0, *(1 + axis for axis in self._axes))
        weights, self._surplus = self.stored(ordered.reshape(self.weights.shape), unsigned=unsigned)
        size = self._block(self._pixels) * self.width
        self._packed = Buffer.constant(
            np.concatenate([weights[at : at + size].T.ravel() for at in range(0, len(weights), size)])
        )

    def _emit_tile(self, pixels: list[Pixel]) -> None:
        source, dilation = self.kernel.input, self.kernel.window.dilation
        if self._gathers:
            self._gather(pixels)
            source, dilation = self._patch, (1, dilation[1])
            corners = [
                element_offset(source, (0, 0, at * self.kernel.window.stride[1], 0)) for at in range(len(pixels))
            ]
        else:
            corners = [element_offset(source, (at[0], self.corner(at, 0), self.corner(at, 1), 0)) for at in pixels]
        steps = (source.strides[1] * dilation[0], source.strides[2] * dilation[1], source.strides[3])
        self.multiply(pixels, source.buffer, corners, steps)

    def _gather(self, pixels: list[Pixel]) -> None:
        kernel, patch, chance = self.kernel, self._patch, math.prod(self.inside)
        with loops(self.routine, (kernel.taps[0], self._columns(len(pixels)))) as (tap, at):
            row, column = self.corner(pixels[0], 0) + tap * kernel.window.dilation[0], self.corner(pixels[0], 1) + at
            inside = self.is_inside(row, 0) & self.is_inside(column, 1)
            for condition in (inside, ~inside):
                with self.when(condition, chance if condition is inside else 1 - chance):
                    for first, count in self.steps(kernel.depth, min(kernel.depth, 8 if condition is inside else 4)):
                        for channel in (first + step for step in range(count)):
                            element = load(
                                kernel.input.buffer, element_offset(kernel.input, (pixels[0][0], row, column, channel))
                            )
                            self.routine.store(
                                patch, (0, tap, at, channel), element if condition is inside else self.padding
                            )

    def _each_product(self, steps: Sequence[int], unroll: int) -> Iterator[tuple[Expr, Expr]]:
        """The number of each product of a window, and how far from the window's corner its input lies."""
        runs: list[tuple[int, int]] = []
        for extent, step in (((*self.kernel.taps, self.kernel.depth)[axis], steps[axis]) for axis in self._axes):
            if runs and runs[-1][1] == extent * step:
                runs[-1] = runs[-1][0] * extent, step
            elif extent > 1:
                runs.append((extent, step))
        *outer, (length, stride) = runs or [(1, 0)]
        unroll = length if self._axes[2] == 1 else unroll
        unroll = next((count for count in range(unroll, unroll // 2, -1) if length % count == 0), unroll)
        with loops(self.routine, [extent for extent, _ in outer]) as indices:
            number, distance = const(0), const(0)
            for index, (extent, step) in zip(indices, outer, strict=True):
                number, distance = number * extent + index, distance + index * step
            for first, count in self.steps(length, unroll):
                for at in (first + step for step in range(count)):
                    yield number * length + at, distance + at * stride

    def multiply(self, pixels: list[Pixel], source: Buffer, corners: list[Expr], steps: Sequence[int]) -> None:
        depth, surpluses = self.weights.shape[1], [const(0, self.type)] * len(pixels)
        is_offset = bool(self._surplus) and self.type is Type.I32
        if is_offset:
            surpluses = [self.local(const(0), lanes=False) for _ in pixels]
            for _, distance in self._each_product(steps, 4):
                for total, corner in zip(surpluses, corners, strict=True):
                    self.assign(total, total + load(source, corner + distance))
            surpluses = [self.local(total * self._surplus, lanes=False) for total in surpluses]
        for first, count in self.steps(self._channels, self._block(self._pixels)):
            starts = [self.local(self.start(first + at)) for at in range(count)]
            sums = [[self.total(start - extra if is_offset else start) for extra in surpluses] for start in starts]
            unroll = 1 if self.lanes else max(self.core.unrolled_products // (count * len(pixels)), 1)
            for number, distance in self._each_product(steps, unroll):
                place = first * depth + number * count
                weights = [load(self._packed, self.lane(place + at)) for at in range(count)]
                if self._surplus and self.type.is_float:
                    weights = [weight - self._surplus for weight in weights]
                self._step([load(source, corner + distance) for corner in corners], weights, sums)
            for at, totals in enumerate(sums):
                self.store(pixels, first + at, totals)

    def _step(self, inputs: list[Expr], weights: list[Expr], sums: list[list[Expr]]) -> None:
        """The fewer of the two kinds of factor are held in registers, and the others pass through one."""
        weights = [weight.cast(self.type) for weight in weights]
        if len(inputs) > len(weights):
            held = [self.local(weight, weight.bounds) for weight in weights]
            for at, element in enumerate(inputs):
                x = self.local(element, element.bounds, lanes=False)
                for weight, totals in zip(held, sums, strict=True):
                    self.add_product(totals[at], x, weight)
            return
        held = [self.local(x, x.bounds, lanes=False) for x in inputs]
        for element, totals in zip(weights, sums, strict=True):
            weight = self.local(element, element.bounds)
            for x, total in zip(held, totals, strict=True):
                self.add_product(total, x, weight)


class Rectified(Convolution):
    """After a ReLU about half the inputs are zero. With every register for one pixel's channels, skipping them pays.

    Padding is skipped with them, so nothing is gathered.
    """

    @staticmethod
    def suits(kernel: Filter, core: Core) -> bool:
        source = kernel.input
        if not core.rectified_sums or source.type is not Type.I32 or source.buffer.role is Role.INPUT:
            return False
        has_vectors = math.gcd(core.lanes, kernel.output.shape[3]) >= 4
        is_wide = kernel.output.shape[3] >= 0.75 * core.rectified_sums
        is_deep = math.prod(kernel.taps) * kernel.depth >= 24 or 1 in (core.most_pixels, kernel.output.shape[2])
        return kernel.input_zero_point == source.dtype.limits[0] and is_wide and is_deep and not has_vectors

    def emit(self) -> None:
        self.sums, self._pixels, self._channels = self.core.rectified_sums, 1, self.kernel.output.shape[3]
        self.starts = (self.starts - self.shares).astype(np.int32)
        self.pack()
        self.each_tile(1, self._emit_tile)

    def _each_input(self, pixel: Pixel, unroll: int) -> Iterator[tuple[Expr, Expr]]:
        """The number of each product that meets the image, and its input less the zero point."""
        kernel, dilation = self.kernel, self.kernel.window.dilation
        with loops(self.routine, kernel.taps) as taps:
            row, column = (self.corner(pixel, axis) + taps[axis] * dilation[axis] for axis in (0, 1))
            with self.when(self.is_inside(row, 0) & self.is_inside(column, 1), math.prod(self.inside)):
                for first, count in self.steps(kernel.depth, unroll):
                    for at in (first + step for step in range(count)):
                        x = load(kernel.input.buffer, element_offset(kernel.input, (pixel[0], row, column, at)))
                        yield (taps[0] * kernel.taps[1] + taps[1]) * kernel.depth + at, x - kernel.input_zero_point

    def _emit_tile(self, pixels: list[Pixel]) -> None:
        surplus, depth = const(0), self.weights.shape[1]
        if self._surplus:
            total = self.local(const(0))
            for _, x in self._each_input(pixels[0], 4):
                self.assign(total, total + x)
            surplus = self.local(total * self._surplus)
        for first, count in self.steps(self._channels, self._block(1)):
            sums = [self.total(self.start(first + at) - surplus) for at in range(count)]
            for number, element in self._each_input(pixels[0], max(self.core.rectified_products // count, 1)):
                x = self.local(element, element.bounds)
                with self.when(~x.equals(0), 0.5):
                    for at, total in enumerate(sums):
                        self.add_product(total, x, load(self._packed, first * depth + number * count + at))
            for at, total in enumerate(sums):
                self.store(pixels, first + at, [total])


class Sparse(Convolution):
    """Only the weights that are not zero are stored, each with a byte for the distance from the last one's input."""

    def suits_vectors(self) -> bool:
        return False

    def most_pixels(self) -> int:
        return min(self.sums, 8)

    def cost(self, pixels: int) -> float:
        return 5 + 2 * pixels

    def pack(self) -> None:
        self._tables: tuple[Buffer, Buffer, Buffer] | None = None

    def _encoded(self, steps: Sequence[int]) -> tuple[Buffer, Buffer, Buffer]:
        """Each channel's last entry, and each entry's gap and weight. A long gap takes entries of zero."""
        distances = np.array(steps) @ np.indices((*self.kernel.taps, self.kernel.depth)).reshape(3, -1)
        order = np.argsort(distances, kind="stable")
        gaps, values = [], []
        for row in self.weights[:, order]:
            wanted = np.diff(distances[order][row != 0], prepend=0)
            counts = np.maximum(-(-wanted // 255), 1)
            gaps.append(np.full(counts.sum(), 255, np.uint8))
            values.append(np.zeros(counts.sum(), row.dtype))
            gaps[-1][np.cumsum(counts) - 1], values[-1][np.cumsum(counts) - 1] = (
                wanted - 255 * (counts - 1),
                row[row != 0],
            )
        ends = np.cumsum([0, *map(len, gaps)]).astype(np.int32)
        weights, self._surplus = self.stored(np.append(np.concatenate(values), self.weights.dtype.type(0)))
        return (
            Buffer.constant(ends),
            Buffer.constant(np.append(np.concatenate(gaps), np.uint8(0))),
            Buffer.constant(weights),
        )

    def multiply(self, pixels: list[Pixel], source: Buffer, corners: list[Expr], steps: Sequence[int]) -> None:
        ends, gaps, weights = self._tables = self._tables or self._encoded(steps)
        reach = int(np.dot(steps, np.subtract((*self.kernel.taps, self.kernel.depth), 1)))
        with loops(self.routine, [self.kernel.output.shape[3]]) as (channel,):
            sums = [self.total(self.start(channel)) for _ in pixels]
            at, end = (self.local(load(ends, channel + later), ends.bounds) for later in (0, 1))
            distance = self.local(const(0), (0, max(reach, 1)))
            with self.routine.repeat_while(at < end, gaps.size / (ends.size - 1)):
                self.assign(distance, distance + load(gaps, at))
                stored = load(weights, at) - self._surplus if self._surplus else load(weights, at)
                weight = self.local(stored.cast(self.type), stored.bounds)
                for total, corner in zip(sums, corners, strict=True):
                    self.add_product(total, load(source, corner + distance), weight)
                self.assign(at, at + 1)
            self.store(pixels, channel, sums)


class DepthwiseTiles(Tiles):
    """One channel of neighbouring pixels, which share most of their inputs and all their weights."""

    def suits_vectors(self) -> bool:
        assert isinstance(self.kernel, Depthwise)
        return self.kernel.multiplier == 1 and self.kernel.input.strides[3] == 1 and super().suits_vectors()

    def emit(self) -> None:
        kernel, (rows, columns) = self.kernel, self.kernel.taps
        weights, self._surplus = self.stored(self.weights)
        self._packed = Buffer.constant(weights.reshape(-1, self.width, rows * columns).transpose(0, 2, 1))
        most = min(self.sums, self.core.depthwise_pixels, max(_MOST_PRODUCTS_IN_A_ROW // columns, 1))
        self.pixels_at_once = _best_tile(kernel.output.shape[2], most, lambda pixels: 1.5 + pixels)
        self.each_tile(self.pixels_at_once, self._emit_tile)

    def _emit_tile(self, pixels: list[Pixel]) -> None:
        rows, columns = self.kernel.taps
        is_unrolled = rows * columns * len(pixels) <= self.core.depthwise_products
        with loops(self.routine, [self.kernel.output.shape[3] // self.width]) as (channel,):
            start = self.local(self.start(channel))
            sums = [self.total(start) for _ in pixels]
            for tap, _ in ((const(tap), 1) for tap in range(rows)) if is_unrolled else self.steps(rows, 1):
                self._add_row(pixels, channel, tap, sums)
            self.store(pixels, channel, sums)

    def _add_row(self, pixels: list[Pixel], channel: Expr, tap: Expr, sums: list[Expr]) -> None:
        kernel, window, (rows, columns) = self.kernel, self.kernel.window, self.kernel.taps
        assert isinstance(kernel, Depthwise)
        stored = [load(self._packed, self.lane((channel * rows + tap) * columns + at)) for at in range(columns)]
        centred = [(weight - self._surplus if self._surplus else weight).cast(self.type) for weight in stored]
        weights = [self.local(weight, weight.bounds) for weight in centred]
        row = self.corner(pixels[0], 0) + tap * window.dilation[0]
        uses: dict[int, list[tuple[Expr, Expr]]] = {}
        for number, total in enumerate(sums):
            for at, weight in enumerate(weights):
                uses.setdefault(number * window.stride[1] + at * window.dilation[1], []).append((total, weight))
        with self.when(self.is_inside(row, 0), self.inside[0]):
            for distance, products in sorted(uses.items()):
                column = self.corner(pixels[0], 1) + distance
                place = pixels[0][0], row, column, self.lane(channel) // kernel.multiplier
                element, inside = (
                    load(kernel.input.buffer, element_offset(kernel.input, place)),
                    self.is_inside(column, 1),
                )
                x = self.local(self.padding, None if self.type.is_float else kernel.input.dtype.limits)
                with self.when(inside, self.inside[1]):
                    self.assign(x, element)
                for total, weight in products:
                    self.add_product(total, x, weight)
        if self.type is Type.I32 and kernel.input_zero_point:
            with self.when(~self.is_inside(row, 0), 1 - self.inside[0]):
                share = self.local(sum(weights[1:], weights[0]) * kernel.input_zero_point)
                for total in sums:
                    self.assign(total, total + share)
