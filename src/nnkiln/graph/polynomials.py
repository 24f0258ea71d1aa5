"""Polynomials with integer coefficients over numbered atoms."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeAlias

Monomial: TypeAlias = tuple[int, ...]  # its atoms, in order; none for the constant term
Terms: TypeAlias = dict[Monomial, int]  # no coefficient is zero


def added(a: Terms, b: Terms) -> Terms:
    total = dict(a)
    for monomial, coefficient in b.items():
        if not (merged := total.get(monomial, 0) + coefficient):
            del total[monomial]
        else:
            total[monomial] = merged
    return total


def scaled(a: Terms, factor: int, atoms: Monomial = ()) -> Terms:
    return {tuple(sorted(monomial + atoms)) if atoms else monomial: c * factor for monomial, c in a.items()}


def multiplied(a: Terms, b: Terms) -> Terms:
    product: Terms = {}
    for monomial, coefficient in b.items():
        product = added(product, scaled(a, coefficient, monomial))
    return product


def divided(a: Terms, b: Terms) -> tuple[Terms, Terms]:
    """The quotient and the remainder of a long division."""

    def leading(terms: Terms) -> Monomial:
        return max(terms, key=lambda monomial: (len(monomial), monomial[::-1]))

    quotient: Terms = {}
    remainder: Terms = {}
    divisor = leading(b)
    while a:
        dividend = leading(a)
        atoms = tuple((Counter(dividend) - Counter(divisor)).elements()) if divisor else dividend
        if len(atoms) + len(divisor) == len(dividend) and a[dividend] % b[divisor] == 0:
            quotient[atoms] = a[dividend] // b[divisor]
            a = added(a, scaled(b, -quotient[atoms], atoms))
        else:
            remainder[dividend] = a[dividend]
            a = added(a, {dividend: -a[dividend]})
    return quotient, remainder


def substituted(a: Terms, atom: int, value: Terms) -> Terms:
    total: Terms = {}
    for monomial, coefficient in a.items():
        term = {tuple(other for other in monomial if other != atom): coefficient}
        for _ in range(monomial.count(atom)):
            term = multiplied(term, value)
        total = added(total, term)
    return total


def evaluate(terms: Iterable[tuple[Monomial, int]], value_of: Callable[[int], int]) -> int:
    total = 0
    for monomial, term in terms:
        for atom in monomial:
            term *= value_of(atom)
        total += term
    return total


def least(a: Terms, interval_of: Callable[[int], tuple[int, int]]) -> int:
    """A lower bound, term by term."""
    total = 0
    for monomial, coefficient in a.items():
        low = high = coefficient
        for atom in monomial:
            corners = [end * factor for end in (low, high) for factor in interval_of(atom)]
            low, high = min(corners), max(corners)
        total += low
    return total


def spelled(a: Terms, name_of: Callable[[int], str]) -> str:
    def term(monomial: Monomial) -> str:
        return "*".join([str(a[monomial])] * (a[monomial] != 1 or not monomial) + list(map(name_of, monomial)))

    text = " + ".join(map(term, sorted(a, reverse=True))).replace("+ -", "- ")
    return f"({text})" if len(a) > 1 else text
