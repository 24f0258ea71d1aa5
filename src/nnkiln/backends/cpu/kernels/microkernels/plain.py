"""The plain microkernel: a tile's sums of products over all taps and input channels, a `Dot` for each step."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import ClassVar, NamedTuple

from nnkiln.backends.cpu.kernels.operands import needs_wide_sums
from nnkiln.backends.cpu.kernels.tiling import Costs, Depth, Tiling
from nnkiln.backends.cpu.memory import ALIGNMENT
from nnkiln.codegen.llvm.builder import Value, constant, element_bits, element_of
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.fitted_rescale import FittedRescale
from nnkiln.codegen.llvm.function import KernelFunction
from nnkiln.codegen.llvm.isa import Dot, Isa
from nnkiln.compiler.ir import Buffer, Contraction, Expr, loop_index, unravel
from nnkiln.compiler.ir.kernels import Schedule
from nnkiln.graph import Array
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import exact_quotient, is_symbolic

_LONG_STEP = 256  # lanes of sums, beside which the loop itself costs nothing; unrolling it would cost compile time


@frozen(eq=False, kw_only=True)
class Tiled(Schedule):
    """A contraction runs in tiles of registers, over weights that are packed in panels."""

    microkernel: type["Microkernel"]
    dot: Dot
    depth: Depth
    tiling: Tiling
    panels: Buffer
    steps_per_byte: int  # 2 for int4: an even step's weight in the low bits, and the next step's in the high ones
    weight_shift: int  # taken off each weight in the panels
    in_pack_order: bool
    order: Array  # the channel of each lane, over all groups; of one tile if their number comes at run time
    initial_sums: Buffer | None  # in that order
    fitted: FittedRescale | None  # whose starts they include

    def panel_step_bytes(self, isa: Isa) -> int:
        return self.tiling.vectors * isa.lanes * self.dot.depth * self.panels.element_bytes // self.steps_per_byte

    def reads(self, kernel: Contraction) -> list[Buffer]:
        return [kernel.input.buffer, self.panels, *kernel.loaded]


class Tile(NamedTuple):
    number: Expr  # within its block
    bases: Sequence[Value]  # the distinct pointers to the inputs of its pixels
    places: Sequence[tuple[int, int]]  # for each pixel, which it uses and how many elements further on it starts
    initial: Value | None = None  # where the first sums lie


class Factors(NamedTuple):
    """Each loads when it is first asked, so a microkernel decides the order."""

    inputs: Callable[[int, int], list[Value]]  # by pixel and step: what `Dot.spread` gives
    weights: Callable[[int, int], Value]  # by step and register
    reloaded: Callable[[int, int], Value]  # the same, from memory each time


class Microkernel:
    """An instance writes the inner loops of one kernel. The class tells packing and tiling what they need to know."""

    suffix: ClassVar[str] = ""  # of the kernel's name
    costs: ClassVar[Costs] = Costs()
    widens_weights: ClassVar[bool] = True  # as it loads them, so that they may be stored narrower than the `Dot` takes
    passes: ClassVar[int] = 1  # over the inputs, roughly
    most_unrolled: ClassVar[int] = 2  # steps

    @staticmethod
    def suits(kernel: Contraction, run: int, has_scratch: bool) -> bool:
        """`run` inputs lie side by side. What follows them may be any number."""
        return True

    @staticmethod
    def weight_shift(kernel: Contraction) -> int:
        return 0

    @staticmethod
    def surplus_of_weights(panels: Array) -> Array | int:
        """By how much the sum of each [batch, lane] comes out too large."""
        return 0

    def __init__(
        self, function: KernelFunction, kernel: Contraction, tiled: Tiled, prefetched: Callable[[int], int]
    ) -> None:
        self.function, self.b, self.isa = function, function.b, function.isa
        self.kernel, self.tiled, self.dot = kernel, tiled, tiled.dot
        self.step_bytes = tiled.panel_step_bytes(function.isa)
        self.prefetched = prefetched  # the bytes in each step, for a tile of so many pixels

    def scratch_bytes(self) -> int:
        return 0

    def start_item(self, scope: Evaluator, item: Value, panel: Expr) -> None:
        """An item is one panel over one block of tiles."""

    def starts(self, scope: Evaluator, tile: Tile, initial: list[Value]) -> list[Value]:
        return initial * len(tile.places)

    def sums(
        self, scope: Evaluator, tile: Tile, weights: Value, prefetched: Value, initial: list[Value]
    ) -> list[Value]:
        """The registers of each pixel in turn. Those of every pixel start from `initial`."""
        b, is_wide, fresh = (
            self.b,
            needs_wide_sums(self.kernel),
            self._regrouped(tile, self.starts(scope, tile, initial)),
        )
        steps = self.tiled.depth.steps

        def add_run(starts: list[Value], carried: list[Value]) -> list[Value]:
            row, ahead, *sums = self.run(tile, starts, steps, [*carried[:2], *fresh] if is_wide else carried)
            if is_wide:
                sums = [b.binary("add", t, b.convert("sext", s, "i64")) for t, s in zip(carried[2:], sums, strict=True)]
            return [row, ahead, *sums]

        totals = [constant("i64", 0, self.isa.lanes)] * len(fresh) if is_wide else fresh
        return self._regrouped(tile, self.over_runs(tile, add_run, [weights, prefetched, *totals])[2:])

    def inputs_at(self, tile: Tile, starts: Sequence[Value], along: Value, count: int) -> list[Value]:
        """`count` neighbours for each pixel."""
        b, element = self.b, element_of(self.kernel.input.dtype.numpy)
        bases = [b.advance(start, along, element) for start in starts]
        return [b.load(b.advance(bases[base], distance, element), element, count) for base, distance in tile.places]

    def over_runs(
        self, tile: Tile, body: Callable[[list[Value], list[Value]], list[Value]], carried: list[Value]
    ) -> list[Value]:
        """carried = body(the bases, moved to the run's start; carried) for each run of neighbouring inputs."""
        kernel, depth, b = self.kernel, self.tiled.depth, self.b
        run = loop_index(depth.rows * depth.columns * depth.parts)
        if run.extent == 1:
            return body(list(tile.bases), carried)
        y, x, part = unravel(run, (depth.rows, depth.columns, depth.parts))
        strides, dilation = kernel.input.strides, kernel.window.dilation
        start = y * (dilation[0] * strides[1]) + x * (dilation[1] * strides[2]) + part * depth.steps * self.dot.depth

        def iterate(counter: Value, carried: list[Value]) -> list[Value]:
            offset = Evaluator(self.function).scope({run: counter}).index(start)
            return body([b.advance(base, offset, element_of(kernel.input.dtype.numpy)) for base in tile.bases], carried)

        return b.loop(0, run.extent, iterate, carried)

    def _regrouped(self, tile: Tile, sums: list[Value]) -> list[Value]:
        dot, vectors, sums = self.dot, len(sums) // len(tile.places), list(sums)
        for first in range(0, len(sums), dot.pixels * vectors):
            for vector in range(vectors):
                together = slice(first + vector, first + dot.pixels * vectors, vectors)
                sums[together] = dot.regroup(self.b, sums[together])
        return sums

    def run(self, tile: Tile, starts: list[Value], steps: int, carried: list[Value]) -> list[Value]:
        """Advances the weights, the prefetch and the sums over inputs that lie side by side."""
        b, dot = self.b, self.dot
        element = element_of(dot.input.numpy)
        most = self.most_unrolled
        unroll = next(count for count in (most, 2, 3, 1) if exact_quotient(steps, count) is not None)
        is_long = (len(carried) - 2) * self.isa.lanes >= _LONG_STEP and not dot.input.is_float  # floats would lose 2%
        if is_long and most == 2 and self.tiled.steps_per_byte == 1:
            unroll = 1
        unroll = unroll if self.isa.unrolls else self.tiled.steps_per_byte
        fetched = unroll * self.prefetched(len(tile.places))
        lines = self.lines_to_fetch(unroll, fetched)

        def add_steps(along: Value, carried: list[Value]) -> list[Value]:
            weights, ahead, *sums = carried
            for line in lines:
                b.prefetch(b.advance(ahead, line), level=2)
            sums = self.steps(tile, [b.advance(pointer, along, element) for pointer in starts], weights, sums, unroll)
            following = b.advance(weights, unroll * self.step_bytes)
            return [following, b.advance(ahead, fetched), *sums]

        return b.loop(0, steps * dot.depth, add_steps, carried, step=unroll * dot.depth)

    def lines_to_fetch(self, steps: int, fetched: int) -> list[int]:
        if not is_symbolic(fetched):
            return list(range(0, fetched, ALIGNMENT))
        count = -(-steps * self.step_bytes // (2 * ALIGNMENT))  # enough for a tile that is half of its block
        return [fetched * k // count for k in range(count)]

    def steps(self, tile: Tile, bases: Sequence[Value], weights: Value, sums: list[Value], count: int) -> list[Value]:
        b, dot, lanes = self.b, self.dot, self.isa.lanes

        @cache
        def inputs(pixel: int, step: int) -> list[Value]:
            (base, distance), element = tile.places[pixel], element_of(dot.input.numpy)
            return dot.spread(b, [b.advance(bases[base], distance + step * dot.depth, element)], lanes, 1)

        stored, size = self.tiled.panels.dtype.numpy, lanes * dot.depth

        @cache
        def place_of_weights(step: int, number: int) -> Value:
            return b.advance(weights, step * self.step_bytes + number * size * stored.itemsize)

        @cache
        def stored_weights(step: int, number: int) -> Value:
            return b.load(place_of_weights(step, number), element_of(stored), size)

        def reloaded(step: int, number: int) -> Value:
            return b.load(place_of_weights(step, number), element_of(stored), size, afresh=True)

        @cache
        def register_of_weights(step: int, number: int) -> Value:
            place, element = step % self.tiled.steps_per_byte, element_of(dot.weight.numpy)
            value = stored_weights(step - place, number)
            if self.tiled.steps_per_byte == 2:
                bits = element_bits(element)
                value = b.convert("sext", value, f"i{bits}")
                value = (
                    b.binary("ashr", value, 4)
                    if place
                    else b.binary("ashr", b.binary("shl", value, bits - 4), bits - 4)
                )
            return b.convert(
                "sext" if not dot.weight.is_float else "fpext" if value.is_float else "sitofp", value, element
            )

        return self.multiply(Factors(inputs, register_of_weights, reloaded), len(tile.places), sums, count)

    def multiply(self, factors: Factors, pixels: int, sums: list[Value], count: int) -> list[Value]:
        """Adds `count` steps to `sums`."""
        b, dot, vectors = self.b, self.dot, len(sums) // pixels
        # The shorter side of the tile stays in registers while the longer one passes by.
        pairs = [(pixel, vector) for pixel in range(pixels) for vector in range(vectors)]
        if vectors > pixels:
            pairs.sort(key=lambda pair: pair[1])
        for step in range(count):
            for pixel, vector in pairs:
                at, weights = pixel * vectors + vector, factors.weights(step, vector)
                sums[at] = dot.accumulate(b, sums[at], factors.inputs(pixel, step)[0], weights)
        return sums
