"""A script's native arithmetic is that of `Formulas`, and fails where 64 bits would not do."""

import numpy as np
import pytest

from nnkiln.backends.cpu.host.script import Cell, Script, value_of
from nnkiln.graph.formulas import Formulas, Word
from nnkiln.graph.sizes import FUNCTIONS

SYMBOLS = 3


def random_formulas(rng):
    def polynomial(atoms):
        monomials = {tuple(sorted(rng.integers(atoms, size=rng.integers(3)).tolist())) for _ in range(3)}
        return tuple((monomial, int(rng.choice([-7, -1, 1, 2, 16]))) for monomial in sorted(monomials))

    def natural(atoms):
        atoms_so_far.append(("largest", (polynomial(atoms), (((), 1),))))
        return (((len(atoms_so_far) + SYMBOLS - 1,), 1),)

    atoms_so_far = [("largest", tuple(polynomial(SYMBOLS) for _ in range(3)))]
    atoms_so_far.append(("quotient", (polynomial(SYMBOLS), natural(SYMBOLS))))
    atoms_so_far.append(("bits", (natural(SYMBOLS),)))
    atoms_so_far.append(("power", ((((len(atoms_so_far) + SYMBOLS - 1,), 1),),)))
    assert {function for function, _ in atoms_so_far} == FUNCTIONS.keys()
    count = SYMBOLS + len(atoms_so_far)
    words = tuple(polynomial(count) for _ in range(6))
    zeros = (polynomial(SYMBOLS),) * int(rng.random() < 0.1)
    magnitudes = tuple((monomial, abs(factor) << 14) for monomial, factor in polynomial(count))
    return Formulas(tuple(atoms_so_far), words, zeros, (polynomial(SYMBOLS),), (polynomial(count),), magnitudes)


def scripted(formulas, symbols):
    """Its run gives the words, or None where the conditions do not hold."""
    script = Script()
    script.otherwise = script.stop(lambda: None)
    script.require(formulas, symbols)
    words = script.filler(formulas, symbols)(list(map(Word, range(len(formulas.words)))))
    script.jump(script.stop(lambda: list(map(value_of, words))))
    script.finish()
    return script


@pytest.mark.parametrize("seed", range(20))
def test_words_and_conditions_are_pythons(seed):
    rng = np.random.default_rng(seed)
    formulas, cells, known = random_formulas(rng), [Cell(), Cell()], int(rng.integers(-3, 9))
    script = scripted(formulas, [*cells, known])
    for _ in range(50):
        cells[0].value, cells[1].value = numbers = rng.integers(-9, 30, 2).tolist()
        numbers.append(known)
        assert script.run(()) == (formulas.at(numbers) if formulas.hold_at(numbers) else None)


@pytest.mark.parametrize(("number", "expected"), [(1 << 20, [1 << 60]), (1 << 21, None), (-(1 << 40), None)])
def test_an_overflow_fails(number, expected):
    assert scripted(Formulas(words=((((0, 0, 0), 1),),)), [Cell(number)]).run(()) == expected
