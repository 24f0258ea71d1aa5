"""Kernels whose text differs only in numbers become one function, which takes those numbers as arguments.

A driver takes about as long to compile a function as Python takes to prepare a whole model.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from nnkiln.backends.opencl.writer import KernelCode

_MOST_NUMBERS = 48  # that a function takes: every device allows 256 bytes of arguments beside a few buffers
_LITERAL = re.compile(r"(?<![\w.])(?<!\d[eE][+-])(\d{1,9}|\d{1,10}u|\d[\d.]*(?:e[+-]\d+)?f)(?![\w.])")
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
        first, *rest = [line] if _KEPT.match(line) else _LITERAL.split(line)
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
        spelled = {"": name, "u": f"(uint){name}", "f": f"as_float({name})"}[_kind(column[0])]
        pieces += [column[0] if is_common else spelled, texts[at + 1]]
    parameters, body = "".join(pieces).split("\n", 1)
    added = "".join(f", int s{at}" for at in places.values())
    return f"{_AFTER_NUMBERS.sub(added, parameters, count=1)}\n{body}", list(places.values())


def _kind(literal: str) -> str:
    return literal[-1] if literal[-1] in "uf" else ""


def _bits(literal: str) -> int:
    packed = struct.pack("f", float(literal[:-1])) if literal[-1] == "f" else struct.pack("I", int(literal.rstrip("u")))
    return int(struct.unpack("i", packed)[0])
