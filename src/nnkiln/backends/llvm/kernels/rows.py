"""The driver of a row chain. For each output row it asks each kernel for the rows that the next one still lacks."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from nnkiln.backends.llvm.builder import INDEX, Value, constant, element_of, index
from nnkiln.backends.llvm.function import KernelCode, KernelFunction, definition
from nnkiln.backends.llvm.isa.base import Isa
from nnkiln.compiler.ir import Kernel
from nnkiln.compiler.rows import ROW_ALIGNMENT, Ring, RowChain, row_span


def generate_row_chain(kernel: RowChain, isa: Isa, generate: Callable[[Kernel], KernelCode]) -> KernelCode:
    stages = kernel.stages
    parts = [generate(stage) for stage in stages]
    symbols = [f"{part.name}_{hashlib.sha256(part.body.encode()).hexdigest()[:12]}" for part in parts]
    places = list(accumulate((2 * len(part.buffers) for part in parts), initial=0))
    function = KernelFunction(isa)
    b = function.b
    next_rows = [b.local(INDEX) for _ in stages[1:]]  # of each ring, the first that it does not hold yet

    def call(number: int, begin: Value | int, end: Value | int) -> None:
        tables = Value("ptr", 1, "%bases"), b.advance(Value("ptr", 1, "%places"), places[number], INDEX)
        status = b.call_pointer(f"@{symbols[number]}", "i32", 1, *tables, function.scratch, index(begin), index(end))
        for problem in parts[number].problems:
            function.fail_if(b.compare("ne", status, 0), problem)

    def compute_row(number: int, image: Value, y: Value) -> None:
        stage = stages[number]
        if number:
            top = b.binary("sub", b.binary("mul", y, stage.window.stride[0]), stage.window.padding[0])
            counter = next_rows[number - 1]
            b.store(counter, b.intrinsic("smax", b.load(counter, INDEX), top))
            b.repeat_while(
                lambda: b.compare("slt", b.load(counter, INDEX), b.binary("add", top, row_span(stage))),
                lambda: supply_row(number - 1, image),
            )
        batch, height = stage.output.shape[:2]
        items = parts[number].items // (batch * height)
        first = b.binary("mul", b.binary("add", b.binary("mul", image, height), y), items)
        call(number, first, b.binary("add", first, items))

    def supply_row(number: int, image: Value) -> None:
        ring, row = stages[number].output, b.load(next_rows[number], INDEX)
        assert isinstance(ring, Ring)
        y, slot = b.binary("sub", row, ring.first_row), b.binary("urem", row, ring.slots)
        b.when(
            b.compare("ult", y, ring.shape[1]),
            lambda: compute_row(number, image, y),
            lambda: fill_slots(number, slot, b.binary("add", slot, 1)),
        )
        b.store(next_rows[number], b.binary("add", row, 1))

    def fill_slots(number: int, begin: Value | int, end: Value | int) -> None:
        ring = stages[number + 1].input
        element, lanes = element_of(ring.dtype.numpy), ROW_ALIGNMENT // ring.buffer.element_bytes
        start, line = (
            b.advance(function.scratch, ring.offset, element),
            constant(element, stages[number + 1].input_zero_point, lanes),
        )
        first, last = (b.binary("mul", index(slot), ring.strides[1] // lanes) for slot in (begin, end))
        b.for_each(first, last, lambda at: b.store(b.advance(start, b.binary("mul", at, ROW_ALIGNMENT)), line))

    def emit_band(item: Value) -> None:
        image, band = b.binary("udiv", item, kernel.bands), b.binary("urem", item, kernel.bands)
        for number, counter in enumerate(next_rows):
            b.store(counter, index(0))
            if stages[number + 1].input.shape[2] > stages[number].output.shape[2]:
                fill_slots(number, 0, row_span(stages[number + 1]))  # for the halo at the sides
        height = kernel.output.shape[1]
        begin, end = (b.binary("udiv", b.binary("mul", b.binary("add", band, k), height), kernel.bands) for k in (0, 1))
        b.for_each(begin, end, lambda y: compute_row(len(stages) - 1, image, y))

    b.for_each(function.begin, function.end, emit_band)
    last_ring = stages[-1].input.buffer
    scratch_bytes = last_ring.nbytes + max(stage.input.buffer.slack_bytes for stage in stages[1:])
    name = "rows_" + "_".join(part.name.split("_")[0] for part in parts)
    code = function.finish(name, kernel.output.shape[0] * kernel.bands, sum(p.cycles for p in parts), scratch_bytes)
    definitions = map(definition, symbols, (part.body for part in parts))
    declarations = (*code.declarations, *definitions, *(line for part in parts for line in part.declarations))
    return replace(code, declarations=declarations, buffers=tuple(buffer for part in parts for buffer in part.buffers))
