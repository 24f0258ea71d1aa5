"""Runs several general programs in one native call, where each finds the sizes of the next.

Python needs 100 µs to fit a program to new sizes, and the kernels for a few detections need one. A script does the
same from a table: it checks conditions, works out words, and calls the programs. It stops for Python only to get more
memory, or where it has no way to go on. Every address in it is fixed, so it serves one thread at a time.
"""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from nnkiln.backends.cpu.host.executable import Context, CpuExecutable
from nnkiln.backends.cpu.host.loader import LoadedCode
from nnkiln.backends.cpu.host.processor import host_identity
from nnkiln.backends.cpu.host.script_code import ROW_WORDS, Code, script_module
from nnkiln.backends.cpu.memory import aligned_zeros
from nnkiln.backends.cpu.sharing import CYCLES_WORTH_WAKING
from nnkiln.cache import DiskCache
from nnkiln.codegen.llvm.context import FIRST_ARGUMENT_BASE, Slot
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.graph import Array, OutOfMemory, memory
from nnkiln.graph.formulas import Formulas, Word
from nnkiln.graph.frozen import frozen
from nnkiln.graph.polynomials import Monomial
from nnkiln.graph.sizes import FUNCTIONS, LARGEST, map_sizes

Cell: TypeAlias = ctypes.c_int64
Number: TypeAlias = int | Cell  # what is known while the script is written takes no row

_FUNCTIONS = {"quotient": Code.QUOTIENT, "largest": Code.LARGER, "bits": Code.BITS, "power": Code.POWER}
_FIRST_ITEM, _DATA = tuple.__basicsize__, object.__basicsize__  # of a tuple and of an array: see `entry`
_CYCLE = 64  # the parts in which work is counted


@cache
def _code() -> LoadedCode:
    def compile_follower() -> bytes:
        from nnkiln.backends.cpu.machine import emit_object

        return emit_object(script_module(), Isa())

    disk = DiskCache(host_identity())
    return LoadedCode(disk.remember(disk.name("script"), compile_follower))


def cell_in(array: Any, byte: int) -> Cell:
    return Cell.from_buffer(array, byte)


def value_of(number: Number) -> int:
    return number if isinstance(number, int) else number.value


@dataclass(eq=False)
class Label:
    at: int = 0  # a row's number, and its address once the script is finished; negative for a stop


@frozen(eq=False)
class Room:
    """A buffer that grows when it must."""

    address: Cell
    nbytes: Cell


class Script:
    def __init__(self) -> None:
        self._rows: list[tuple[Code, list[Cell], int, Label]] = []
        self._labels: list[Label] = []
        self._stops: list[Callable[[], Any]] = []
        self._constants: dict[int, Cell] = {}
        self._known: dict[tuple[object, ...], Cell] = {}  # what the rows since the last label have worked out
        self._buffers: dict[int, Array] = {}  # of the rooms, by address
        self._arrays, self._spare = Cell(), Cell()
        self.fitted: list[Cell] = []  # for each program, the bytes of arena that it is ready for
        self.otherwise = self.never = self.stop(_cannot_fail)  # where a row goes that fails
        self._start = self.here()
        _SCRIPTS.add(self)

    def run(self, arrays: tuple[Array, ...]) -> Any:
        """Returns what the first stop gives that is no label to go on from."""
        self._arrays.value, result = id(arrays), self._start
        while type(result) is Label:
            result = self._stops[~self._follow(result.at)]()
        return result

    def finish(self) -> None:
        self._follow = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(_code().address("follow"))  # releases the GIL
        self._table = np.zeros((len(self._rows), ROW_WORDS), np.int64)
        for label in self._labels:
            label.at = self._table.ctypes.data + label.at * self._table.strides[0]
        self._table[:, :-1] = [
            (code, *map(ctypes.addressof, cells), function, label.at) for code, cells, function, label in self._rows
        ]

    def stop(self, handler: Callable[[], Any]) -> Label:
        self._stops.append(handler)
        return Label(-len(self._stops))

    def here(self, label: Label | None = None) -> Label:
        """The place of the next row."""
        self._labels.append(label := label or Label())
        label.at, self._known = len(self._rows), {}
        return label

    def jump(self, label: Label) -> None:
        self._row(Code.UNEQUAL, 0, 0, otherwise=label)

    def check(self, code: Code, a: Number, b: Number, otherwise: Label | None = None) -> None:
        if isinstance(a, int) and isinstance(b, int):
            if not {Code.AT_LEAST: a >= b, Code.EQUAL: a == b, Code.UNEQUAL: a != b}[code]:
                self.jump(otherwise or self.otherwise)
        elif (key := (code, otherwise, *map(_identity, (a, b)))) not in self._known:
            self._known[key] = self._row(code, a, b, target=self._spare, otherwise=otherwise)

    def move(self, targets: Sequence[Cell], numbers: Sequence[Number]) -> None:
        """All are read before any is written."""
        pairs = [(target, number) for target, number in zip(targets, numbers, strict=True) if target is not number]
        written = {id(target) for target, _ in pairs}
        for target, number in [(t, self._row(Code.MUL_ADD, n, 1) if id(n) in written else n) for t, n in pairs]:
            self._row(Code.MUL_ADD, number, 1, target=target)
        self._known = {key: cell for key, cell in self._known.items() if written.isdisjoint(key)}

    def mul_add(self, a: Number, b: Number, c: Number = 0) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return a * b + c if isinstance(c, int) else self.mul_add(c, 1, a * b)
        a, b = (b, a) if isinstance(a, int) else (a, b)
        return a if (b, c) == (1, 0) else self._computed(Code.MUL_ADD, a, b, c)

    def load(self, address: Number, dtype: np.dtype[Any], position: int = 0) -> Cell:
        code = {8: Code.LOAD_64, 4: Code.LOAD_32, 1: Code.LOAD_8}[dtype.itemsize]
        return self._row(code, address, position * dtype.itemsize)

    def argument(self, position: int) -> Cell:
        """The address of the elements of an array that the run was given."""
        array = self._row(Code.LOAD_64, self._arrays, _FIRST_ITEM + 8 * position)
        return self._row(Code.LOAD_64, array, _DATA)

    def stored(self, numbers: Sequence[Number], dtype: np.dtype[Any]) -> int:
        """The address of an array of them. Each is written as 64 bits, whose upper part the next overwrites."""
        array = np.zeros(len(numbers) * dtype.itemsize + 8, np.uint8)
        self.move([cell_in(array, at * dtype.itemsize) for at in range(len(numbers))], numbers)
        return self.kept(array)

    def kept(self, array: Array) -> int:
        self._buffers[array.ctypes.data] = array
        return array.ctypes.data

    def copy(self, target: Number, source: Number, nbytes: Number) -> None:
        following, function = Label(), ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
        self._row(Code.CALL, target, source, nbytes, function=function, otherwise=following)
        self._mark(following)

    def make_room(self, room: Room, nbytes: Number) -> None:
        """What it held is lost if it grows."""

        def grow() -> Label:
            wanted = _with_headroom(value_of(nbytes), room.nbytes.value)
            memory.require(wanted, "a tensor whose shape depends on data")
            try:
                buffer = aligned_zeros([wanted])
            except MemoryError:
                raise OutOfMemory(f"there is no memory for a tensor of {wanted:,} bytes") from None
            if room.nbytes.value >= 0:
                del self._buffers[room.address.value]
            room.address.value, room.nbytes.value = self.kept(buffer), wanted
            return ready

        self.check(Code.AT_LEAST, room.nbytes, nbytes, self.stop(grow))
        ready = self._mark(Label())

    def require(self, conditions: Formulas, symbols: Sequence[Number]) -> None:
        """As `Formulas.hold_at`."""
        atoms = self._atoms(conditions, symbols)
        checks = (
            (Code.EQUAL, conditions.zeros),
            (Code.UNEQUAL, conditions.nonzeros),
            (Code.AT_LEAST, conditions.naturals),
        )
        for code, polynomials in checks:
            for polynomial in polynomials:
                varying = self._sum([term for term in polynomial if term[0]], atoms)
                self.check(code, varying, -dict(polynomial).get((), 0))
        used = {atom for monomial, _ in conditions.magnitudes for atom in monomial}
        absolute = [self._applied("largest", [x, self.mul_add(x, -1)]) if n in used else 0 for n, x in enumerate(atoms)]
        self.check(Code.AT_LEAST, LARGEST, self._sum(conditions.magnitudes, absolute))

    def filler(self, formulas: Formulas, symbols: Sequence[Number]) -> Callable[[Any], Any]:
        """Like `filled`. A word gets its rows when it is asked for."""
        atoms = self._atoms(formulas, symbols)
        return lambda value: map_sizes(lambda word: self._sum(formulas.words[word.number], atoms), value, Word)

    def call(self, executable: CpuExecutable, symbols: Sequence[Number], arguments: Sequence[Number]) -> Context:
        """Run a program on the elements at some addresses. The context is this row's own."""
        context, status = executable.new_context(), Cell()

        def fail() -> None:
            raise executable.error(status.value, context)

        self._fit(executable, context, symbols)
        self.move([cell_in(context.bases, 8 * (FIRST_ARGUMENT_BASE + n)) for n in range(len(arguments))], arguments)
        self._row(
            Code.CALL, context.address, target=status, function=executable.address("run"), otherwise=self.stop(fail)
        )
        return context

    def poll(self, executable: CpuExecutable, context: Context) -> None:
        """Let a timeout or Ctrl-C end the run here."""

        def fail() -> None:
            raise context.interrupts.raised.pop()

        scratch = cell_in(context.slots, 8 * Slot.SCRATCH)
        self._row(Code.CALL, scratch, function=executable.address("check"), otherwise=self.stop(fail))

    def deliver(
        self, tensors: Sequence[tuple[Number, Sequence[Number], np.dtype[Any]]], use: Callable[[tuple[Array, ...]], Any]
    ) -> None:
        """End the run with what `use` makes of new arrays: copies of those of some addresses, shapes and types."""
        nbytes = [self.nbytes(shape, dtype) for _, shape, dtype in tensors]
        numbers = [
            *(size for _, shape, _ in tensors for size in shape),
            self._total([each] for each in nbytes),
        ]
        sizes = (Cell * len(numbers))(*(number if isinstance(number, int) else 0 for number in numbers))
        varying = [at for at, number in enumerate(numbers) if not isinstance(number, int)]
        self.move([cell_in(sizes, 8 * at) for at in varying], [numbers[at] for at in varying])
        ends = np.cumsum([0, *(len(shape) for _, shape, _ in tensors)]).tolist()
        forms = [(slice(*ends[at : at + 2]), dtype) for at, (_, _, dtype) in enumerate(tensors)]
        read, empty = memoryview(sizes).cast("B").cast("q").tolist, np.empty

        def allocate() -> Any:
            known = read()
            if known[-1] >= memory.UNCHECKED_BYTES:
                memory.require(known[-1], "the outputs")
            arrays = tuple([empty(known[axes], dtype) for axes, dtype in forms])
            self._arrays.value = id(arrays)
            self._follow(copying.at)
            return use(arrays)

        self.jump(self.stop(allocate))
        copying = self.here()
        for position, (address, _, _) in enumerate(tensors):
            self.copy(self.argument(position), address, nbytes[position])
        self.jump(self.never)

    def nbytes(self, shape: Sequence[Number], dtype: np.dtype[Any]) -> Number:
        return self._product([dtype.itemsize, *shape])

    def _product(self, factors: Sequence[Number], addend: Number = 0) -> Number:
        *others, last = sorted(factors, key=lambda factor: not isinstance(factor, int))
        return self.mul_add(self._product(others) if others else 1, last, addend)

    def _total(self, products: Iterable[Sequence[Number]]) -> Number:
        total: Number = 0
        for factors in products:
            total = self._product(factors, total)
        return total

    def _fit(self, executable: CpuExecutable, context: Context, symbols: Sequence[Number]) -> None:
        """Python fits the context at first, if it is too small, and if the work is far from what was shared out."""
        image, places = executable.raw_image, executable.raw_image.places.copy()
        needs: tuple[Any, Any] = image.arena_bytes, image.scratch_bytes
        work: Number = CYCLES_WORTH_WAKING * _CYCLE // 2
        if general := image.general:
            fill = self.filler(general.formulas, symbols)
            needs = fill(needs)
            cells = [cell_in(places, 8 * position) for position in general.positions.tolist()]
            self.move(cells, fill(list(map(Word, general.words.tolist()))))
            if executable.threads > 1:
                units = ([fill(Word(n)) if n >= 0 else 1, round(cycles * _CYCLE)] for _, n, cycles in general.shared)
                total = self._total(units)
                work = self._applied("largest", [total, work])
        arena, scratch, least, most = Cell(-1), Cell(), Cell(), Cell()
        self.fitted.append(arena)

        def fit() -> Label:
            bound = image.at(list(map(value_of, symbols)), executable.threads)
            arena_bytes, scratch_bytes = (
                _with_headroom(bound.arena_bytes, arena.value),
                max(bound.scratch_bytes, scratch.value),
            )
            places[:] = bound.places
            context.fit(replace(bound, places=places, arena_bytes=arena_bytes, scratch_bytes=scratch_bytes))
            arena.value, scratch.value = arena_bytes, scratch_bytes
            least.value, most.value = value_of(work) // 2, min(value_of(work) * 2, 1 << 62)
            return ready

        refit = self.stop(fit)
        bounds = [(arena, needs[0]), (scratch, needs[1]), (work, least), (most, work)]
        for larger, smaller in bounds[: 2 if isinstance(work, int) else 4]:
            self.check(Code.AT_LEAST, larger, smaller, refit)
        ready = self._mark(Label())

    def _atoms(self, formulas: Formulas, symbols: Sequence[Number]) -> list[Number]:
        atoms = list(symbols)
        for function, operands in formulas.atoms:
            atoms.append(self._applied(function, [self._sum(operand, atoms) for operand in operands]))
        return atoms

    def _applied(self, function: str, operands: list[Number]) -> Number:
        if function == "largest" and len(operands) > 2:
            return self._applied(function, [operands[0], self._applied(function, operands[1:])])
        if all(isinstance(operand, int) and operand > 0 for operand in operands):
            return FUNCTIONS[function](*operands)
        return self._computed(_FUNCTIONS[function], *operands)

    def _sum(self, polynomial: Sequence[tuple[Monomial, int]], atoms: Sequence[Number]) -> Number:
        return self._total([factor, *(atoms[atom] for atom in monomial)] for monomial, factor in polynomial)

    def _computed(self, code: Code, *operands: Number) -> Cell:
        if (key := (code, *map(_identity, operands))) not in self._known:
            self._known[key] = self._row(code, *operands)
        return self._known[key]

    def _mark(self, label: Label) -> Label:
        """A place that is reached only from the row before it."""
        known = self._known
        self.here(label)
        self._known = known
        return label

    def _row(
        self,
        code: Code,
        *operands: Number,
        target: Cell | None = None,
        function: int = 0,
        otherwise: Label | None = None,
    ) -> Cell:
        target = Cell() if target is None else target
        if any(isinstance(x, int) and Cell(x).value != x for x in operands):
            self.jump(self.otherwise)
        cells = [self._constants.setdefault(x, Cell(x)) if isinstance(x, int) else x for x in (*operands, 0, 0)[:3]]
        self._rows.append((code, [target, *cells], function, otherwise or self.otherwise))
        return target


def _identity(number: Number) -> object:
    return (number,) if isinstance(number, int) else id(number)


def _with_headroom(nbytes: int, before: int) -> int:
    return before if nbytes <= before else max(nbytes, before + before // 2)


def _cannot_fail() -> None:
    raise AssertionError("a size overflowed although its program's conditions hold")


_SCRIPTS: weakref.WeakSet[Script] = weakref.WeakSet()


def _refit() -> None:
    """In a forked child, the contexts point to a pool whose workers are gone."""
    for script in _SCRIPTS:
        for arena_bytes in script.fitted:
            arena_bytes.value = -1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_refit)
