"""Chooses a contraction's register tile and cache block from a small model of the core.

A tile is `pixels` × `vectors` registers of sums. One step of its inner loop loads `vectors` registers of weights,
broadcasts `pixels` inputs and multiplies each pair. The model counts two multiplies and one and a half loads a cycle.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

from nnkiln.backends.cpu.kernels.operands import needs_wide_sums, pixel_count, products_per_partial_sum
from nnkiln.codegen.llvm.isa import Dot, Isa
from nnkiln.compiler.ir import Contraction, Expr, View, loop_index, unravel
from nnkiln.compiler.ir.rewrite import stride_along
from nnkiln.compiler.schedule.chains import Ring
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import interval, is_one, is_symbolic, same, typical

_L1_BYTES = 24 << 10  # what a kernel may count on, of the smallest caches in use
_L2_BYTES = 192 << 10
_REUSING = 0.9  # a second copy of the weights must gain a tenth, by this model
_MOST_POINTERS = 8  # that stay in general registers through the inner loop
_FEWEST_PIXELS_IN_A_BAND = 12
_COST_OF_A_MOVED_BYTE = 4  # between cores, in bytes of weights, which are prefetched
_USUAL_PIXELS = 48  # at least, where their number comes at run time
_WASTED_PIXELS = 2  # on average, by the tiles at the end of such a line


@frozen
class Depth:
    """The products of one output as runs that lie side by side in the input: a tap each, or a whole row of taps."""

    rows: int
    columns: int
    run: int  # elements
    parts: int  # of a run, after each of which the int32 sums are added to int64 ones
    steps: int  # of the inner loop, in each part; the weights past the run's end are zero

    @staticmethod
    def of(kernel: Contraction, dot: Dot) -> "Depth":
        rows, columns = kernel.taps
        run = kernel.depth
        if same(kernel.input.strides[2] * kernel.window.dilation[1], run):
            columns, run = 1, run * columns
        steps = -(-run // dot.depth)
        steps += -steps % dot.steps_per_load if dot.rotates else 0
        if dot.steps_at_once > 1:
            steps += -steps % -(-steps // dot.steps_at_once)
        parts = -(-steps // (products_per_partial_sum(kernel) // dot.depth)) if needs_wide_sums(kernel) else 1
        return Depth(rows, columns, run, parts, -(-steps // parts))

    @property
    def total_steps(self) -> int:
        return self.rows * self.columns * self.parts * self.steps


@frozen
class Costs:
    """What a microkernel tells the model of itself. The defaults are the plain one's."""

    step: float = 1  # of the time of a plain step
    finishing: float = 0  # further cycles for each register of integer sums
    tile: float = 0  # further cycles for each tile
    preparing: Callable[[int, int, int], float] = lambda pixels, steps, lanes: 0  # cycles for a tile, for all panels
    most_pixels: int = 12  # a taller tile saves no loads worth having
    most_vectors: int = 8
    held_registers: int = 0  # of operands, if that does not follow from the tile
    most_in_a_block: int = 0  # pixels, if there is a limit

    def held(self, rows: int, columns: int) -> int:
        return (self.held_registers or min(rows, columns)) + 1

    def besides_products(self, rows: int, columns: int, loads: float, dot: Dot) -> float:
        """Cycles in a step. Loads are not quite free, which breaks ties."""
        return loads / 16

    def besides_steps(self, rows: int, columns: int, dot: Dot) -> float:
        return self.tile


@frozen
class Tiling:
    pixels: int
    vectors: int
    line: int  # tiles cover this many consecutive pixels at a time; the last tile of a line overlaps the one before
    block: int  # tiles that pass over all the weights together
    most_tiles: int  # in a block, at any size
    cycles: float

    @property
    def tiles_per_line(self) -> int:
        return -(-self.line // self.pixels)


def input_offset(kernel: Contraction, pixel: Sequence[Expr]) -> Expr:
    """Of the first tap of an output pixel."""
    (batch, y, x), window = pixel, kernel.window
    return kernel.input.offset_of(
        (batch, y * window.stride[0] - window.padding[0], x * window.stride[1] - window.padding[1], 0)
    )


def choose_tiling(
    kernel: Contraction, isa: Isa, dot: Dot, costs: Costs, threads: int = 1, packed_for: Collection[int] = ()
) -> Tiling:
    """The weights are already `packed_for` tiles of so many vectors. No result depends on which is taken."""
    steps, pixels, width = typical(Depth.of(kernel, dot).total_steps), pixel_count(kernel), kernel.output.shape[2]
    usual_pixels = max(typical(pixels), _USUAL_PIXELS * is_symbolic(pixels))
    vectors = 1 if is_symbolic(kernel.output.shape[3]) else -(-kernel.output.shape[3] // kernel.groups // isa.lanes)
    flat = loop_index(pixels)
    at = unravel(flat, kernel.output.shape[:3])
    scattered_input = stride_along(input_offset(kernel, at), flat) is None
    scattered_output = stride_along(kernel.output.offset_of((*at, 0)), flat) is None
    by_rows = isinstance(kernel.input, Ring) or isinstance(kernel.output, Ring)
    is_float = dot.input.is_float
    register_bytes = 4 * isa.lanes
    weight_bytes = steps * vectors * register_bytes * kernel.groups
    lines = [width] if by_rows or same(width, pixels) else [width, pixels]  # the second crosses rows
    bands = threads if shares_by_pixels(kernel, weight_bytes, threads) else 1

    def tile_cycles(rows: int, columns: int, addressing: int) -> float:
        products, loads = rows * columns, rows / dot.steps_per_load + columns * dot.pixels
        streams_weights = steps * columns * register_bytes > _L1_BYTES // 2
        step = max(products / 2 + costs.besides_products(rows, columns, loads, dot), loads / 1.5, dot.latency * 1.2)
        step *= costs.step
        step += columns * register_bytes / 256 if streams_weights else 0
        finishing = products * (1 if is_float else 3 + costs.finishing) + rows * addressing
        return steps * step + 16 + costs.besides_steps(rows, columns, dot) + finishing

    def tiles_of(line: int, rows: int) -> float:
        if not is_symbolic(pixels):
            tiles = -(-line // rows) * (pixels // line)
            return tiles + -tiles % bands
        length = usual_pixels if line is pixels else typical(line)
        return usual_pixels / length * ((length + _WASTED_PIXELS) / rows if is_symbolic(line) else -(-line // rows))

    def candidates() -> Iterator[tuple[float, int, int, int]]:
        for number, line in enumerate(lines):
            addressing = 2 * (scattered_input + scattered_output) if number else 0
            most_rows = min(costs.most_pixels, _MOST_POINTERS) if number and scattered_input else costs.most_pixels
            for rows in range(dot.pixels, min(interval(line)[1], most_rows) + 1, dot.pixels):
                for columns in range(1, min(vectors, costs.most_vectors) + 1):
                    if rows * columns + costs.held(rows, columns) + dot.temporaries > isa.registers:
                        break
                    whole, rest = divmod(vectors, columns)
                    cycles = costs.preparing(rows, steps, isa.lanes) + whole * tile_cycles(rows, columns, addressing)
                    cycles += tile_cycles(rows, rest, addressing) * 1.02 if rest else 0  # and more code to compile
                    yield cycles * tiles_of(line, rows), rows, columns, number

    cycles, rows, columns, number = min(candidates(), key=lambda c: (c[0] * (_REUSING if c[2] in packed_for else 1), c))
    line = lines[number]
    block = -(-line // rows) if by_rows else _block(kernel, rows, weight_bytes)
    if costs.most_in_a_block and block * rows > costs.most_in_a_block:
        block, cycles = costs.most_in_a_block // rows, math.inf if by_rows else cycles
    tiles = -(-line // rows) * (pixels // line)
    most_tiles = min(interval(block)[1], costs.most_in_a_block // rows) if costs.most_in_a_block else block
    if not (by_rows and is_symbolic(tiles)):
        blocks = -(-tiles // block)
        block = -(-tiles // (blocks + -blocks % bands))
    most_tiles = most_tiles if is_symbolic(block) else block
    if is_symbolic(kernel.output.shape[3]):
        cycles *= typical(kernel.output.shape[3]) / isa.lanes
    cycles *= typical(pixels) / usual_pixels * kernel.groups * typical(kernel.weights.shape[0])
    return Tiling(rows, columns, line, block, most_tiles, cycles)


def shares_by_pixels(kernel: Contraction, weight_bytes: int, threads: int) -> bool:
    """Threads that take a band of pixels each keep their activations to themselves, but all read every weight."""
    moved_bytes = sum(typical(view.size) * view.buffer.element_bytes for view in (kernel.input, kernel.output))
    has_enough = is_one(kernel.weights.shape[0]) and typical(pixel_count(kernel)) >= _FEWEST_PIXELS_IN_A_BAND * threads
    return has_enough and weight_bytes < _COST_OF_A_MOVED_BYTE * moved_bytes


def _block(kernel: Contraction, tile_pixels: int, weight_bytes: int) -> int:
    """Small weights are read again for few pixels, which then stay in L1; large ones for as many as L2 holds."""

    def pixel_bytes(view: View) -> int:
        return typical(view.shape[3]) * view.buffer.element_bytes

    tile_bytes = tile_pixels * (
        pixel_bytes(kernel.input) * math.prod(kernel.window.stride) + pixel_bytes(kernel.output)
    )
    if weight_bytes <= _L1_BYTES:
        return max(_L1_BYTES // 2 // tile_bytes, 2)
    return max(_L2_BYTES // tile_bytes, 12)
