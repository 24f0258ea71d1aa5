"""Kernels whose text differs only in numbers become one function, which takes those numbers as arguments.

A driver takes about as long to compile a function as Python takes to prepare a whole model.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnkiln.backends.opencl.writer import KernelCode

_MOST_NUMBERS = 48  # that a function takes; the host sets and the driver sends each one
_NUMBER = r"\d[\d.]*(?:e[+-]\d+)?f|\d+u?"
_LITERAL = re.compile(rf"(\(-(?:{_NUMBER})\)|(?<![\w.])(?<!\d[eE][+-])(?:{_NUMBER})(?![\w.]))")
_SUBTRACTED = re.compile(r" - ([1-9]\d{0,8})(?![\w.])")
# What a compiler needs to know, or is much quicker for knowing: arrays' sizes, loops' counts and divisors.
_KEPT = re.compile(r"\s*(#|for \(|(__local )?\w+ \w+\[)|.*( [/%] \S*\d|floor_(div|mod))")
_AFTER_NUMBERS = re.compile(r"(?=, (const )?__global uchar \*restrict own|\) \{$)")


def shared(codes: Sequence[KernelCode]) -> list[KernelCode]:
    """The same kernels, with as few different definitions as can be."""
    parts = {definition: _taken_apart(definition) for definition in {code.definition for code in codes}}
    alike: defaultdict[object, dict[str, list[str]]] = defaultdict(dict)
    for code in codes:
        texts, literals = parts[code.definition]
        alike[code.items, texts, tuple(map(_kind, literals))][code.definition] = literals
    joined = {key: _joined(members, parts[next(iter(members))][0]) for key, members in alike.items()}

    def sharing(code: KernelCode) -> KernelCode:
        texts, literals = parts[code.definition]
        definition, places = joined[code.items, texts, tuple(map(_kind, literals))]
        if not places or len(code.numbers) + len(places) > _MOST_NUMBERS:
            return code
        return replace(code, definition=definition, numbers=(*code.numbers, *(_bits(literals[at]) for at in places)))

    return list(map(sharing, codes))


def _taken_apart(definition: str) -> tuple[tuple[str, ...], list[str]]:
    """The literals that may become arguments, and the texts around them."""
    texts, literals = [""], list[str]()
    for line in definition.splitlines(keepends=True):
        first, *rest = [line] if _KEPT.match(line) else _LITERAL.split(_SUBTRACTED.sub(r" + (-\1)", line))
        texts[-1] += first
        literals += rest[::2]
        texts += rest[1::2]
    return tuple(texts), literals


def _joined(members: dict[str, list[str]], texts: Sequence[str]) -> tuple[str, list[int]]:
    """One definition for all, and where a member has the literal for each new argument."""
    places: dict[tuple[str, ...], int] = {}  # literals that are equal in every member share an argument
    pieces = [texts[0]]
    for at, column in enumerate(zip(*members.values(), strict=True)):
        is_common = len(set(column)) == 1
        name = "" if is_common else f"s{places.setdefault(column, at)}"
        pieces += [column[0] if is_common else _kind(column[0]).format(name), texts[at + 1]]
    parameters, body = "".join(pieces).split("\n", 1)
    added = "".join(f", int s{at}" for at in places.values())
    return f"{_AFTER_NUMBERS.sub(added, parameters, count=1)}\n{body}", list(places.values())


def _kind(literal: str) -> str:
    """How a 32-bit argument stands for it. One that needs more bits stands for itself."""
    digits = literal.strip("(-)")
    if digits[-1] == "f":
        return "as_float({})"
    if digits[-1] == "u":
        return "(uint){}" if digits == literal and int(digits[:-1]) < 1 << 32 else literal
    return "{}" if digits.isdecimal() and int(digits) < 1 << 31 else literal


def _bits(literal: str) -> int:
    number = literal.strip("(u)")
    return int((np.float32(number[:-1]) if number[-1] == "f" else np.int64(number).astype(np.int32)).view(np.int32))
