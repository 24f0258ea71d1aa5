"""Arm's microkernel. Each pixel holds a register or two of inputs for several steps, while the weights stream past.

Weights that span no more than int8 does, as those of a uint8 model, are shifted into it. Each sum then starts from that
shift times the sum of its pixel's inputs.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import ClassVar

from nnkiln.backends.cpu.kernels.microkernels.plain import Microkernel, Tile
from nnkiln.backends.cpu.kernels.operands import shift_into_int8
from nnkiln.backends.cpu.kernels.streams import REGISTER_BYTES, Stream, copies, one_ahead
from nnkiln.backends.cpu.kernels.tiling import Costs
from nnkiln.codegen.llvm.builder import Value, constant, constant_vector, element_of
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.isa import Dot
from nnkiln.compiler.ir import Contraction, Expr, Type, variable
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import exact_quotient, is_symbolic

_REGISTERS = 32
_LONGEST_ROUND = 200  # instructions that multiply. More would only take longer to compile.
_MOST_KEPT_PIXELS = 2048  # whose sums of inputs are on the stack


@frozen
class _Costs(Costs):
    most_pixels: int = 8  # only 16 registers can give a 16-bit lane
    weight_registers: int = 4  # that one instruction loads
    load: float = 0.12  # cycles for a register, besides its share of an instruction

    def held(self, rows: int, columns: int) -> int:
        return rows + self.weight_registers

    def input_registers(self, rows: int, columns: int, dot: Dot) -> int:
        """For each pixel."""
        fits = rows * (columns + 2) + self.weight_registers + dot.temporaries <= _REGISTERS
        instructions = 2 * dot.steps_per_load * rows * columns * (3 if dot.rotates else 1)
        return 2 if fits and instructions <= _LONGEST_ROUND else 1

    def besides_products(self, rows: int, columns: int, loads: float, dot: Dot) -> float:
        steps = dot.steps_per_load * self.input_registers(rows, columns, dot)
        instructions = (rows + 3) / steps + columns * dot.pixels / self.weight_registers
        return instructions / 2 + loads * self.load + rows * (dot.pixels > 1 or dot.rotates) / 4

    def besides_steps(self, rows: int, columns: int, dot: Dot) -> float:
        """Integer sums are narrowed two registers at a time, and stored four."""
        is_integer = dot.input.is_integer
        return rows * (1 + is_integer * (columns % 2 * 2 + -columns % 4 / 2) + columns * (dot.pixels - 1))


class ByLane(Microkernel):
    costs: ClassVar[_Costs] = _Costs()

    @staticmethod
    def weight_shift(kernel: Contraction) -> int:
        return shift_into_int8(kernel) if kernel.input.dtype.bits == 8 else 0

    def start_item(self, scope: Evaluator, item: Value, panel: Expr) -> None:
        tiling, self._kept = self.tiled.tiling, None
        pixels = tiling.most_tiles * tiling.pixels
        if self.tiled.weight_shift and not is_symbolic(pixels, tiling.line) and pixels <= _MOST_KEPT_PIXELS:
            self._kept, self._opens_block = self.b.local("i32", pixels), variable(Type.BOOL)
            is_first = self.b.compare("eq", item, self.function.begin)
            scope.known[self._opens_block] = self.b.binary("or", scope.value(panel.equals(0)), is_first)

    def sums(
        self, scope: Evaluator, tile: Tile, weights: Value, prefetched: Value, initial: list[Value]
    ) -> list[Value]:
        """Offsets are short on Arm, so each base moves to its first pixel."""
        b, element, firsts = self.b, element_of(self.dot.input.numpy), dict(reversed(tile.places))
        bases = [
            b.opaque(b.advance(base, firsts[k], element)) if firsts[k] else base for k, base in enumerate(tile.bases)
        ]
        near = tile._replace(bases=bases, places=[(base, distance - firsts[base]) for base, distance in tile.places])
        return super().sums(scope, near, weights, prefetched, initial)

    def starts(self, scope: Evaluator, tile: Tile, initial: list[Value]) -> list[Value]:
        b, pixels = self.b, len(tile.places)
        if not self.tiled.weight_shift:
            if not self.isa.is_in_order and tile.initial and self.dot.pixels == 1 and len(initial) > 1:
                return copies(b, tile.initial, initial[0].element, len(initial), pixels)
            return initial * pixels
        if self._kept is None:
            lacks = self._lacks(tile)
        else:  # the first panel to pass over a block does the work for the others
            first = b.advance(self._kept, scope.index(tile.number * pixels), "i32")
            places = [b.advance(first, k, "i32") for k in range(pixels)]
            b.when(scope.value(self._opens_block), lambda: list(map(b.store, places, self._lacks(tile))))
            lacks = [b.load(place, "i32") for place in places]
        return [b.binary("add", total, spread) for spread in (b.splat(lack, 4) for lack in lacks) for total in initial]

    def _lacks(self, tile: Tile) -> list[Value]:
        """What each pixel's sums lack through the shift."""
        b, dot = self.b, self.isa.byte_dot or self.dot
        whole, rest = divmod(self.tiled.depth.run, REGISTER_BYTES)

        def add_run(starts: list[Value], totals: list[Value]) -> list[Value]:
            def add_load(along: Value, totals: list[Value], count: int = REGISTER_BYTES) -> list[Value]:
                ones = constant_vector("i8", [k < count for k in range(REGISTER_BYTES)])
                pairs = zip(totals, self.inputs_at(tile, starts, along, REGISTER_BYTES), strict=True)
                return [dot.accumulate(b, total, inputs, ones) for total, inputs in pairs]

            totals = b.loop(0, whole * REGISTER_BYTES, add_load, totals, step=REGISTER_BYTES) if whole else totals
            return add_load(b.number(whole * REGISTER_BYTES), totals, rest) if rest else totals

        totals = self.over_runs(tile, add_run, [constant("i32", 0, 4)] * len(tile.places))
        sums = (b.call("llvm.vector.reduce.add.v4i32", "i32", 1, total) for total in totals)
        return [b.binary("mul", total, self.tiled.weight_shift) for total in sums]

    def run(self, tile: Tile, starts: list[Value], steps: int, carried: list[Value]) -> list[Value]:
        b, dot, pixels = self.b, self.dot, len(tile.places)
        element, others = element_of(dot.input.numpy), len(carried)
        held = self.costs.input_registers(pixels, (others - 2) // pixels, dot)
        each = dot.steps_per_load * held
        if is_symbolic(steps):
            each = next(count for count in (each, dot.steps_per_load, 2, 1) if exact_quotient(steps, count) is not None)
        rounds, rest = (steps // each, 0) if is_symbolic(steps) else divmod(steps, each)

        def from_bases(bases: Sequence[Value]) -> list[Value]:
            return [b.advance(bases[base], distance, element) for base, distance in tile.places]

        if not is_symbolic(rounds) and rounds < 2:
            return self._round(from_bases(starts), steps, held, carried)

        def add_round(carried: list[Value]) -> list[Value]:
            moving, further = carried[:-others], each * dot.depth
            if held > 1:
                results = self._round(moving, each, held, carried[-others:], moves=True)
                return [*moving, *results]
            results = self._round(from_bases(moving), each, held, carried[-others:])
            return [*(b.advance(base, further, element) for base in moving), *results]

        # A load of two registers reaches only 1 KB from its pointer, so each pixel then has its own.
        moving = list(map(b.opaque, from_bases(starts))) if held > 1 else starts
        carried = b.count_down(rounds, add_round, [*moving, *carried])
        moving, carried = carried[:-others], carried[-others:]
        return self._round(moving if held > 1 else from_bases(moving), rest, held, carried) if rest else carried

    def _round(
        self, pointers: list[Value], count: int, held: int, carried: list[Value], *, moves: bool = False
    ) -> list[Value]:
        """`count` steps. It `moves` the `pointers` past them, in place."""
        (weights, ahead, *sums), b, dot, pixels = carried, self.b, self.dot, len(pointers)
        fetched, vectors = count * self.prefetched(pixels), len(sums) // pixels
        wave = dot.temporaries if dot.rotates and self.isa.is_in_order else 1
        stream = Stream(b, weights, element_of(self.tiled.panels.dtype.numpy))
        by_step = zip(self._weights(stream, count, vectors), self._inputs(pointers, count, held, moves), strict=True)
        for registers, inputs in by_step:
            products = (
                ((k * dot.pixels + number % dot.pixels) * vectors + number // dot.pixels, own, register)
                for number, register in enumerate(registers)
                for k, own in enumerate(inputs)
            )
            while some := list(islice(products, wave)):
                places, *factors = zip(*some, strict=True)
                for at, total in zip(
                    places, dot.accumulate_each(b, [sums[at] for at in places], *factors), strict=True
                ):
                    sums[at] = total
        for line in self.lines_to_fetch(count, fetched):
            b.prefetch(b.advance(ahead, line), level=2)
        return [stream.pointer, b.advance(ahead, fetched), *sums]

    def _inputs(self, pointers: list[Value], count: int, held: int, moves: bool) -> Iterator[Sequence[Value]]:
        """For each step, what each pixel, or each pair, multiplies. Only integers have room to read past the end."""
        b, dot, element = self.b, self.dot, element_of(self.dot.input.numpy)
        loads, step = [], 0
        while left := max(count - step, 0):
            fitting = 1 << (left.bit_length() - 1 if dot.input.is_float else (left - 1).bit_length())
            loads.append((step, min(dot.steps_per_load, fitting)))
            step += loads[-1][1]
        for first in range(0, len(loads), held):
            together, spreads = loads[first : first + held], []
            for pixel in range(0, len(pointers), dot.pixels):
                own = pointers[pixel : pixel + dot.pixels]
                places = [[b.advance(pointer, step * dot.depth, element) for pointer in own] for step, _ in together]
                spreads.append([dot.spread(b, at, 4, some) for at, (_, some) in zip(places, together, strict=True)])
                if moves:
                    pointers[pixel : pixel + dot.pixels] = (b.advance(p, count * dot.depth, element) for p in own)
            for number, (step, some) in enumerate(together):
                inputs: list[Value] = []
                for place in range(min(some, count - step)):
                    is_turned = dot.rotates and place
                    inputs = [dot.turned(b, x) for x in inputs] if is_turned else [s[number][place] for s in spreads]
                    yield inputs

    def _weights(self, stream: Stream, count: int, vectors: int) -> Iterator[Iterator[Value]]:
        """For each step, its weights as the multiplies take them."""
        b, dot, tiled = self.b, self.dot, self.tiled
        element, packed = element_of(dot.weight.numpy), tiled.steps_per_byte
        size, pieces, stride = 4 * dot.depth // dot.pixels, vectors * dot.pixels, self.step_bytes * packed
        used, at_once = stride * vectors // tiled.tiling.vectors, self.costs.weight_registers

        def registers() -> Iterator[Value]:
            is_dense = used == stride  # the last panel may be narrower than its room
            for nbytes, onward in [(used * count // packed,) * 2] if is_dense else [(used, stride)] * (count // packed):
                yield from stream.read(nbytes, at_once, onward)

        def in_pieces() -> Iterator[Value]:
            for register in one_ahead(registers()) if self.isa.is_in_order else registers():
                operation = "sext" if dot.weight.is_integer else "fpext" if register.is_float else "sitofp"
                yield from b.split(b.convert(operation, register, element), size)

        source = in_pieces()
        for _ in range(count // packed):
            if packed == 1:
                yield (next(source) for _ in range(pieces))
                continue
            both, unused = [next(source) for _ in range(pieces)], dot.weight.bits - 4
            yield (b.binary("ashr", b.binary("shl", pair, unused), unused) for pair in both)
            yield (b.binary("ashr", pair, 4) for pair in both)
        next(source, None)  # which moves the pointer to its end


class InOrder(ByLane):
    """For a core that waits for each load in turn, and takes two cycles for each register of it."""

    suffix = "_in_order"
    costs = _Costs(weight_registers=2, load=0.6)
