"""What contractions and depthwise kernels share: channels in strips of lanes, and the way from sums to the output."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from nnkiln.backends.cpu.kernels.byte_codes import FRACTION_BITS, ByteCodes
from nnkiln.backends.cpu.memory import ALIGNMENT
from nnkiln.codegen.llvm.arithmetic import ELEMENTS
from nnkiln.codegen.llvm.builder import Builder, Value
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.fitted_rescale import FittedRescale, fit_rescale
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.codegen.llvm.lanes import Lanes
from nnkiln.codegen.llvm.rescaling import FixedPoint
from nnkiln.codegen.llvm.stores import store
from nnkiln.compiler.ir import Buffer, Depthwise, Expr, Filter, Op, Role, Type, const, load, loop_index
from nnkiln.compiler.ir.rewrite import loads, steps_by_one, stride_along, substitute, walk
from nnkiln.graph import Array, DType
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import interval, typical
from nnkiln.ops.numerics.rescale import Rounding

Pixel: TypeAlias = Sequence[Expr]  # batch, y and x

_STEPS_FOR_A_LOOP, _STEPS_FOR_A_LOOP_ON_ARM = 80, 240
_PRODUCTS_FOR_A_LOOP = 96  # for one pixel. With half as many, small int8 models lose 3%.
_UNCACHED_BYTES = 256 << 10
_MOST_PRODUCTS_TO_FIT = 600  # for one output. Beside more, no rescale counts.
_CHANNELS_TO_FIT_PER_PIXEL = 8  # the search takes as long as thousands of rescales of each channel
_ANY_RESULT = (-(1 << 30), 1 << 30)


@frozen
class Strip:
    """Neighbouring channels that are finished together: two registers of sums, or one at the end of a tile."""

    start: int
    lanes: Lanes


def strips_of(channels: int, isa: Isa, *, in_pack_order: bool) -> list[Strip]:
    strips = []
    for start in range(0, channels, 2 * isa.lanes):
        active = min(channels - start, 2 * isa.lanes)
        order = range(isa.lanes) if active <= isa.lanes else isa.pack_order() if in_pack_order else range(2 * isa.lanes)
        strips.append(Strip(start, Lanes(loop_index(active), tuple(order))))
    return strips


def channel_order(channels: int, tile: int, isa: Isa, *, in_pack_order: bool) -> Array:
    """The channel in each lane of each tile in turn. An idle lane repeats the last channel."""
    order = np.full(-(-channels // tile) * tile, channels - 1)
    whole = channels // tile * tile
    for starts, count in ((np.arange(0, whole, tile), tile), (np.array([whole]), channels - whole)):
        for strip in strips_of(count, isa, in_pack_order=in_pack_order):
            first = starts[:, None] + strip.start
            order[first + np.arange(strip.lanes.count)] = np.minimum(first + strip.lanes.order, channels - 1)
    return order


def _only_user(value: Expr, node: Expr) -> Expr | None:
    users = [other for other in walk(value) if node in other.args]
    return users[0] if len(users) == 1 else None


def _rescale_of(kernel: Filter) -> Expr | None:
    """The node that alone takes the sums, with one factor for each channel."""
    rescaled = _only_user(kernel.value, kernel.accumulator)
    if rescaled is None or rescaled.op is not Op.RESCALE or rescaled.args[0] is not kernel.accumulator:
        return None
    return rescaled if rescaled.args[1] in (const(0), kernel.indices[3]) else None


def _limit(kernel: Filter, node: Expr | None, op: Op) -> Expr | None:
    """The MIN or MAX that alone takes the node."""
    user = None if node is None else _only_user(kernel.value, node)
    return user if user is not None and user.op is op else None


def fitted_rescale(kernel: Filter, isa: Isa, order: Array, weights: Array, initial: Array) -> FittedRescale | None:
    """For sums that start from `initial`, and take the inputs as they are stored times these centred weights."""
    is_depthwise = isinstance(kernel, Depthwise)
    if not isa.fits_rescales or kernel.accumulator.type is not Type.I32 or not (is_depthwise or len(weights) == 1):
        return None
    pixels, channels = typical(math.prod(kernel.output.shape[:3])), kernel.output.shape[3]
    if channels > _CHANNELS_TO_FIT_PER_PIXEL * pixels or weights.size > _MOST_PRODUCTS_TO_FIT * channels:
        return None
    rescaled = _rescale_of(kernel)
    if rescaled is None or rescaled.attr.rounding is not Rounding.TWICE:
        return None
    floor = _limit(kernel, rescaled, Op.MAX)
    ceiling = _limit(kernel, floor, Op.MIN)
    if floor is None or ceiling is None:
        return None
    rows = weights.reshape(-1, channels).T if is_depthwise else weights.reshape(channels, -1)
    gains, losses = np.maximum(rows, 0).sum(1, np.int64), np.minimum(rows, 0).sum(1, np.int64)
    (low, high), start = kernel.input.buffer.bounds, initial.reshape(-1).astype(np.int64)
    least, greatest = start + gains * low + losses * high, start + gains * high + losses * low
    return fit_rescale(rescaled.attr, least, greatest, (floor.args[1].bounds[0], ceiling.args[1].bounds[1]), order)


class Epilogue:
    def __init__(self, kernel: Filter, isa: Isa, order: Array, fitted: FittedRescale | None = None) -> None:
        """`order` is the kernel's `channel_order`. With `fitted`, the sums must include its starts."""
        self._kernel, self._isa = kernel, isa
        self._rescale: FixedPoint | FittedRescale | None = fitted
        self._codes: ByteCodes | None = None
        rescaled = _rescale_of(kernel)
        if not fitted and rescaled is not None and FixedPoint.suits(rescaled, isa):
            floor = _limit(kernel, rescaled, Op.MAX)
            clamped = floor is not None and floor.args[1].bounds[0] >= 0
            self._codes = ByteCodes.of(kernel, rescaled) if isa.has_arms_shifts else None
            bits = FRACTION_BITS if self._codes else 0
            self._rescale = FixedPoint(rescaled, isa, clamped_at_zero=clamped, channel_order=order, fraction_bits=bits)
        # The node that the registers hold when the stores begin.
        self._sum = rescaled if self._rescale and rescaled is not None else kernel.accumulator
        self._bounds = _ANY_RESULT if fitted else self._sum.bounds

    def suits_a_loop(self, steps: int, vectors: int) -> bool:
        """Whether `emit_in_a_loop` adds little to the time of a tile so deep and so wide, or saves much code."""
        is_integer = self._kernel.accumulator.type.is_integer
        is_cheap = self._isa.has_rounding_multiply or isinstance(self._rescale, FittedRescale)
        is_long = steps * vectors >= _PRODUCTS_FOR_A_LOOP and not is_cheap
        return steps >= (_STEPS_FOR_A_LOOP_ON_ARM if self._isa.has_arms_shifts else _STEPS_FOR_A_LOOP) or (
            is_integer and (is_long or self._looks_up)
        )

    @cached_property
    def _looks_up(self) -> bool:
        return any(self._kernel.accumulator in node.variables for node in loads(self._kernel.value))

    def prefetch(
        self, scope: Evaluator, pixels: Sequence[Pixel], first_channel: Expr, channels: int, pixels_ahead: int = 0
    ) -> None:
        """The lines of large tensors that a tile will finish in. They lie too far apart for the CPU to guess."""
        for buffer, offset in self._far_places if channels < interval(self._kernel.output.shape[3])[0] else ():
            ahead = pixels_ahead and pixels_ahead * (stride_along(offset, self._kernel.indices[2]) or 0)
            for pixel in pixels:
                start = substitute(offset, dict(zip(self._kernel.indices, (*pixel, first_channel), strict=True)))
                for further in range(0, channels, ALIGNMENT // buffer.element_bytes):
                    scope.b.prefetch(scope.address(buffer, start, further + ahead), level=1)

    @cached_property
    def _far_places(self) -> list[tuple[Buffer, Expr]]:
        kernel = self._kernel
        reads = [(node.attr, node.args[0]) for node in loads(kernel.value) if len(node.args) == 1]
        return [
            (buffer, offset)
            for buffer, offset in [(kernel.output.buffer, kernel.offset), *reads]
            if typical(buffer.nbytes) >= _UNCACHED_BYTES and buffer.role is not Role.SCRATCH
            if offset.variables <= set(kernel.indices) and not loads(offset)
            if steps_by_one(offset, kernel.indices[3])
        ]

    def emit(
        self,
        scope: Evaluator,
        pixels: Sequence[Pixel],
        sums: Sequence[Sequence[Value]],
        strips: Sequence[Strip],
        first_channel: Expr,
        first_lane: Expr,
    ) -> None:
        """Finish a tile. `sums` has the registers of each pixel; `first_lane` is the tile's place in the order."""
        kernel, b = self._kernel, scope.b
        if self._codes:
            self._emit_codes(scope, pixels, sums, strips[-1].start + strips[-1].lanes.active, first_channel, first_lane)
            return
        # Loads from this buffer are never emitted: they only give each pixel's sums a node of their own.
        registers = Buffer(DType.of(self._sum.type.numpy), 2**30, promised_bounds=self._bounds)
        for strip in strips:
            lanes, first = strip.lanes, strip.start // self._isa.lanes
            vectors = [b.concatenate(row[first : first + lanes.count // self._isa.lanes]) for row in sums]
            if self._rescale:
                vectors = self._rescale.apply(scope.function, vectors, scope.index(first_lane + strip.start))
            if self._sum.type is Type.I64:
                vectors = [b.convert("sext", vector, "i64") for vector in vectors]
            for number, (pixel, vector) in enumerate(zip(pixels, vectors, strict=True)):
                # A scope for each pixel reloads per-channel constants, which is cheaper than spilling them.
                inner = scope.scope(lanes=lanes if lanes.active > 1 else None)
                stand_in = load(registers, lanes.index + number * lanes.count)
                inner.known[stand_in] = vector if lanes.active > 1 else b.extract(vector, 0)
                at = (*pixel, first_channel + strip.start + lanes.index)
                value = substitute(kernel.value, {**dict(zip(kernel.indices, at, strict=True)), self._sum: stand_in})
                store(inner, kernel.output.buffer, kernel.output.offset_of(at), value)

    def _emit_codes(
        self,
        scope: Evaluator,
        pixels: Sequence[Pixel],
        sums: Sequence[Sequence[Value]],
        width: int,
        channel: Expr,
        lane: Expr,
    ) -> None:
        assert self._rescale and self._codes
        b, output = scope.b, self._kernel.output
        for start in range(0, width, 16):
            columns = [
                self._rescale.apply(scope.function, [row[first // 4] for row in sums], scope.index(lane + first))
                for first in range(start, min(start + 16, width), 4)
            ]
            for pixel, codes in zip(pixels, self._codes.narrowed(b, list(zip(*columns, strict=True))), strict=True):
                place = scope.address(output.buffer, output.offset_of((*pixel, channel + start)))
                b.store(place, b.shuffle(codes, range(min(width - start, 16))))

    def emit_in_a_loop(
        self,
        scope: Evaluator,
        pixel_at: Callable[[Expr], Pixel],
        sums: Sequence[Sequence[Value]],
        strips: Sequence[Strip],
        first_channel: Expr,
        first_lane: Expr,
    ) -> None:
        """The same in much less code, with the sums on the stack. `pixel_at` takes a pixel's number in the tile."""
        b, k, vectors = scope.b, loop_index(len(sums)), len(sums[0])
        element, lanes, spilled = sums[0][0].element, self._isa.lanes, _spilled(b, sums)

        def finish_pixel(at: Value) -> None:
            own = b.advance(spilled, b.binary("mul", at, vectors * lanes), element)
            registers = [b.load(b.advance(own, vector * lanes, element), element, lanes) for vector in range(vectors)]
            self.emit(scope.scope({k: at}), [pixel_at(k)], [registers], strips, first_channel, first_lane)

        b.for_each(0, len(sums), finish_pixel)

    def emit_to_the_end(
        self, scope: Evaluator, pixel_at: Callable[[Expr], Pixel], sums: Sequence[Sequence[Value]], first_channel: Expr
    ) -> None:
        """Finish a tile element by element, where fewer channels have come at run time than it has lanes."""
        b, kernel, k = scope.b, self._kernel, loop_index(len(sums))
        channel, element, spilled = kernel.indices[3], sums[0][0].element, _spilled(b, sums)
        at, first = (*pixel_at(k), channel), scope.index(first_channel)
        value = substitute(kernel.value, dict(zip(kernel.indices, at, strict=True)))

        def finish(pixel: Value, number: Value) -> None:
            inner = scope.scope({k: pixel, channel: number})
            lane = b.binary(
                "add", b.binary("mul", pixel, len(sums[0]) * self._isa.lanes), b.binary("sub", number, first)
            )
            total = b.load(b.advance(spilled, lane, element), element)
            inner.known[kernel.accumulator] = b.convert("sext", total, ELEMENTS[kernel.accumulator.type])
            store(inner, kernel.output.buffer, kernel.output.offset_of(at), value)

        b.for_each(0, len(sums), lambda pixel: b.for_each(first, b.number(channel.extent), partial(finish, pixel)))


def _spilled(b: Builder, sums: Sequence[Sequence[Value]]) -> Value:
    registers = list(itertools.chain(*sums))
    spilled = b.local(registers[0].type, len(registers))
    for number, total in enumerate(registers):
        b.store(b.advance(spilled, number * total.lanes, total.element), total)
    return spilled
