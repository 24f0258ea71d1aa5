"""What the microkernels share that look at a tile's inputs once, for all the panels that then pass over it."""

import math
from collections.abc import Callable

from nnkiln.backends.cpu.kernels.microkernels.plain import Microkernel, Tile, Tiled
from nnkiln.codegen.llvm.builder import Value, constant
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelFunction
from nnkiln.compiler.ir import Contraction, Expr, Type, variable

FEW_PIXELS = 7  # so few wait for their weights, not for the multipliers


class Preparing(Microkernel):
    """A pixel's sums may come out too large by a surplus: the sum of its inputs, each times one of their `factors`."""

    widens_weights = False
    surplus_repeats = 1  # neighbouring lanes that get the same product

    def __init__(
        self, function: KernelFunction, kernel: Contraction, tiled: Tiled, prefetched: Callable[[int], int]
    ) -> None:
        super().__init__(function, kernel, tiled, prefetched)
        pixels = tiled.tiling.most_tiles * tiled.tiling.pixels
        self._surpluses = self.b.local("i32", pixels) if self.has_surplus() else None
        self._opens_block = variable(Type.BOOL)  # no earlier item of this call had the same pixels

    def has_surplus(self) -> bool:
        raise NotImplementedError

    def factors(self, inputs: Value) -> Value:
        raise NotImplementedError

    def start_item(self, scope: Evaluator, item: Value, panel: Expr) -> None:
        is_first = self.b.compare("eq", item, self.function.begin)
        scope.known[self._opens_block] = self.b.binary("or", scope.value(panel.equals(0)), is_first)

    def prepare(self, scope: Evaluator, tile: Tile, work: Callable[[], object]) -> None:
        """The first panel to pass over a block does the work for the others; but for low tiles, each does."""
        self.b.when(scope.value(self._opens_block | (len(tile.places) < self.tiled.tiling.pixels)), work)

    def starts(self, scope: Evaluator, tile: Tile, initial: list[Value]) -> list[Value]:
        if self._surpluses is None:
            return super().starts(scope, tile, initial)
        b = self.b
        first = b.advance(self._surpluses, scope.index(tile.number * self.tiled.tiling.pixels), "i32")
        places = [b.advance(first, k, "i32") for k in range(len(tile.places))]
        self.prepare(scope, tile, lambda: list(map(b.store, places, self._summed_surpluses(tile))))
        surpluses = [b.splat(b.load(place, "i32"), self.isa.lanes) for place in places]
        return [b.binary("sub", total, surplus) for surplus in surpluses for total in initial]

    def _summed_surpluses(self, tile: Tile) -> list[Value]:
        b, run, dot = self.b, self.tiled.depth.run, self.isa.word_dot
        width = math.gcd(run, 2 * self.isa.lanes)

        def add_run(starts: list[Value], totals: list[Value]) -> list[Value]:
            def add_load(along: Value, totals: list[Value]) -> list[Value]:
                pairs = zip(totals, self.inputs_at(tile, starts, along, width), strict=True)
                return [dot.accumulate(b, total, inputs, self.factors(inputs)) for total, inputs in pairs]

            return b.loop(0, run, add_load, totals, step=width)

        totals = self.over_runs(tile, add_run, [constant("i32", 0, width // dot.depth)] * len(tile.places))
        totals = [b.shuffle(total, range(0, total.lanes, self.surplus_repeats)) for total in totals]
        return [b.call(f"llvm.vector.reduce.add.{total.suffix}", "i32", 1, total) for total in totals]
