"""A contraction of bytes on the matrix unit. An item is one panel of 32 channels over two strips of pixels.

A strip's pixels lie evenly apart in the input. The vector unit finishes one item while the next is multiplied.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from nnkiln.backends.cpu.kernels.epilogue import Epilogue, strips_of
from nnkiln.backends.cpu.kernels.matrix_unit import ROWS, MatrixUnit, in_equal_parts
from nnkiln.backends.cpu.kernels.microkernels.plain import Microkernel, Tiled
from nnkiln.backends.cpu.kernels.operands import pixel_count
from nnkiln.backends.cpu.kernels.tiling import Depth, Tiling, input_offset, shares_by_pixels
from nnkiln.backends.cpu.memory import ALIGNMENT
from nnkiln.codegen.llvm.builder import Value
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Dot, Isa
from nnkiln.compiler.ir import Contraction, Expr, clamp, const, loop_index, unravel
from nnkiln.compiler.ir.rewrite import stride_along
from nnkiln.compiler.schedule.chains import Ring
from nnkiln.graph.sizes import is_one, is_symbolic, typical

_CHANNELS = 32
_BLOCK_BYTES, _SMALL_BLOCK_BYTES = 512 << 10, 16 << 10  # of inputs and outputs, where the weights are large or not
_USUAL_PIXELS = 48
# For all four squares. The unit is several times slower while a core's other thread is busy, and these allow for that.
_MULTIPLYING_CYCLES, _STORING_CYCLES = 200, 400
_FINISHING_CYCLES = 8  # for each pixel


class OnMatrixUnit(Microkernel):
    """Its kernels are written here, not by the driver of the others."""

    widens_weights = False


def matrix_tiling(kernel: Contraction, dot: Dot, threads: int) -> Tiling:
    """Its tiles are the strips, and its block counts them."""
    pixels, width, steps = pixel_count(kernel), kernel.output.shape[2], Depth.of(kernel, dot).total_steps
    flat, by_rows = loop_index(pixels), isinstance(kernel.input, Ring) or isinstance(kernel.output, Ring)
    is_flat = (
        not by_rows and stride_along(input_offset(kernel, unravel(flat, kernel.output.shape[:3])), flat) is not None
    )
    line = pixels if is_flat else width
    per_line, height = in_equal_parts(line)
    strips, panels = (
        per_line * (pixels // line),
        -(-kernel.output.shape[3] // kernel.groups // _CHANNELS) * kernel.groups,
    )
    weight_bytes, block = 4 * steps * panels * _CHANNELS, per_line
    if not by_rows:
        pixel_bytes = kernel.input.shape[3] * math.prod(kernel.window.stride) + kernel.output.shape[3]
        room = _SMALL_BLOCK_BYTES if weight_bytes <= _SMALL_BLOCK_BYTES else _BLOCK_BYTES
        blocks = -(-strips // max(room // (ROWS * typical(pixel_bytes)), 4))
        blocks += -blocks % (threads if shares_by_pixels(kernel, weight_bytes, threads) else 1)
        block = -(-strips // (2 * blocks)) * 2
    usual = max(typical(pixels), _USUAL_PIXELS * is_symbolic(pixels))
    pairs = -(-typical(strips) // 2) if usual == typical(pixels) else usual / (2 * ROWS) + 0.5
    multiplications = steps / in_equal_parts(Depth.of(kernel, dot).steps)[1]
    cycles = panels * (pairs * (multiplications * _MULTIPLYING_CYCLES + _STORING_CYCLES) + usual * _FINISHING_CYCLES)
    return Tiling(height, 2, line, block, block, cycles * typical(pixels) / usual)


def generate_matrix_contraction(kernel: Contraction, tiled: Tiled, isa: Isa) -> KernelCode:
    return _Generator(kernel, tiled, isa).generate()


class _Generator:
    def __init__(self, kernel: Contraction, tiled: Tiled, isa: Isa) -> None:
        self.kernel, self.tiled, self.isa, self.tiling = kernel, tiled, isa, tiled.tiling
        self.function = KernelFunction(isa)
        self.b, self.epilogue = self.function.b, Epilogue(kernel, isa, tiled.order, tiled.fitted)
        self.parts, self.steps = in_equal_parts(tiled.depth.steps)
        self.unit = MatrixUnit(self.b, self.tiling.pixels, self.steps)
        self.per_line, self.lines = in_equal_parts(self.tiling.line)[0], pixel_count(kernel) // self.tiling.line
        self.channels = kernel.output.shape[3] // kernel.groups
        self.panels = -(-self.channels // _CHANNELS)
        self.panel_bytes = tiled.depth.total_steps * 4 * _CHANNELS
        self.line, self.x = loop_index(self.lines), loop_index(self.tiling.line)
        batch, height, width, _ = kernel.output.shape
        is_flat = is_one(self.lines)
        self.pixel = (
            unravel(self.x, (batch, height, width)) if is_flat else (*unravel(self.line, (batch, height)), self.x + 0)
        )

    def generate(self) -> KernelCode:
        b, function, strips = self.b, self.function, self.lines * self.per_line
        block = self.tiling.block
        work = -(-strips // block), self.kernel.groups, self.panels, -(-block // 2)
        item = loop_index(math.prod(work))
        number, group, panel, pair = unravel(item, work)

        def with_item(counter: Value, body: Callable[[Evaluator, Value, Value], object]) -> None:
            """Gives it the first of its strips and their end, unless it lies past a short last block."""
            scope = Evaluator(function).scope({item: counter})
            start = b.binary("mul", scope.index(number), block)
            first = b.binary("add", start, b.binary("mul", scope.index(pair), 2))
            end = b.intrinsic(
                "umin", b.intrinsic("umin", b.binary("add", start, block), strips), b.binary("add", first, 2)
            )
            scope.hoist([group, panel], [])
            b.when(b.compare("ult", first, end), lambda: body(scope.scope(), first, end))

        def multiply(scope: Evaluator, first: Value, end: Value) -> None:
            self._multiply(scope, (first, b.binary("sub", end, 1)), scope.index(pair), group, panel)

        def emit_step(counter: Value) -> None:
            is_left, before = b.compare("ne", counter, function.end), b.binary("sub", counter, 1)
            if self.isa.polls:  # a signal's handler may have used the unit
                self.unit.configure()
            b.when(is_left, lambda: with_item(counter, multiply))
            b.when(
                b.compare("ne", counter, function.begin), lambda: with_item(before, partial(self._finish, group, panel))
            )
            b.when(is_left, self.unit.store)

        self.unit.configure()
        b.for_each(function.begin, b.binary("add", function.end, 1), emit_step)
        self.unit.release()
        return function.finish(f"contraction_uint8_matrix_{2 * ROWS}x{_CHANNELS}", item.extent, self.tiling.cycles)

    def _place(self, strip: Value) -> tuple[Value, Value, Value]:
        """Its line, its first pixel, and the first that the strip before it does not have."""
        b, height = self.b, self.tiling.pixels
        line = b.binary("udiv", strip, self.per_line)
        fresh = b.binary("mul", b.binary("sub", strip, b.binary("mul", line, self.per_line)), height)
        return line, b.intrinsic("umin", fresh, self.tiling.line - height), fresh

    def _multiply(self, scope: Evaluator, strips: tuple[Value, Value], pair: Value, group: Expr, panel: Expr) -> None:
        b, kernel, tiled, depth = self.b, self.kernel, self.tiled, self.tiled.depth
        offset, lane = input_offset(kernel, self.pixel), (group * self.panels + panel) * _CHANNELS
        starts = [
            scope.scope({self.line: line, self.x: x}).address(kernel.input.buffer, offset + group * kernel.depth)
            for line, x, _ in map(self._place, strips)
        ]
        pixel_bytes = stride_along(offset, self.x)
        assert pixel_bytes is not None
        self.unit.clear()
        # Each pair fetches its share of the next panel.
        part_bytes, rounds = self.steps * 4 * _CHANNELS, depth.rows * depth.columns * self.parts
        share = -(-part_bytes // max(typical(self.tiling.block) // 2, 1))
        weights = scope.address(tiled.panels, lane * (self.panel_bytes // _CHANNELS))
        ahead = b.advance(b.advance(weights, self.panel_bytes), b.binary("mul", pair, share * rounds))
        strides, dilation = kernel.input.strides, kernel.window.dilation

        def over(count: int, stride: int, body: Any, along: Value, carried: list[Value]) -> list[Value]:
            return b.loop(0, count, lambda k, c: body(b.binary("add", along, b.binary("mul", k, stride)), c), carried)

        def add_part(along: Value, carried: list[Value]) -> list[Value]:
            weights, ahead = carried
            for line in range(0, share, ALIGNMENT) if tiled.panels.nbytes > _SMALL_BLOCK_BYTES else ():
                b.prefetch(b.advance(ahead, line), level=2)
            inputs = [b.advance(start, along) for start in starts]
            self.unit.multiply(inputs, pixel_bytes, [weights, b.advance(weights, 4 * ROWS)], 4 * _CHANNELS)
            return [b.advance(weights, part_bytes), b.advance(ahead, share)]

        add_run = partial(over, self.parts, 4 * self.steps, add_part)
        add_row = partial(over, depth.columns, dilation[1] * strides[2], add_run)
        over(depth.rows, dilation[0] * strides[1], add_row, b.number(0), [weights, ahead])

    def _finish(self, group: Expr, panel: Expr, scope: Evaluator, first: Value, end: Value) -> None:
        b, (whole, rest) = self.b, divmod(self.channels, _CHANNELS)

        def finish_panel(number: Expr, width: int) -> None:
            inner, strips = scope.scope(), strips_of(width, self.isa, in_pack_order=self.tiled.in_pack_order)
            channel, lane = group * self.channels + number * _CHANNELS, (group * self.panels + number) * _CHANNELS
            inner.hoist([channel, lane], [])
            initial = self.tiled.initial_sums
            places = [inner.address(initial, lane + k) for k in range(0, width, ROWS)] if initial else []
            starts = [b.load(place, "i32", ROWS) for place in places]

            def finish_strip(k: Value) -> None:
                line, start, fresh = self._place(b.binary("add", first, k))
                in_line = inner.scope({self.line: line})
                in_line.hoist(self.pixel, [self.x])

                def finish_pixel(x: Value) -> None:
                    sums = self.unit.sums(k, b.binary("sub", x, start), -(-width // ROWS))
                    sums = [b.binary("add", *pair) for pair in zip(sums, starts, strict=True)] if starts else sums
                    own = in_line.scope({self.x: x})
                    self.epilogue.prefetch(own, [self.pixel], channel, width, pixels_ahead=2 * ROWS)
                    self.epilogue.emit(own, [self.pixel], [sums], strips, channel, lane)

                b.for_each(fresh, b.binary("add", start, self.tiling.pixels), finish_pixel)

            b.for_each(0, b.binary("sub", end, first), finish_strip)

        finish_whole = partial(finish_panel, clamp(panel, 0, max(whole - 1, 0)), _CHANNELS)
        finish_rest = partial(finish_panel, const(whole), rest)
        if whole and rest:
            b.when(scope.scope().value(panel < whole), finish_whole, finish_rest)
        else:
            (finish_rest if rest else finish_whole)()
