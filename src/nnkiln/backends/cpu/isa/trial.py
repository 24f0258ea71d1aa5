"""Tries each special instruction of a set on numbers whose results NumPy knows.

A virtual machine may announce an instruction and then trap on it, and an emulator may get it wrong. So where the system
can, the code runs in a child process, which is all that a trap then ends.
"""

import ctypes
import mmap
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from nnkiln.backends.cpu import machine
from nnkiln.backends.cpu.host.loader import LoadedCode
from nnkiln.backends.cpu.kernels.matrix_unit import ROWS, MatrixUnit
from nnkiln.codegen.llvm.builder import INDEX, Builder, Value, constant, element_of
from nnkiln.codegen.llvm.isa import Dot, Isa
from nnkiln.graph import Array, DType

_Case: TypeAlias = tuple[str, Sequence[Value], Array]  # what is tried, the vectors that it gives, and the right answer
_BYTES = 1 << 16

# `vfork` copies no pages and runs no library's fork handlers. The child has signal handlers of its own.
_IN_A_CHILD = """
define void @in_a_child(ptr %data, ptr %vfork, ptr %signal, ptr %exit, ptr %waitpid) noinline optnone {{
  %child = call i32 %vfork() returns_twice
  switch i32 %child, label %parent [i32 0, label %apart  i32 -1, label %refused]
apart:
{handlers}
  call void @trial(ptr %data)
  call void %exit(i32 0)
  unreachable
parent:
  call i32 %waitpid(i32 %child, ptr null, i32 0)
  ret void
refused:
  call void @trial(ptr %data)
  ret void
}}
"""


def fault_of(isa: Isa) -> str:
    """What this CPU does wrong with the set; empty if nothing."""
    trial = _Trial(isa)
    checks = [(name, trial.kept(vectors, wanted.dtype), wanted) for name, vectors, wanted in trial.cases()]
    has_ended = trial.kept([constant("i32", 1)], np.dtype(np.int32))
    trial.run()
    if not has_ended():
        return "its instructions trap"
    return next((f"{name} comes out wrong" for name, read, wanted in checks if not _same(read(), wanted)), "")


def _same(found: Array, wanted: Array) -> bool:
    """In any order, which is each kernel's own business."""
    return np.array_equal(np.sort(found), np.sort(wanted, axis=None))


class _Trial:
    def __init__(self, isa: Isa) -> None:
        self.isa, self.b, self._used = isa, Builder(), 0
        self._data = np.frombuffer(mmap.mmap(-1, _BYTES), np.uint8)  # shared, for where `vfork` is a mere `fork`

    def _room(self, nbytes: int) -> tuple[Value, Array]:
        start, self._used = self._used, self._used + nbytes + -nbytes % 64
        assert self._used <= _BYTES
        return self.b.advance(Value("ptr", 1, "%data"), start), self._data[start : start + nbytes]

    def _numbers(self, count: int, dtype: Any, least: int, greatest: int) -> Array:
        """Scattered over that range."""
        steps = np.arange(self._used, self._used + count, dtype=np.int64) * 2_654_435_761 >> 7
        return (least + steps % (greatest - least + 1)).astype(dtype)

    def _pointer(self, array: Array) -> Value:
        pointer, room = self._room(array.nbytes)
        room[:] = array.reshape(-1).view(np.uint8)
        return pointer

    def _vector(self, array: Array) -> Value:
        return self.b.load(self._pointer(array), element_of(array.dtype), array.size)

    def kept(self, vectors: Sequence[Value], dtype: np.dtype[Any]) -> Callable[[], Array]:
        pointer, room = self._room(len(vectors) * (each := vectors[0].lanes * dtype.itemsize))
        for number, vector in enumerate(vectors):
            self.b.store(self.b.advance(pointer, number * each), vector)
        return lambda: room.view(dtype)

    def cases(self) -> Iterator[_Case]:
        isa, b, lanes = self.isa, self.b, self.isa.lanes
        dots = [isa.float_dot, isa.word_dot, isa.byte_dot, isa.nibble_dot, isa.stored_byte_dot, isa.matrix_dot]
        dots += isa.microkernels.values()
        yield from map(self._products, filter(None, dots))
        wide = self._numbers(2 * lanes, np.int32, -50_000, 50_000)
        packed = isa.pack(b, self._vector(wide[:lanes]), self._vector(wide[lanes:]), signed=True)
        yield "narrowing", [packed], wide.clip(-32768, 32767).astype(np.int16)
        if isa.converts_halves:
            halves = self._numbers(lanes, np.float16, -2000, 2000)
            yield "widening float16", [b.convert("fpext", self._vector(halves), "float")], halves.astype(np.float32)
        if isa.lookup_lanes:
            table, indices = (self._numbers(count, np.uint8, 0, 255) for count in (256, isa.lookup_lanes))
            arranged = self._pointer(np.ascontiguousarray(isa.arrange_table(table)))
            yield "a table's entry", [isa.look_up(b, arranged, self._vector(indices))], table[indices]
        if isa.has_rounding_multiply:
            x, multiplier = wide[:lanes], self._numbers(lanes, np.int32, 1 << 30, (1 << 31) - 1)
            high = isa.rounding_multiply(b, self._vector(x), self._vector(multiplier))
            shifted = isa.rounding_shift(b, high, self._vector(np.full(lanes, -3, np.int32)))
            yield (
                "rescaling",
                [shifted],
                (((x.astype(np.int64) * multiplier + (1 << 30) >> 31) + 4) >> 3).astype(np.int32),
            )
            exact = (x.astype(np.int64) * multiplier + (1 << 30) >> 31 << 17).clip(*DType.INT32.limits).astype(np.int32)
            yield (
                "a saturating shift",
                [isa.saturating_shift(b, high, self._vector(np.full(lanes, 17, np.int32)))],
                exact,
            )
        if isa.has_matrix_unit:
            yield self._tiles()

    def _products(self, dot: Dot) -> _Case:
        """Every pixel has the same inputs. None is large enough to saturate any instruction."""
        b, lanes, reach = self.b, self.isa.lanes, 7 if dot.short_steps else 127
        x = self._numbers(
            dot.depth, dot.input.numpy, max(-127, dot.input.limits[0]) if dot.input.is_integer else 1, 127
        )
        w = self._numbers(lanes * dot.depth // dot.pixels, dot.weight.numpy, -reach, reach)
        (inputs,) = dot.spread(b, [self._pointer(x)] * dot.pixels, lanes, 1)
        sums = np.dtype(np.float32 if dot.input.is_float else np.int32)
        count = lanes * dot.sum_registers
        zero = constant("i16", 0, 2 * count) if dot.short_steps else constant(element_of(sums), 0, count)
        total = dot.accumulate(b, dot.accumulate(b, zero, inputs, weights := self._vector(w)), inputs, weights)
        wanted = 2 * (w.reshape(-1, dot.depth).astype(sums) * x.astype(sums)).sum(1)
        return f"a sum of {dot.input} products", [dot.widened(b, total)], wanted.repeat(dot.pixels).astype(sums)

    def _tiles(self) -> _Case:
        pixels, steps = 2, 3
        unit = MatrixUnit(self.b, pixels, steps)
        x = self._numbers(2 * pixels * steps * 4, np.uint8, 0, 255).reshape(2, pixels, steps, 4)
        w = self._numbers(2 * steps * ROWS * 4, np.int8, -128, 127).reshape(2, steps, ROWS, 4)
        unit.configure()
        unit.clear()
        unit.multiply(list(map(self._pointer, x)), 4 * steps, list(map(self._pointer, w)), 4 * ROWS)
        unit.store()
        unit.release()
        places = [(constant(INDEX, strip), constant(INDEX, pixel)) for strip in range(2) for pixel in range(pixels)]
        wanted = np.einsum("apsk,vsck->apvc", x.astype(np.int32), w.astype(np.int32))
        return "a product of matrices", [vector for place in places for vector in unit.sums(*place)], wanted

    def run(self) -> None:
        self.b.statement("ret void")
        source = [f"define void @trial(ptr %data) noinline #0 {{\n{self.b.body()}\n}}", *self.b.declarations]
        arguments, entry = [ctypes.c_void_p(self._data.ctypes.data)], "trial"
        if sys.platform != "win32":
            traps = signal.SIGILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGTRAP
            handlers = "\n".join(f"  call ptr %signal(i32 {int(number)}, ptr %exit)" for number in traps)
            source.append(_IN_A_CHILD.format(handlers=handlers))
            library, entry = ctypes.CDLL(None), "in_a_child"
            arguments += [
                ctypes.cast(library[name], ctypes.c_void_p) for name in ("vfork", "signal", "_exit", "waitpid")
            ]
        code = LoadedCode(machine.emit_object("\n".join([*source, machine.kernel_attributes(self.isa)]), self.isa))
        with suppress(OSError):  # as which ctypes reports a trap on Windows
            ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arguments))(code.address(entry))(*arguments)
