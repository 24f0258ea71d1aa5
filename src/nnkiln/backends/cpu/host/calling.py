"""A script that calls programs: it fits each to its sizes, and keeps the tensors between them. Python gives memory."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from nnkiln.backends.cpu.host.executable import Context, CpuExecutable
from nnkiln.backends.cpu.host.script import Cell, Label, Number, Script, cell_in, value_of
from nnkiln.backends.cpu.host.script_code import Code
from nnkiln.backends.cpu.memory import aligned_zeros
from nnkiln.backends.cpu.sharing import CYCLES_WORTH_WAKING
from nnkiln.codegen.llvm.context import FIRST_ARGUMENT_BASE, Slot
from nnkiln.graph import Array, OutOfMemory, memory
from nnkiln.graph.formulas import Word
from nnkiln.graph.frozen import frozen

Described: TypeAlias = tuple[Number, Sequence[Number], np.dtype[Any]]  # an array's address, shape and type

_FIRST_ITEM, _DATA = tuple.__basicsize__, object.__basicsize__  # of a tuple and of an array: see `entry`
_CYCLE = 64  # the parts in which work is counted


@frozen(eq=False)
class Room:
    """A buffer that grows when it must."""

    address: Cell
    nbytes: Cell


class CallingScript(Script):
    def __init__(self) -> None:
        super().__init__()
        self._buffers: dict[int, Array] = {}  # by address
        self.fitted: list[Cell] = []  # for each program, the bytes of arena that it is ready for
        _SCRIPTS.add(self)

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
        self,
        tensors: Sequence[Described],
        use: Callable[[list[Array]], Any] | None = None,
    ) -> None:
        """End the run with copies of these arrays, or with what `use` makes of them."""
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
            total, arrays = known[-1], []
            if total >= memory.UNCHECKED_BYTES:
                memory.require(total, "the outputs")
            for axes, dtype in forms:
                arrays.append(empty(known[axes], dtype))
            if total:
                targets = tuple(arrays)
                self._arrays.value = id(targets)
                self._follow(copying.at)
            return use(arrays) if use else arrays

        self.jump(self.stop(allocate))
        copying = self.here()
        for position, (address, _, _) in enumerate(tensors):
            self.copy(self.argument(position), address, nbytes[position])
        self.jump(self.never)

    def nbytes(self, shape: Sequence[Number], dtype: np.dtype[Any]) -> Number:
        return self._product([dtype.itemsize, *shape])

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


def _with_headroom(nbytes: int, before: int) -> int:
    return before if nbytes <= before else max(nbytes, before + before // 2)


_SCRIPTS: weakref.WeakSet[CallingScript] = weakref.WeakSet()


def _refit() -> None:
    """In a forked child, the contexts point to a pool whose workers are gone."""
    for script in _SCRIPTS:
        for arena_bytes in script.fitted:
            arena_bytes.value = -1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_refit)
