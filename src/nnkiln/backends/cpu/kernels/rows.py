"""The driver of a row chain. For each output row it asks each kernel for the rows that the next one still lacks."""

from collections.abc import Callable

from nnkiln.backends.cpu.kernels.parts import Parts
from nnkiln.codegen.llvm.builder import INDEX, Value, constant, element_of, index
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import Kernel
from nnkiln.compiler.schedule.rows import ROW_ALIGNMENT, Ring, RowChain
from nnkiln.graph.sizes import same


def generate_row_chain(kernel: RowChain, isa: Isa, generate: Callable[[Kernel], KernelCode]) -> KernelCode:
    stages = kernel.stages
    function = KernelFunction(isa)
    parts = Parts(function, [generate(stage) for stage in stages])
    b = function.b
    # Of each ring, the first row that it does not hold yet.
    next_rows = [b.advance(function.scratch, number, INDEX) for number in range(1, len(stages))]

    def compute_row(number: int, image: Value, y: Value) -> None:
        stage = stages[number]
        if number:
            top = b.binary("sub", b.binary("mul", y, stage.window.stride[0]), stage.window.padding[0])
            counter = next_rows[number - 1]
            b.store(counter, b.intrinsic("smax", b.load(counter, INDEX), top))
            b.repeat_while(
                lambda: b.compare("slt", b.load(counter, INDEX), b.binary("add", top, stage.span[0])),
                lambda: supply_row(number - 1, image),
            )
        batch, height = stage.output.shape[:2]
        items = parts.codes[number].items // (batch * height)
        first = b.binary("mul", b.binary("add", b.binary("mul", image, height), y), items)
        parts.call(number, first, b.binary("add", first, items))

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
        first, last = (b.binary("mul", b.number(slot), ring.strides[1] // lanes) for slot in (begin, end))
        b.for_each(first, last, lambda at: b.store(b.advance(start, b.binary("mul", at, ROW_ALIGNMENT)), line))

    def empty_rings() -> None:
        for number, counter in enumerate(next_rows):
            b.store(counter, index(0))
            if not same(stages[number + 1].input.shape[2], stages[number].output.shape[2]):
                fill_slots(number, 0, stages[number + 1].span[0])  # for the halo at the sides

    def emit_band(item: Value) -> None:
        image, band = b.binary("udiv", item, kernel.bands), b.binary("urem", item, kernel.bands)
        is_first = b.compare("eq", item, function.begin)
        is_cold = b.binary("and", is_first, b.compare("eq", b.load(function.scratch, INDEX), 0))
        b.when(b.binary("or", is_cold, b.compare("eq", band, 0)), empty_rings)
        height = kernel.output.shape[1]
        begin, end = (b.binary("udiv", b.binary("mul", b.binary("add", band, k), height), kernel.bands) for k in (0, 1))
        b.for_each(begin, end, lambda y: compute_row(len(stages) - 1, image, y))

    b.for_each(function.begin, function.end, emit_band)
    last_ring = stages[-1].input.buffer
    scratch_bytes = last_ring.nbytes + max(stage.input.buffer.slack_bytes for stage in stages[1:])
    name = "rows_" + "_".join(code.name.split("_")[0] for code in parts.codes)
    cycles = sum(code.cycles for code in parts.codes)
    return parts.finish(name, kernel.output.shape[0] * kernel.bands, cycles, scratch_bytes)
