"""Direct convolution over NHWC, and so matrix products: no im2col, no indirection buffer and no edge checks.

An item of work is one panel of weights over one block of pixel tiles. A tile's sums stay in registers from the bias
to the store.
"""

from nnkiln.backends.cpu.kernels import small_pairs
from nnkiln.backends.cpu.kernels.epilogue import Epilogue, Pixel, strips_of
from nnkiln.backends.cpu.kernels.operands import pixel_count
from nnkiln.backends.cpu.kernels.packing import PackedContraction
from nnkiln.backends.cpu.kernels.products import Products
from nnkiln.backends.cpu.kernels.tiling import input_offset
from nnkiln.codegen.llvm.builder import Value, constant
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import Expr, Type, clamp, const, loop_index, minimum, unravel, variable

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
        self.block_tiles = self.tiling.block
        # Each tile of a block fetches its share of the next panel, so that memory and multipliers work at once.
        prefetches = kernel.panels.nbytes >= _PREFETCHED_BYTES and self.block_tiles > 1
        self.prefetched_per_step = -(-kernel.panel_step_bytes(isa) // self.block_tiles) if prefetches else 0
        self.sum_element = "float" if kernel.dot.input.is_float else "i32"
        has_surplus = kernel.dot.pairs_steps or kernel.weight_shift
        self.surpluses = self.b.local("i32", self.block_tiles * self.tiling.pixels) if has_surplus else None
        self.opens_block = variable(Type.BOOL)  # no earlier item of this call had the same pixels
        self.byte_layout = small_pairs.Layout(self.tiling.pixels, self.depth.total_steps * kernel.dot.depth)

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

            if kernel.dot.pairs_steps or kernel.dot.needs_small_pairs:
                is_first = b.compare("eq", counter, self.function.begin)
                scope.known[self.opens_block] = b.binary("or", scope.value(panel.equals(0)), is_first)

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
        dot = kernel.dot
        name = f"contraction_{dot.input}_{tiling.pixels}x{self.tile_channels}{'_paired' * dot.pairs_steps}"
        scratch_bytes = block_tiles * self.byte_layout.nbytes if dot.needs_small_pairs else 0
        return self.function.finish(name, item.extent, tiling.cycles, scratch_bytes)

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
        self.epilogue.prefetch(scope, pixels, first_channel, width)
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
        prefetched = self.b.advance(next_panel, share)
        sums = self._sums(scope, products, tile % self.block_tiles, weights, prefetched, initial)
        strips = strips_of(width, self.isa, in_pack_order=kernel.in_pack_order)
        by_pixel = [sums[k * vectors : (k + 1) * vectors] for k in range(tiling.pixels)]
        steps = self.depth.total_steps * (2 if kernel.dot.needs_small_pairs else 1)  # theirs take twice as long
        if steps < _STEPS_FOR_A_LOOP or tiling.pixels < 3:
            self.epilogue.emit(scope, pixels, by_pixel, strips, first_channel, first_lane)
        else:
            self.epilogue.emit_in_a_loop(scope, pixel, by_pixel, strips, first_channel, first_lane)

    def _sums(
        self, scope: Evaluator, products: Products, tile: Expr, weights: Value, prefetched: Value, initial: list[Value]
    ) -> list[Value]:
        """`tile` counts within its block. The first panel to pass over a block prepares its inputs for the others."""
        b, pixels, layout = self.b, self.tiling.pixels, self.byte_layout
        starts = initial * pixels
        if self.surpluses is not None:
            first = b.advance(self.surpluses, scope.index(tile * pixels), "i32")
            places = [b.advance(first, k, "i32") for k in range(pixels)]
            b.when(scope.value(self.opens_block), lambda: list(map(b.store, places, products.surpluses())))
            surpluses = [b.splat(b.load(place, "i32"), self.isa.lanes) for place in places]
            starts = [b.binary("sub", total, surplus) for surplus in surpluses for total in initial]
        if not self.kernel.dot.needs_small_pairs:
            return products.sum(weights, prefetched, starts)
        copy = b.advance(self.function.scratch, scope.index(tile * layout.nbytes))
        b.when(scope.value(self.opens_block), lambda: products.copy_to_bytes(layout, copy))
        return products.sum_of_bytes(layout, copy, weights, prefetched, starts)
