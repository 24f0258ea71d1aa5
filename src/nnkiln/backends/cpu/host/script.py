"""Writes a script: a table of integer arithmetic, checks and jumps, which `script_code` follows natively.

Python needs 100 µs to fit a general program to new sizes, and the kernels for a few detections need one. A script
checks the same conditions and works out the same words. It leaves for Python only at a stop, whose handler may send it
on. Every address in it is fixed, so it serves one thread at a time.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from nnkiln.backends.cpu.host.loader import LoadedCode
from nnkiln.backends.cpu.host.processor import host_identity
from nnkiln.backends.cpu.host.script_code import ROW_WORDS, Code, script_module
from nnkiln.cache import DiskCache
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.graph import Array
from nnkiln.graph.formulas import Formulas, Word
from nnkiln.graph.polynomials import Monomial
from nnkiln.graph.sizes import FUNCTIONS, LARGEST, map_sizes

Cell: TypeAlias = ctypes.c_int64
Number: TypeAlias = int | Cell  # what is known while the script is written takes no row

_FUNCTIONS = {"quotient": Code.QUOTIENT, "largest": Code.LARGER, "bits": Code.BITS, "power": Code.POWER}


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


class Script:
    def __init__(self) -> None:
        self._rows: list[tuple[Code, list[Cell], int, Label]] = []
        self._labels: list[Label] = []
        self._stops: list[Callable[[], Any]] = []
        self._constants: dict[int, Cell] = {}
        self._known: dict[tuple[object, ...], Cell] = {}  # what the rows since the last label have worked out
        self._arrays, self._spare = Cell(), Cell()
        self.otherwise = self.never = self.stop(_cannot_fail)  # where a row goes that fails
        self._start = self.here()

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

    def _product(self, factors: Sequence[Number], addend: Number = 0) -> Number:
        *others, last = sorted(factors, key=lambda factor: not isinstance(factor, int))
        return self.mul_add(self._product(others) if others else 1, last, addend)

    def _total(self, products: Iterable[Sequence[Number]]) -> Number:
        total: Number = 0
        for factors in products:
            total = self._product(factors, total)
        return total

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


def _cannot_fail() -> None:
    raise AssertionError("a size overflowed although its program's conditions hold")
