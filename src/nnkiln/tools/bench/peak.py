"""Measures how many multiply-adds a second one core can do, with a loop that does nothing else.

The loop is a register tile of the instruction set's exact dot product, over data that stays in the first-level cache.
"""

import ctypes
import time
import timeit
from functools import partial

import numpy as np

from nnkiln.backends.cpu import machine
from nnkiln.backends.cpu.host.loader import LoadedCode
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.backends.cpu.memory import aligned_zeros
from nnkiln.codegen.llvm.builder import INDEX, Builder, Value, constant, element_of
from nnkiln.codegen.llvm.isa import Dot, Isa

_COLUMNS = 2  # registers of weights
_UNROLLED = 8
_STEP_BYTES = 256  # room for one step's weights and inputs
_ITERATIONS = 20_000
_COPIES = {"cache": (96 << 10, 200), "memory": (64 << 20, 1)}  # bytes, and how many times


def peaks(seconds: float = 0.3) -> dict[str, float]:
    """Multiply-adds a second, by the width of the activations."""
    isa = chosen_isa()
    dots = {"float": isa.float_dot, "int8": isa.byte_dot or isa.word_dot, "int16": isa.word_dot}
    rates = {dot: _rate(isa, dot, seconds) for dot in set(dots.values())}
    return {name: rates[dot] for name, dot in dots.items()}


def bandwidths() -> dict[str, float]:
    """Bytes a second that one core reads and writes as it copies an array that fits its cache, and a large one."""
    rates = {}
    for name, (nbytes, copies) in _COPIES.items():
        copy = partial(np.copyto, np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8))
        rates[name] = 2 * nbytes * copies / min(timeit.repeat(copy, number=copies, repeat=3))
    return rates


def _rate(isa: Isa, dot: Dot, seconds: float) -> float:
    rows = (isa.registers - _COLUMNS - 1 - dot.temporaries) // _COLUMNS
    code = LoadedCode(machine.emit_object(_source(isa, dot, rows), isa))
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address("loop"))
    data, best, end = aligned_zeros([_UNROLLED * _STEP_BYTES]), float("inf"), time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        loop(data.ctypes.data, 0)
        best = min(best, time.perf_counter() - start)
    return _ITERATIONS * _UNROLLED * rows * _COLUMNS * isa.lanes * dot.depth / best


def _source(isa: Isa, dot: Dot, rows: int) -> str:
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
    b.statement("ret void")
    function = f"define void @loop(ptr %data, {INDEX} %mask) #0 {{\n{b.body()}\n}}"
    return "\n".join([function, *b.declarations, machine.kernel_attributes(isa)])
