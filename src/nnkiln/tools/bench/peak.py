"""Measures how many multiply-adds a second one core can do, with a loop that does nothing else.

The loop is a register tile of the instruction set's exact dot product, over data that stays in the first-level cache.
"""

import ctypes
import time
import timeit
from functools import cache, partial

import numpy as np

from nnkiln.backends.cpu import machine
from nnkiln.backends.cpu.host.loader import LoadedCode
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.backends.cpu.kernels.matrix_unit import ROWS, MatrixUnit
from nnkiln.backends.cpu.memory import aligned_zeros
from nnkiln.codegen.llvm.builder import INDEX, Builder, Value, constant, element_of
from nnkiln.codegen.llvm.isa import Dot, Isa

VECTORS = "int8 without the matrix unit"
_COLUMNS = 2  # registers of weights
_UNROLLED = 8
_STEP_BYTES = 256  # room for one step's weights and inputs
_ITERATIONS = 20_000
_COPIED_BYTES = 32 << 20  # at least, for one timing


def peaks(seconds: float = 0.3) -> dict[str, float]:
    """Multiply-adds a second, by the width of the activations."""
    isa = chosen_isa()
    dots = {"float": isa.float_dot, "int8": isa.byte_dot or isa.word_dot, "int16": isa.word_dot}
    rates = {dot: _rate(isa, *_source(isa, dot), seconds) for dot in set(dots.values())}
    matrix = (
        {"int8": _rate(isa, *_matrix_source(isa), seconds), VECTORS: rates[dots["int8"]]} if isa.has_matrix_unit else {}
    )
    return {name: rates[dot] for name, dot in dots.items()} | matrix


@cache
def bandwidth(nbytes: int) -> float:
    """Bytes a second that one core reads and writes as it copies one half of so many to the other."""
    copy, copies = partial(np.copyto, *np.ones((2, nbytes // 2), np.uint8)), max(_COPIED_BYTES // nbytes, 1)
    return nbytes * copies / min(timeit.repeat(copy, number=copies, repeat=4))


def _rate(isa: Isa, source: str, multiply_adds: int, seconds: float) -> float:
    code = LoadedCode(machine.emit_object(source, isa))
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address("loop"))
    data, best, end = aligned_zeros([4 * _UNROLLED * _STEP_BYTES]), float("inf"), time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or best == float("inf"):
        loop(data.ctypes.data, 0)
        best = min(best, time.perf_counter() - start)
    return multiply_adds / best


def _matrix_source(isa: Isa) -> tuple[str, int]:
    b, data = Builder(), Value("ptr", 1, "%data")
    unit, places = MatrixUnit(b, ROWS, ROWS), [b.advance(data, 64 * ROWS * k) for k in range(4)]
    unit.configure()
    unit.clear()
    b.for_each(0, _ITERATIONS, lambda _: unit.multiply(places[:2], 64, places[2:], 64))
    unit.release()
    return _module(b, isa), _ITERATIONS * 4 * ROWS * ROWS * 64


def _module(b: Builder, isa: Isa) -> str:
    b.statement("ret void")
    function = f"define void @loop(ptr %data, {INDEX} %mask) #0 {{\n{b.body()}\n}}"
    return "\n".join([function, *b.declarations, machine.kernel_attributes(isa)])


def _source(isa: Isa, dot: Dot) -> tuple[str, int]:
    """And its multiply-adds."""
    rows = (isa.registers - _COLUMNS - 1 - dot.temporaries) // _COLUMNS
    b, data, register_bytes = Builder(), Value("ptr", 1, "%data"), 4 * isa.lanes

    def iterate(counter: Value, totals: list[Value]) -> list[Value]:
        # The mask is zero, but LLVM cannot know, so it keeps the products in the loop.
        start = b.advance(data, b.binary("and", counter, Value(INDEX, 1, "%mask")))
        for step in range(0, _UNROLLED * _STEP_BYTES, _STEP_BYTES):
            places = [b.advance(start, step + column * register_bytes) for column in range(_COLUMNS)]
            weights = [b.load(at, element_of(dot.weight.numpy), isa.lanes * dot.depth) for at in places]
            before, totals = iter(totals), []
            for row in range(rows):
                (inputs,) = dot.spread(b, [b.advance(start, step + _COLUMNS * register_bytes + 4 * row)], isa.lanes, 1)
                totals += [dot.accumulate(b, next(before), inputs, column) for column in weights]
        return totals

    zero = constant(element_of(dot.input.numpy) if dot.input.is_float else "i32", 0, isa.lanes)
    for number, total in enumerate(b.loop(0, _ITERATIONS, iterate, [zero] * (rows * _COLUMNS))):
        b.store(b.advance(data, number * register_bytes), total)
    return _module(b, isa), _ITERATIONS * _UNROLLED * rows * _COLUMNS * isa.lanes * dot.depth
