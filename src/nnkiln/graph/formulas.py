"""Sizes and their conditions as plain data, which the disk cache can keep and which is quick to evaluate."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from nnkiln.graph.frozen import frozen
from nnkiln.graph.polynomials import Monomial, Terms, evaluate
from nnkiln.graph.sizes import FUNCTIONS, LARGEST, Scope, Size, map_sizes

_T = TypeVar("_T")
_Polynomial: TypeAlias = tuple[tuple[Monomial, int], ...]


@frozen
class Word:
    """In place of a Size: the number of its formula."""

    number: int


@frozen
class Formulas:
    """The atoms follow the symbols in number. The rest are polynomials over both."""

    atoms: tuple[tuple[str, tuple[_Polynomial, ...]], ...] = ()
    words: tuple[_Polynomial, ...] = ()
    zeros: tuple[_Polynomial, ...] = ()
    nonzeros: tuple[_Polynomial, ...] = ()
    naturals: tuple[_Polynomial, ...] = ()
    magnitudes: _Polynomial = ()

    @staticmethod
    def of(value: _T) -> tuple["Formulas", _T]:
        """Of the sizes in `value`; and `value` with a Word for each."""
        words: dict[Size, Word] = {}
        plain = map_sizes(lambda size: words.setdefault(size, Word(len(words))), value)
        writer = _Writer(next(iter(words)).scope if words else Scope())
        written = writer.all_of(words)
        return Formulas(tuple(writer.atoms), written), plain

    @staticmethod
    def of_conditions(scope: Scope) -> "Formulas":
        """All that `scope` has assumed so far."""
        writer, excesses = _Writer(scope), [size - floor for size, floor in scope.floors.items()]
        zeros, nonzeros, naturals = map(writer.all_of, (scope.zeros, scope.nonzeros, excesses))
        magnitudes = writer.renumbered(scope.magnitudes)
        return Formulas(tuple(writer.atoms), (), zeros, nonzeros, naturals, magnitudes)

    def at(self, symbols: Sequence[int]) -> list[int]:
        """The value of each word. The symbols may be sizes of another scope."""
        value_of = self._atoms_at(symbols).__getitem__
        return [evaluate(word, value_of) for word in self.words]

    def hold_at(self, symbols: Sequence[int]) -> bool:
        try:
            value_of = self._atoms_at(symbols).__getitem__
        except (ArithmeticError, ValueError):  # one of the conditions rules such operands out
            return False
        return (
            not any(evaluate(each, value_of) for each in self.zeros)
            and all(evaluate(each, value_of) for each in self.nonzeros)
            and all(evaluate(each, value_of) >= 0 for each in self.naturals)
            and evaluate(self.magnitudes, lambda atom: abs(value_of(atom))) <= LARGEST
        )

    def _atoms_at(self, symbols: Sequence[int]) -> list[int]:
        values = list(symbols)
        for function, operands in self.atoms:
            values.append(FUNCTIONS[function](*[evaluate(operand, values.__getitem__) for operand in operands]))
        return values


class _Writer:
    """Numbers just the atoms that are used."""

    def __init__(self, scope: Scope) -> None:
        self.atoms: list[tuple[str, tuple[_Polynomial, ...]]] = []
        self._scope, self._numbers = scope, {number: number for number in range(len(scope.arguments))}

    def all_of(self, sizes: Iterable[Any]) -> tuple[_Polynomial, ...]:
        return tuple(self.renumbered(size.terms if type(size) is Size else {(): size}) for size in sizes)

    def renumbered(self, terms: Terms) -> _Polynomial:
        return tuple(sorted((tuple(map(self._number_of, monomial)), c) for monomial, c in terms.items()))

    def _number_of(self, number: int) -> int:
        if number not in self._numbers:
            atom = self._scope.atoms[number]
            self.atoms.append((atom.function, self.all_of(atom.operands)))
            self._numbers[number] = len(self._numbers)
        return self._numbers[number]


def filled(value: _T, words: Sequence[int]) -> _T:
    return map_sizes(lambda word: words[word.number], value, Word)
