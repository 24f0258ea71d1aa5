"""Direct convolution over NHWC, and so matrix products: no im2col, no indirection buffer and no edge checks.

An item of work is one panel of weights over one block of pixel tiles. A tile's sums stay in registers from the bias
to the store.
"""

from nnkiln.backends.llvm.builder import Value, constant
from nnkiln.backends.llvm.evaluator import Evaluator
from nnkiln.backends.llvm.function import KernelCode, KernelFunction
from nnkiln.backends.llvm.isa.base import Isa
from nnkiln.backends.llvm.kernels.epilogue import Epilogue, Pixel, strips_of
from nnkiln.backends.llvm.kernels.operands import pixel_count
from nnkiln.backends.llvm.kernels.packing import PackedContraction
from nnkiln.backends.llvm.kernels.products import Products
from nnkiln.backends.llvm.kernels.tiling import input_offset
from nnkiln.compiler.ir import Expr, clamp, const, loop_index, minimum, unravel

_PREFETCHED_BYTES = 64 << 10  # weights this large are not in the core's own caches when their layer begins
# After this many steps, finishing a tile in a loop over its pixels adds little to its time, and compiles much sooner.
_STEPS_FOR_A_LOOP = 80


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
        prefetches = kernel.panels.nbytes >= _PREFETCHED_BYTES and self.block_tiles > 1
        self.prefetched_per_step = -(-kernel.panel_step_bytes(isa) // self.block_tiles) if prefetches else 0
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

        def pixel(k: Expr) -> Pixel:
            is_in_first_row = first[2].bounds[1] + k.bounds[1] < row
            return (
                (*first[:2], first[2] + k)
                if is_in_first_row
                else unravel(line * tiling.line + start + k, (batch, height, row))
            )

        pixels = [pixel(const(k)) for k in range(tiling.pixels)]
        bases: dict[Expr, int] = {}
        places = []
        for at in pixels:
            offset = input_offset(kernel, at) + group * kernel.depth
            distance = offset.linear()[1]
            places.append((bases.setdefault(offset + -distance, len(bases)), distance))
        pointers = [scope.address(kernel.input.buffer, base) for base in bases]
        products = Products(self.function, kernel, pointers, places, self.prefetched_per_step)
        lane = image * kernel.order.size + first_lane
        panel_depth = self.depth.total_steps * kernel.dot.depth // kernel.steps_per_byte
        weights = scope.address(kernel.panels, lane * panel_depth)
        vectors = -(-width // lanes)
        initial = [constant(self.sum_element, 0, lanes)] * vectors
        if kernel.initial_sums:
            addresses = (scope.address(kernel.initial_sums, lane + vector * lanes) for vector in range(vectors))
            initial = [self.b.load(address, self.sum_element, lanes) for address in addresses]
        share = scope.index(tile % self.block_tiles * (self.prefetched_per_step * self.depth.total_steps))
        next_panel = scope.address(kernel.panels, (lane + self.tile_channels) * panel_depth)
        sums = products.sum(weights, self.b.advance(next_panel, share), initial)
        strips = strips_of(width, self.isa, in_pack_order=kernel.in_pack_order)
        if self.depth.total_steps < _STEPS_FOR_A_LOOP or tiling.pixels < 3:
            by_pixel = [sums[k * vectors : (k + 1) * vectors] for k in range(tiling.pixels)]
            self.epilogue.emit(scope, pixels, by_pixel, strips, first_channel, first_lane)
            return
        b, k = self.b, loop_index(tiling.pixels)
        spilled, element = b.local(sums[0].type, len(sums)), sums[0].element
        for number, total in enumerate(sums):
            b.store(b.advance(spilled, number * lanes, element), total)

        def finish_pixel(at: Value) -> None:
            own = b.advance(spilled, b.binary("mul", at, vectors * lanes), element)
            registers = [b.load(b.advance(own, vector * lanes, element), element, lanes) for vector in range(vectors)]
            self.epilogue.emit(scope.scope({k: at}), [pixel(k)], [registers], strips, first_channel, first_lane)

        b.for_each(0, tiling.pixels, finish_pixel)
