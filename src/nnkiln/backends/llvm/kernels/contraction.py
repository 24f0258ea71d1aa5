"""Direct convolution over NHWC, and so matrix products: no im2col, no indirection buffer and no edge checks.

An item of work is one panel of weights over one block of pixel tiles. A tile's sums stay in registers from the bias
to the store.
"""

from collections.abc import Sequence
from typing import TypeAlias

from nnkiln.backends.llvm.builder import Value, constant, element_of
from nnkiln.backends.llvm.evaluator import Evaluator
from nnkiln.backends.llvm.function import KernelCode, KernelFunction
from nnkiln.backends.llvm.isa.base import Isa
from nnkiln.backends.llvm.kernels.epilogue import Epilogue, strips_of
from nnkiln.backends.llvm.kernels.operands import needs_wide_sums
from nnkiln.backends.llvm.kernels.packing import PackedContraction
from nnkiln.backends.llvm.kernels.tiling import input_offset, pixel_count
from nnkiln.backends.llvm.memory import ALIGNMENT
from nnkiln.compiler.ir import Expr, clamp, const, loop_index, minimum, unravel

# The distinct pointers of a tile's pixels, and for each pixel which it uses and how many elements further on it starts.
_Inputs: TypeAlias = tuple[Sequence[Value], Sequence[tuple[int, int]]]
_PREFETCHED_BYTES = 64 << 10  # weights this large are not in the core's own caches when their layer begins


def generate_contraction(kernel: PackedContraction, isa: Isa) -> KernelCode:
    return _Generator(kernel, isa).generate()


class _Generator:
    def __init__(self, kernel: PackedContraction, isa: Isa) -> None:
        self.kernel, self.isa, self.tiling, self.depth = kernel, isa, kernel.tiling, kernel.depth_runs
        self.function = KernelFunction(isa)
        self.b = self.function.b
        self.epilogue = Epilogue(kernel, isa, kernel.order)
        self.tile_channels = self.tiling.vectors * isa.lanes
        self.tiles = pixel_count(kernel) // self.tiling.line * self.tiling.tiles_per_line
        self.block_tiles = -(-self.tiles // -(-self.tiles // self.tiling.block))
        # Each tile of a block fetches its share of the next panel, so that memory and multipliers work at once.
        step_bytes = self.tile_channels * kernel.dot.depth * kernel.panels.element_bytes
        prefetches = kernel.panels.nbytes >= _PREFETCHED_BYTES and self.block_tiles > 1
        self.prefetched_per_step = -(-step_bytes // self.block_tiles) if prefetches else 0
        self.sum_element = "float" if kernel.dot.input.is_float else "i32"

    def generate(self) -> KernelCode:
        kernel, tiling, b = self.kernel, self.tiling, self.b
        channels = kernel.output.shape[3] // kernel.groups
        whole_panels, rest = divmod(channels, self.tile_channels)
        panels = whole_panels + bool(rest)
        tiles, block_tiles = self.tiles, self.block_tiles
        work = (kernel.weights.shape[0], -(-tiles // block_tiles), kernel.groups, panels)
        item = loop_index(work[0] * work[1] * work[2] * work[3])
        image, block, group, panel = unravel(item, work)

        def emit_item(counter: Value) -> None:
            scope = Evaluator(self.function).scope({item: counter})
            first = scope.index(block * block_tiles)
            last = scope.index(minimum((block + 1) * block_tiles, tiles))

            def emit_panel(number: Expr, width: int) -> None:
                inner, tile = scope.scope(), loop_index(tiles)
                first_channel = group * channels + number * self.tile_channels
                first_lane = (group * panels + number) * self.tile_channels
                inner.hoist([first_channel, first_lane, image, group], [])
                b.for_each(
                    first,
                    last,
                    lambda at: self._tile(
                        inner.scope({tile: at}), tile, image, group, first_channel, first_lane, width
                    ),
                )

            def emit_whole() -> None:
                emit_panel(clamp(panel, 0, whole_panels - 1), self.tile_channels)

            def emit_rest() -> None:
                emit_panel(const(whole_panels), rest)

            if rest and whole_panels:
                b.when(scope.value(panel < whole_panels), emit_whole, emit_rest)
            else:
                (emit_rest if rest else emit_whole)()

        b.for_each(self.function.begin, self.function.end, emit_item)
        name = f"contraction_{kernel.dot.input}_{tiling.pixels}x{self.tile_channels}"
        return self.function.finish(name, item.extent, tiling.cycles)

    def _tile(
        self, scope: Evaluator, tile: Expr, image: Expr, group: Expr, first_channel: Expr, first_lane: Expr, width: int
    ) -> None:
        kernel, tiling, lanes = self.kernel, self.tiling, self.isa.lanes
        batch, height, row = kernel.output.shape[:3]
        line = image * (pixel_count(kernel) // tiling.line) + tile // tiling.tiles_per_line
        start = minimum(tile % tiling.tiles_per_line * tiling.pixels, tiling.line - tiling.pixels)
        first = unravel(line * tiling.line + start, (batch, height, row))
        pixels = [
            (*first[:2], first[2] + k)
            if first[2].bounds[1] + k < row
            else unravel(line * tiling.line + start + k, (batch, height, row))
            for k in range(tiling.pixels)
        ]
        bases: dict[Expr, int] = {}
        places = []
        for at in pixels:
            offset = input_offset(kernel, at) + group * kernel.depth
            distance = offset.linear()[1]
            places.append((bases.setdefault(offset + -distance, len(bases)), distance))
        inputs = [scope.address(kernel.input.buffer, base) for base in bases], places
        lane = image * kernel.order.size + first_lane
        panel_depth = self.depth.total_steps * kernel.dot.depth
        weights = scope.address(kernel.panels, lane * panel_depth)
        vectors = -(-width // lanes)
        initial = [constant(self.sum_element, 0, lanes)] * vectors
        if kernel.initial_sums:
            addresses = (scope.address(kernel.initial_sums, lane + vector * lanes) for vector in range(vectors))
            initial = [self.b.load(address, self.sum_element, lanes) for address in addresses]
        share = scope.index(tile % self.block_tiles * (self.prefetched_per_step * self.depth.total_steps))
        next_panel = scope.address(kernel.panels, (lane + self.tile_channels) * panel_depth)
        sums = self._sum_runs(inputs, [weights, self.b.advance(next_panel, share)], initial * tiling.pixels)
        by_pixel = [sums[k * vectors : (k + 1) * vectors] for k in range(tiling.pixels)]
        strips = strips_of(width, self.isa, in_pack_order=kernel.in_pack_order)
        self.epilogue.emit(scope, pixels, by_pixel, strips, first_channel, first_lane)

    def _sum_runs(self, inputs: _Inputs, cursors: list[Value], initial: list[Value]) -> list[Value]:
        """`cursors` point at the weights, and at those to prefetch."""
        kernel, depth, b = self.kernel, self.depth, self.b
        is_wide, shape = needs_wide_sums(kernel), (depth.rows, depth.columns, depth.parts)
        run = loop_index(shape[0] * shape[1] * shape[2])
        y, x, part = unravel(run, shape)
        strides, dilation = kernel.input.strides, kernel.window.dilation
        start = (
            y * (dilation[0] * strides[1]) + x * (dilation[1] * strides[2]) + part * (depth.steps * kernel.dot.depth)
        )

        def add_run(counter: Value, carried: list[Value]) -> list[Value]:
            offset = Evaluator(self.function).scope({run: counter}).index(start)
            row, ahead, *sums = self._sum_run(inputs, offset, [*carried[:2], *initial] if is_wide else carried)
            if is_wide:
                sums = [b.binary("add", t, b.convert("sext", s, "i64")) for t, s in zip(carried[2:], sums, strict=True)]
            return [row, ahead, *sums]

        totals = [constant("i64", 0, self.isa.lanes)] * len(initial) if is_wide else initial
        return b.loop(0, run.extent, add_run, [*cursors, *totals])[2:]

    def _sum_run(self, inputs: _Inputs, start: Value, carried: list[Value]) -> list[Value]:
        """Advances the two cursors and the sums over one run."""
        bases, places = inputs
        b, dot, steps = self.b, self.kernel.dot, self.depth.steps
        input_element, weight_element = element_of(dot.input.numpy), element_of(self.kernel.panels.dtype.numpy)
        step_weights = self.tile_channels * dot.depth
        unroll = next(count for count in (2, 3, 1) if steps % count == 0)

        starts = [b.advance(pointer, start, input_element) for pointer in bases]

        def add_steps(along: Value, carried: list[Value]) -> list[Value]:
            row, ahead, *sums = carried
            for line in range(0, unroll * self.prefetched_per_step, ALIGNMENT):
                b.prefetch(b.advance(ahead, line))
            sources = [b.advance(pointer, along, input_element) for pointer in starts]
            for k in range(unroll):
                shifted = [
                    b.advance(sources[base], distance + k * dot.depth, input_element) for base, distance in places
                ]
                sums = self._step(shifted, b.advance(row, k * step_weights, weight_element), sums)
            ahead = b.advance(ahead, unroll * self.prefetched_per_step)
            return [b.advance(row, unroll * step_weights, weight_element), ahead, *sums]

        return b.loop(0, steps * dot.depth, add_steps, carried, step=unroll * dot.depth)

    def _step(self, inputs: Sequence[Value], weights: Value, sums: Sequence[Value]) -> list[Value]:
        b, dot, lanes = self.b, self.kernel.dot, self.isa.lanes
        vectors, stored = len(sums) // len(inputs), element_of(self.kernel.panels.dtype.numpy)
        widening = "sext" if not dot.weight.is_float else "fpext" if stored == "half" else "sitofp"
        broadcasts: dict[int, Value] = {}
        rows: dict[int, Value] = {}
        results = list(sums)
        # The shorter side of the tile stays in registers while the longer one passes by.
        pairs = [(pixel, vector) for pixel in range(len(inputs)) for vector in range(vectors)]
        for pixel, vector in pairs if vectors <= len(inputs) else sorted(pairs, key=lambda pair: pair[1]):
            if vector not in rows:
                row = b.load(b.advance(weights, vector * lanes * dot.depth, stored), stored, lanes * dot.depth)
                rows[vector] = b.convert(widening, row, element_of(dot.weight.numpy))
            if pixel not in broadcasts:
                broadcasts[pixel] = dot.broadcast(b, inputs[pixel], lanes)
            at = pixel * vectors + vector
            results[at] = dot.accumulate(b, sums[at], broadcasts[pixel], rows[vector])
        return results
