"""Arithmetic on run-time sizes agrees with that on integers wherever its conditions hold."""

import itertools
import operator
import random

import pytest

from nnkiln.graph import sizes
from nnkiln.graph.formulas import Formulas, filled
from nnkiln.graph.sizes import Narrowed, Scope


def symbols(*samples):
    scope = Scope()
    for sample in samples:
        scope.symbol(sample, typical=10)
    return scope, *scope.arguments


def positive(divisor):
    return sizes.larger(divisor, 1)


STEPS = (
    operator.add,
    operator.sub,
    operator.mul,
    lambda a, b: a // positive(b),
    lambda a, b: a % positive(b),
    lambda a, b: a // -positive(b) + b % -3,
    lambda a, b: -(-a // 4) * 2 - (b + 1) // 2,
    lambda a, b: (6 * a + 4 * b + 3) // 8,
    sizes.larger,
    sizes.smaller,
    lambda a, b: a if a < b else b + 1,
    lambda a, b: a - 1 if a == b + 3 else a * 2 if a else 5,
    lambda a, b: (1 << sizes.smaller(abs(a).bit_length(), 9)) + b,
)


def computed(seed, numbers):
    rng, values = random.Random(seed), [*numbers, 2, 3, -5]
    for _ in range(7):
        values.append(rng.choice(STEPS)(rng.choice(values[-4:]), rng.choice(values)))
    return values


@pytest.mark.parametrize("seed", range(150))
def test_formulas_and_intervals_hold_wherever_the_conditions_do(seed):
    sample = random.Random(seed).choices((1, 2, 5, 8, -3), k=2)
    scope = symbols(*sample)[0]
    while True:
        try:
            results = computed(seed, scope.arguments)
            break
        except Narrowed:
            pass
    conditions, (formulas, words) = Formulas.of_conditions(scope), Formulas.of(results)
    assert conditions.hold_at(sample)
    for point in filter(conditions.hold_at, itertools.product((1, 2, 3, 4, 7, 8, 33, -1, -2, -9), repeat=2)):
        expected = computed(seed, point)
        assert filled(words, formulas.at(point)) == expected
        assert all(low <= x <= high for x, (low, high) in zip(expected, map(sizes.interval, results), strict=True))


def test_two_ways_to_one_size_give_one_object():
    _, height, width = symbols(37, 5)
    assert ((height - 1) // 2 + 1 + 1) // 2 is -(-height // 4)
    assert (height - 2) * (width + 1) * 16 // (width + 1) is 16 * height - 32


def test_the_padding_of_a_strided_layer_is_known_to_be_small():
    _, height = symbols(37)
    half = -(-height // 2)
    assert sizes.interval((-(-half // 2) - 1) * 2 + 3 - half) == (1, 2)


def test_only_what_is_not_proven_becomes_a_condition():
    scope, length = symbols(20)
    assert length > 0 and not sizes.at_most(length, 100) and not sizes.same(length, 20) and length <= 50
    conditions = Formulas.of_conditions(scope)
    assert [conditions.hold_at([size]) for size in (0, 1, 50, 51)] == [False, True, True, False]


def test_the_condition_that_narrow_sizes_share_holds_at_the_sample():
    scope, a, b = symbols(1 << 20, 1 << 20)
    assert sizes.narrow(a) and sizes.narrow(5000 * (a - b)) and not sizes.narrow(a * b)
    conditions = Formulas.of_conditions(scope)
    assert conditions.hold_at([1 << 20, 1 << 20]) and not conditions.hold_at([1 << 20, 1 << 19])


@pytest.mark.parametrize(
    ("ask", "left"),
    [
        (lambda a, b: range(b), ("s0", "6")),
        (lambda a, b: 1 << b + 60, ("s0", "6")),
        (lambda a, b: 0.5 * b, ("s0", "6")),
        (lambda a, b: 4 * a == 4 * b, ("s0", "s0")),
        (lambda a, b: a * b == 6 * b, ("6", "s1")),
    ],
)
def test_a_symbol_that_must_be_known_is_replaced(ask, left):
    scope, *arguments = symbols(6, 6)
    with pytest.raises(Narrowed):
        ask(*arguments)
    assert tuple(map(str, scope.arguments)) == left
    assert not Formulas.of_conditions(scope).hold_at([5, 7])
