"""Direct convolution over NHWC, and so matrix products: no im2col, no indirection buffer and no edge checks.

An item of work is one panel of weights over one block of pixel tiles. A tile's sums stay in registers from the bias
to the store.
"""

from functools import cached_property, partial
from typing import NamedTuple

from nnkiln.backends.cpu.kernels import packing
from nnkiln.backends.cpu.kernels.edges import emit_tile
from nnkiln.backends.cpu.kernels.epilogue import Epilogue, Pixel, strips_of
from nnkiln.backends.cpu.kernels.microkernels.plain import Tile, Tiled
from nnkiln.backends.cpu.kernels.operands import pixel_count
from nnkiln.backends.cpu.kernels.tiling import input_offset
from nnkiln.codegen.llvm.builder import Value, constant
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import Contraction, Expr, clamp, const, loop_index, minimum, unravel
from nnkiln.graph.sizes import constant_term, is_one, is_symbolic, same, smaller, typical

_PREFETCHED_BYTES = 64 << 10  # weights this large are not in the core's own caches when their layer begins
_STEPS_FOR_LOW_TILES = 24


def generate_contraction(kernel: Contraction, tiled: Tiled, isa: Isa) -> KernelCode:
    return _Generator(kernel, tiled, isa).generate()


class _Panel(NamedTuple):
    image: Expr
    group: Expr
    first_channel: Expr
    first_lane: Expr
    width: int  # in channels
    panels: int  # in a group


class _Generator:
    def __init__(self, kernel: Contraction, tiled: Tiled, isa: Isa) -> None:
        self.kernel, self.tiled, self.isa, self.tiling, self.depth = kernel, tiled, isa, tiled.tiling, tiled.depth
        self.function = KernelFunction(isa)
        self.b = self.function.b
        self.epilogue = Epilogue(kernel, isa, tiled.order, tiled.fitted)
        self.tile_channels = self.tiling.vectors * isa.lanes
        self.tiles = pixel_count(kernel) // self.tiling.line * self.tiling.tiles_per_line
        self.block_tiles = self.tiling.block
        self.block_pixels = self.block_tiles * self.tiling.pixels
        if is_symbolic(self.block_pixels):
            self.block_pixels = smaller(self.block_pixels, pixel_count(kernel))
        self.sum_element = "float" if tiled.dot.input.is_float else "i32"
        self.microkernel = tiled.microkernel(self.function, kernel, tiled, self._prefetched_per_step)

    @cached_property
    def heights(self) -> list[int]:
        """Of the tiles that may end a line whose length comes at run time. Each is more code to compile."""
        pixels, together, steps = self.tiling.pixels, self.tiled.dot.pixels, typical(self.depth.total_steps)
        is_dense_layer = same(self.kernel.output.shape[:2], (1, 1))  # it may have few rows, and shares its code
        parts = 1 if steps < _STEPS_FOR_LOW_TILES else 4 if is_dense_layer else 2
        return list(dict.fromkeys(max(pixels * k // parts // together * together, 1) for k in range(parts, -1, -1)))

    def _prefetched_per_step(self, pixels: int) -> int:
        """Each tile of a block fetches its share of the next panel, so that memory and multipliers work at once."""
        if typical(self.tiled.panels.nbytes) < _PREFETCHED_BYTES or is_one(self.block_tiles):
            return 0
        return -(-self.tiled.panel_step_bytes(self.isa) * pixels // self.block_pixels)

    def generate(self) -> KernelCode:
        kernel, tiling, b = self.kernel, self.tiling, self.b
        channels = kernel.output.shape[3] // kernel.groups
        panels = -(-channels // self.tile_channels)
        whole_panels, rest = (panels, 0) if is_symbolic(channels) else divmod(channels, self.tile_channels)
        tiles, block_tiles = self.tiles, self.block_tiles
        work = (kernel.weights.shape[0], -(-tiles // block_tiles), kernel.groups, panels)
        item = loop_index(work[0] * work[1] * work[2] * work[3])
        image, block, group, panel = unravel(item, work)

        def emit_item(counter: Value) -> None:
            scope = Evaluator(self.function).scope({item: counter})
            first = scope.index(block * block_tiles)
            last = scope.index(minimum((block + 1) * block_tiles, tiles))
            self.microkernel.start_item(scope, counter, panel)

            def emit_panel(number: Expr, width: int) -> None:
                inner, tile, within = scope.scope(), loop_index(tiles), loop_index(block_tiles)
                first_lane = (group * panels + number) * self.tile_channels
                start = group * channels + packing.first_channel(number, self.tile_channels, channels)
                place = _Panel(image, group, start, first_lane, width, panels)
                inner.hoist([place.first_channel, first_lane, image, group], [])

                def emit_one(at: Value) -> None:
                    own = inner.scope({tile: at, within: b.binary("sub", at, first)})
                    line = image * (pixel_count(kernel) // tiling.line) + tile // tiling.tiles_per_line
                    along = tile % tiling.tiles_per_line
                    if self.isa.architecture == "aarch64" and same(block_tiles, tiling.tiles_per_line):
                        line, along = image * (pixel_count(kernel) // tiling.line) + block, within  # saves a division
                    emit_tile(own, along, tiling.line, self.heights, partial(self._tile, place, line, within, along))

                b.for_each(first, last, emit_one)

            def emit_whole() -> None:
                emit_panel(clamp(panel, 0, whole_panels - 1), self.tile_channels)

            def emit_rest() -> None:
                emit_panel(const(whole_panels), rest)

            if rest and whole_panels:
                b.when(scope.value(panel < whole_panels), emit_whole, emit_rest)
            else:
                (emit_rest if rest else emit_whole)()

        b.for_each(self.function.begin, self.function.end, emit_item)
        name = f"contraction_{self.tiled.dot.input}_{tiling.pixels}x{self.tile_channels}{self.microkernel.suffix}"
        return self.function.finish(name, item.extent, tiling.cycles, self.microkernel.scratch_bytes())

    def _tile(
        self, panel: _Panel, line: Expr, tile: Expr, along: Expr, scope: Evaluator, start: Expr, count: int
    ) -> None:
        """`count` pixels of `line` from `start` on. It is number `tile` in its block and `along` in its line."""
        kernel, tiled, tiling, lanes = self.kernel, self.tiled, self.tiling, self.isa.lanes
        image, group, first_channel, first_lane, width, panels = panel
        batch, height, row = kernel.output.shape[:3]
        first = unravel(line * tiling.line + start, (batch, height, row))

        def pixel(k: Expr) -> Pixel:
            if (first[2] + k).within(0, row - 1):
                return *first[:2], first[2] + k
            return unravel(line * tiling.line + start + k, (batch, height, row))

        # An instruction that takes several pixels gets a lone one several times.
        pixels = [pixel(const(min(k, count - 1))) for k in range(max(count, tiled.dot.pixels))]
        self.epilogue.prefetch(scope, pixels, first_channel, width)
        bases: dict[Expr, int] = {}
        places = []
        for at in pixels:
            offset = input_offset(kernel, at) + group * kernel.depth
            distance = constant_term(offset.linear()[1])
            places.append((bases.setdefault(offset + -distance, len(bases)), distance))
        pointers = [scope.address(kernel.input.buffer, base) for base in bases]
        lane = image * (kernel.groups * panels * self.tile_channels) + first_lane
        panel_depth = self.depth.total_steps * tiled.dot.depth // tiled.steps_per_byte
        weights = scope.address(tiled.panels, lane * panel_depth)
        vectors = -(-width // lanes)
        initial = [constant(self.sum_element, 0, lanes)] * vectors
        addresses: list[Value] = []
        if tiled.initial_sums:
            own = lane if tiled.initial_sums.size > tiled.order.size else first_lane
            for vector in range(vectors):
                addresses.append(scope.address(tiled.initial_sums, own + vector * lanes))
                initial[vector] = self.b.load(addresses[-1], self.sum_element, lanes)
        each = self._prefetched_per_step(tiling.pixels) * self.depth.total_steps
        share = scope.index(tile * each + (start - along * tiling.pixels) * (each // tiling.pixels) * is_symbolic(each))
        next_panel = scope.address(tiled.panels, (lane + self.tile_channels) * panel_depth)
        prefetched = self.b.advance(next_panel, share)
        sums = self.microkernel.sums(scope, Tile(tile, pointers, places, *addresses[:1]), weights, prefetched, initial)
        strips = strips_of(width, self.isa, in_pack_order=tiled.in_pack_order)
        by_pixel = [sums[k * vectors : (k + 1) * vectors] for k in range(count)]
        steps = typical(self.depth.total_steps) * self.microkernel.passes

        def finish(scope: Evaluator, first_channel: Expr) -> None:
            if (not self.epilogue.suits_a_loop(steps, vectors) and count == tiling.pixels) or count < 3:
                self.epilogue.emit(scope, pixels[:count], by_pixel, strips, first_channel, first_lane)
            else:
                self.epilogue.emit_in_a_loop(scope, pixel, by_pixel, strips, first_channel, first_lane)

        channels = kernel.output.shape[3]
        if not is_symbolic(channels):
            finish(scope, first_channel)
            return
        inside, position = loop_index(channels - width + 1), scope.index(first_channel)
        self.b.when(
            self.b.compare("sle", position, channels - width),
            lambda: finish(scope.scope({inside: position}), inside),
            lambda: self.epilogue.emit_to_the_end(scope, pixel, by_pixel, first_channel),
        )
