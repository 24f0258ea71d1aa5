"""The driver of a `Chain`: an item is one piece. The stages share its tables and scratch, and are compiled with it."""

import hashlib
from collections.abc import Callable
from dataclasses import replace

from nnkiln.codegen.llvm.builder import INDEX, Value, constant, element_of, index
from nnkiln.codegen.llvm.context import INTERRUPTED
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction, definition
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.codegen.llvm.maps import generate_map
from nnkiln.compiler.ir import Filter, Kernel, const
from nnkiln.compiler.ir.kernels import is_plain_map
from nnkiln.compiler.schedule.chains import ROW_ALIGNMENT, Chain, Ring
from nnkiln.graph.sizes import same, typical


def generate_chain(chain: Chain, isa: Isa, generate: Callable[[Kernel, Isa], KernelCode]) -> KernelCode:
    codes = [
        generate_map(stage, isa, fewest_items=span.images * span.rows) if is_plain_map(stage) else generate(stage, isa)
        for stage, span in zip(chain.stages, chain.spans, strict=True)
    ]
    return _Driver(chain, isa, codes).generate()


class _Driver:
    def __init__(self, chain: Chain, isa: Isa, codes: list[KernelCode]) -> None:
        self.chain, self.codes, self.function = chain, codes, KernelFunction(isa)
        self.b = self.function.b
        self.places = [self.function.reserve(code.places) for code in codes]
        self.symbols = [f"{code.name}_{hashlib.sha256(code.body.encode()).hexdigest()[:12]}" for code in codes]
        self.rings = {at: stage.output for at, stage in enumerate(chain.stages) if isinstance(stage.output, Ring)}
        # Of each ring, the first row that it does not hold yet.
        self.next_rows = {at: self.b.advance(self.function.scratch, at + 1, INDEX) for at in self.rings}

    def generate(self) -> KernelCode:
        chain, codes, function = self.chain, self.codes, self.function
        self.b.for_each(function.begin, function.end, self._piece)
        cycles = sum(code.cycles for code in codes) * typical(chain.repeats)
        own = function.finish(chain.name, chain.piece.extent, cycles, chain.scratch_bytes)
        definitions = map(definition, self.symbols, (code.body for code in codes))
        return replace(own, declarations=(*own.declarations, *definitions, *(d for c in codes for d in c.declarations)))

    def _piece(self, piece: Value) -> None:
        scope = Evaluator(self.function).scope({self.chain.piece: piece})
        for number, span in enumerate(self.chain.spans):
            if number not in self.rings:
                image, begin, end = (scope.index(const(value)) for value in (span.image, span.begin, span.end))
                if number - 1 in self.rings:
                    self._rows(number, piece, image, begin, end)
                else:
                    self._call(number, image, begin, end)

    def _call(self, number: int, image: Value, begin: Value, end: Value) -> None:
        function, b, code, span = self.function, self.b, self.codes[number], self.chain.spans[number]
        each, rest = divmod(code.items, span.images * span.rows)
        if rest:
            raise AssertionError("each part of a stage must have whole items")
        above = b.binary("mul", image, span.rows)
        items = (b.binary("mul", b.binary("add", above, row), each) for row in (begin, end))
        tables = Value("ptr", 1, "%bases"), b.advance(Value("ptr", 1, "%places"), self.places[number], INDEX)
        status = b.call_pointer(f"@{self.symbols[number]}", "i32", 1, *tables, function.scratch, *items)
        if function.isa.polls:
            b.return_if(b.compare("eq", status, INTERRUPTED), INTERRUPTED)
        for problem in code.problems:
            function.fail_if(b.compare("ne", status, 0), problem)

    def _rows(self, number: int, piece: Value, image: Value, begin: Value, end: Value) -> None:
        """Of a stage that reads a ring, which holds the right rows if this thread has just done the piece above."""
        function, b = self.function, self.b
        is_first = b.compare("eq", piece, function.begin)
        is_cold = b.binary("and", is_first, b.compare("eq", b.load(function.scratch, INDEX), 0))
        b.when(b.binary("or", is_cold, b.compare("eq", begin, 0)), self._empty_rings)
        b.for_each(begin, end, lambda y: self._row(number, image, y))

    def _row(self, number: int, image: Value, y: Value) -> None:
        b = self.b
        if number - 1 in self.rings:
            stage, counter = self._reader(number - 1), self.next_rows[number - 1]
            top = b.binary("sub", b.binary("mul", y, stage.window.stride[0]), stage.window.padding[0])
            b.store(counter, b.intrinsic("smax", b.load(counter, INDEX), top))
            b.repeat_while(
                lambda: b.compare("slt", b.load(counter, INDEX), b.binary("add", top, stage.span[0])),
                lambda: self._supply_row(number - 1, image),
            )
        self._call(number, image, y, b.binary("add", y, 1))

    def _supply_row(self, number: int, image: Value) -> None:
        b, ring = self.b, self.rings[number]
        row = b.load(self.next_rows[number], INDEX)
        y, slot = b.binary("sub", row, ring.first_row), b.binary("urem", row, ring.slots)
        b.when(
            b.compare("ult", y, ring.shape[1]),
            lambda: self._row(number, image, y),
            lambda: self._fill_slots(number, slot, b.binary("add", slot, 1)),
        )
        b.store(self.next_rows[number], b.binary("add", row, 1))

    def _empty_rings(self) -> None:
        for number, ring in self.rings.items():
            self.b.store(self.next_rows[number], index(0))
            if not same(self._reader(number).input.shape[2], ring.shape[2]):
                self._fill_slots(number, 0, ring.slots)  # for the halo at the sides

    def _fill_slots(self, number: int, begin: Value | int, end: Value | int) -> None:
        b, reader = self.b, self._reader(number)
        ring = reader.input
        element, lanes = element_of(ring.dtype.numpy), ROW_ALIGNMENT // ring.buffer.element_bytes
        start = b.advance(self.function.scratch, ring.offset, element)
        line = constant(element, reader.input_zero_point, lanes)
        first, last = (b.binary("mul", b.number(slot), ring.strides[1] // lanes) for slot in (begin, end))
        b.for_each(first, last, lambda at: b.store(b.advance(start, b.binary("mul", at, ROW_ALIGNMENT)), line))

    def _reader(self, number: int) -> Filter:
        """Of the ring that a stage writes."""
        stage = self.chain.stages[number + 1]
        assert isinstance(stage, Filter)
        return stage
