"""Reads a whole flatbuffer into dictionaries, trusting none of its offsets or lengths.

Offsets only point forwards, so there are no cycles. But many may point at one object, and a small file could unfold
into a huge tree; so everything that is decoded is charged to a budget in proportion to the file's size.
"""

import struct
from collections.abc import Collection
from typing import Any, NoReturn, TypeAlias

import numpy as np

from nnkiln.formats.flatbuffer.schema import SCALARS, Field, Kind, Schema
from nnkiln.graph import Array, ModelError
from nnkiln.graph.limits import MAX_LIST_ITEMS, MAX_OPERATORS

Table: TypeAlias = dict[str, Any]
_Layout: TypeAlias = tuple[Table, list[tuple[Field, int, int]]]  # defaults; each present field, its offset, its tag's

_UNSIGNED = SCALARS["uint32"].unpack_from
_SIGNED = SCALARS["int32"].unpack_from
_SHORT = SCALARS["uint16"].unpack_from
_PAST_THE_END = "an offset points past the end"
_UNFOLDING = 8  # how many times its own size a file may decode to, for writers that share strings and vectors


class Unreadable(Table):
    """A table that fails only if it is looked at."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def __missing__(self, _: str) -> NoReturn:
        self.fail()

    def fail(self) -> NoReturn:
        raise ModelError(self._problem)


def read(data: Array, schema: Schema, optional: Collection[str] = ()) -> Table:
    """The root table of the bytes `data`, with every field of every table filled in.

    A damaged table of an `optional` type raises its error when one of its fields is read.
    """
    reader = _Reader(data, schema, optional)
    try:
        return reader.table(reader.follow(0), schema.root)
    except struct.error:  # positions are never negative, so `struct` itself catches each read past the end
        reader.damaged(_PAST_THE_END)


class _Reader:
    def __init__(self, data: Array, schema: Schema, optional: Collection[str]) -> None:
        self.optional = optional
        self.data = data
        self.view = data.data
        self.schema = schema
        self.budget = _UNFOLDING * data.size + (1 << 16)
        self.layouts: dict[tuple[str, int], _Layout] = {}

    def damaged(self, problem: str) -> NoReturn:
        raise ModelError(self.description(problem))

    def description(self, problem: str) -> str:
        return f"the file is truncated or damaged: {problem} (it has {self.data.size:,} bytes)"

    def optional_table(self, at: int, name: str) -> Table:
        try:
            return self.table(self.follow(at), name)
        except (ModelError, struct.error) as error:
            return self.unreadable(error)

    def unreadable(self, error: Exception) -> Table:
        self.charge(16)
        return Unreadable(str(error) if isinstance(error, ModelError) else self.description(_PAST_THE_END))

    def charge(self, size: int) -> None:
        self.budget -= size
        if self.budget < 0:
            self.damaged("it refers to the same data over and over")

    def follow(self, position: int) -> int:
        offset: int = _UNSIGNED(self.view, position)[0]
        return position + offset

    def layout(self, vtable: int, name: str) -> _Layout:
        if vtable < 0:
            self.damaged(f"the layout of a {name} table lies before the start")
        size = _SHORT(self.view, vtable)[0]
        if size < 4 or size % 2:
            self.damaged(f"the layout of a {name} table has the impossible size {size}")

        def offset(slot: int) -> int:
            return _SHORT(self.view, vtable + 4 + 2 * slot)[0] if 4 + 2 * slot < size else 0

        fields = self.schema.fields(name).values()
        present = [
            (field, offset(field.slot), offset(field.slot - 1) if field.kind is Kind.UNION else 0)
            for field in fields
            if offset(field.slot)
        ]
        self.layouts[name, vtable] = {field.name: field.default for field in fields}, present
        return self.layouts[name, vtable]

    def table(self, position: int, name: str) -> Table:
        self.charge(16)
        view = self.view
        vtable = position - _SIGNED(view, position)[0]
        defaults, present = self.layouts.get((name, vtable)) or self.layout(vtable, name)
        table = defaults.copy()
        for field, offset, tag_offset in present:
            at = position + offset
            if field.kind is Kind.SCALAR:
                number = SCALARS[field.scalar].unpack_from(view, at)[0]
                table[field.name] = self.member(field, number) if field.enum else number
            elif field.kind is Kind.TABLE:
                table[field.name] = self.table(self.follow(at), field.type)
            elif field.kind is Kind.UNION:
                tag = SCALARS["uint8"].unpack_from(view, position + tag_offset)[0] if tag_offset else 0
                table[field.name] = self.union(at, field, tag) if tag else None
            else:
                try:
                    table[field.name] = self.sequence(self.follow(at), field)
                except (ModelError, struct.error) as error:
                    if field.type not in self.optional or name != self.schema.root:
                        raise
                    table[field.name] = (self.unreadable(error),)
        return table

    def member(self, field: Field, code: int) -> str:
        assert field.enum
        if code not in field.enum.names:
            raise ModelError(
                f"the field {field.name!r} holds {code}, which is no known {field.type}: "
                "the file is damaged, or newer than this nnkiln"
            )
        return field.enum.names[code]

    def union(self, position: int, field: Field, tag: int) -> tuple[str, Table]:
        assert field.enum
        name = field.enum.names.get(tag, f"{field.type}_{tag}")  # a newer member reads as a table with no fields
        return name, self.table(self.follow(position), name)

    def sequence(self, position: int, field: Field) -> Any:
        count = _UNSIGNED(self.view, position)[0]
        kind, scalar = field.kind, SCALARS.get(field.scalar)
        start = position + 4
        end = start + count * (scalar.size if scalar else 4 if kind is Kind.TABLES else 1)
        if end > len(self.view):
            self.damaged(f"the field {field.name!r} reaches past the end")
        if kind is Kind.ARRAY and field.scalar == "uint8":
            return self.data[start:end]
        self.charge(end - start)
        if kind is Kind.TABLES:
            if count > (limit := MAX_OPERATORS if field.type == "Operator" else MAX_LIST_ITEMS):
                raise ModelError(f"it has {count:,} {field.name}, which is past the limit of {limit:,}")
            if field.type in self.optional:
                return tuple([self.optional_table(at, field.type) for at in range(start, end, 4)])
            return tuple([self.table(self.follow(at), field.type) for at in range(start, end, 4)])
        if kind is Kind.STRING:
            return str(self.view[start:end], "utf-8", "replace")
        if scalar is None:
            return bytes(self.view[start:end])
        if kind is Kind.ARRAY:
            array = np.frombuffer(self.data, scalar.format, count, start)
            return array if array.flags.aligned else np.frombuffer(array.tobytes(), array.dtype)
        numbers = struct.unpack_from(f"<{count}{scalar.format[1]}", self.view, start)
        return tuple(self.member(field, number) for number in numbers) if field.enum else numbers
