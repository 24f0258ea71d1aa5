"""A small notation for FlatBuffers schemas: one declaration a line, continued on indented lines.

    enum Padding int8: SAME VALID            members count up from 0, or from an explicit NAME=value
    union Details: NONE Custom Blockwise     members are tables; one that is never declared has no fields
    table Pool: padding:Padding steps:[int32] size:int32=1 _ details:Details

A table lists its fields in slot order; `_` is a retired slot, and a union takes two. Besides scalars, enums, tables
and `[vectors]`, a field can be a `string`, `bytes`, or an `<array>` of scalars, which is read as a NumPy view.
A later declaration replaces an earlier one, and `...` among its members stands for those of the earlier one.
"""

import re
import struct
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from nnkiln.graph.frozen import frozen

SCALARS = {
    name: struct.Struct(f"<{code}")
    for name, code in {
        "bool": "?",
        "int8": "b",
        "uint8": "B",
        "uint16": "H",
        "int32": "i",
        "uint32": "I",
        "int64": "q",
        "uint64": "Q",
        "float32": "f",
    }.items()
}


class Kind(Enum):
    SCALAR = auto()  # a number, or the name of an enum's member
    STRING = auto()
    BYTES = auto()
    ARRAY = auto()  # a read-only NumPy array
    VECTOR = auto()  # a tuple of what SCALAR gives
    TABLE = auto()  # a dictionary
    TABLES = auto()  # a tuple of dictionaries
    UNION = auto()  # the member's name and its dictionary


@frozen
class Enumeration:
    scalar: str
    codes: dict[str, int]
    names: dict[int, str]


@frozen
class Field:
    name: str
    slot: int  # a union's tag is in the slot before
    kind: Kind
    type: str  # of the field, or of each of its elements
    scalar: str  # how a number or an enum's member is stored
    enum: Enumeration | None
    default: Any  # what an absent field reads as


_DECLARATION = re.compile(r"^(enum|union|table) (\w+) ?(\w*):(.*(?:\n +.*)*)", re.MULTILINE)
_EMPTY = {Kind.STRING: "", Kind.BYTES: b"", Kind.VECTOR: (), Kind.TABLES: ()}


class Schema:
    def __init__(self, identifier: bytes, root: str, declarations: str) -> None:
        self.identifier = identifier
        self.root = root
        self.enums: dict[str, Enumeration] = {}
        self.unions: dict[str, Enumeration] = {}
        self.tables: dict[str, str] = {}  # parsed on first use, since a model needs few of them
        self._fields: dict[str, dict[str, Field]] = {}
        for keyword, name, scalar, body in _DECLARATION.findall(re.sub(r"#.*", "", declarations)):
            if keyword == "table":
                self.tables[name] = body
            else:
                known = self.enums if keyword == "enum" else self.unions
                known[name] = _enumeration(scalar or "uint8", body, known.get(name))

    def fields(self, table: str) -> dict[str, Field]:
        if table not in self._fields:
            self._fields[table] = {field.name: field for field in self._parse(self.tables.get(table, ""))}
        return self._fields[table]

    def _parse(self, body: str) -> Iterator[Field]:
        slot = 0
        for word in body.split():
            if word != "_":
                name, _, rest = word.partition(":")
                spelling, _, default = rest.partition("=")
                slot += spelling in self.unions
                yield self._field(name, slot, spelling, int(default or 0))
            slot += 1

    def _field(self, name: str, slot: int, spelling: str, default: int) -> Field:
        element = spelling.strip("[]<>")
        enum = self.enums.get(element) or self.unions.get(element)
        scalar = enum.scalar if enum else element
        if element in self.unions:
            kind = Kind.UNION
        elif element in ("string", "bytes"):
            kind = Kind[element.upper()]
        elif scalar in SCALARS:
            kind = {"[": Kind.VECTOR, "<": Kind.ARRAY}.get(spelling[0], Kind.SCALAR)
        else:
            kind = Kind.TABLES if spelling[0] == "[" else Kind.TABLE
        absent: Any = _EMPTY.get(kind)
        if kind is Kind.SCALAR:
            absent = enum.names[default] if enum else {"bool": bool, "float32": float}.get(scalar, int)(default)
        return Field(name, slot, kind, element, scalar, enum, absent)


def _enumeration(scalar: str, body: str, earlier: Enumeration | None) -> Enumeration:
    codes: dict[str, int] = {}
    code = -1
    for word in body.split():
        if word == "..." and earlier:
            codes |= earlier.codes
            continue
        name, _, explicit = word.partition("=")
        codes[name] = code = int(explicit) if explicit else code + 1
    return Enumeration(scalar, codes, {code: name for name, code in codes.items()})
