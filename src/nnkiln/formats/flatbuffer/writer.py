"""Writes dictionaries, as the reader gives them, to a flatbuffer. A field that is missing or None is left out."""

import struct
from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np

from nnkiln.formats.flatbuffer.schema import SCALARS, Field, Kind, Schema
from nnkiln.graph import ModelError

ALIGNMENT = 16  # of byte arrays, which other runtimes use in place as weights


def write(root: Mapping[str, Any], schema: Schema) -> bytearray:
    writer = _Writer(schema)
    writer.builder.Finish(writer.table(root, schema.root), schema.identifier or None)
    output: bytearray = writer.builder.Output()
    return output


class _Writer:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.builder = flatbuffers.Builder(1 << 12)

    def table(self, table: Mapping[str, Any], name: str) -> int:
        fields, builder = self.schema.fields(name), self.builder
        if unknown := [key for key in table if key not in fields]:
            raise ModelError(f"{name} has no field {unknown[0]!r}; it has {', '.join(fields) or 'none'}")
        numbers: list[tuple[str, int, Any]] = []
        offsets: list[tuple[int, int]] = []
        for field in fields.values():
            value = table.get(field.name)
            if value is None:
                continue
            try:
                if field.kind is Kind.SCALAR:
                    if (number := _number(field, value)) != _number(field, field.default):
                        numbers.append((field.scalar, field.slot, number))
                elif field.kind is Kind.UNION:
                    numbers.append((field.scalar, field.slot - 1, _number(field, value[0])))
                    offsets.append((field.slot, self.table(value[1], value[0])))
                else:
                    offsets.append((field.slot, self.child(field, value)))
            except (struct.error, OverflowError, TypeError) as error:
                raise ModelError(f"{name}.{field.name} holds {field.type}, and cannot hold {value!r:.80}") from error
        builder.StartObject(max((field.slot + 1 for field in fields.values()), default=0))
        for slot, offset in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for scalar, slot, number in sorted(numbers, key=lambda entry: -SCALARS[entry[0]].size):  # least padding
            getattr(builder, f"Prepend{scalar.capitalize()}Slot")(slot, number, None)
        return int(builder.EndObject())

    def child(self, field: Field, value: Any) -> int:
        builder = self.builder
        if field.kind is Kind.TABLE:
            return self.table(value, field.type)
        if field.kind is Kind.STRING:
            return int(builder.CreateString(str.encode(value, "utf-8", "replace")))
        if field.kind is Kind.TABLES:
            offsets = [self.table(table, field.type) for table in value]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return int(builder.EndVector())
        if field.kind is Kind.BYTES:
            return int(builder.CreateByteVector(bytes(value)))
        layout = SCALARS[field.scalar].format
        array = np.asarray(value if field.kind is Kind.ARRAY else [_number(field, item) for item in value], layout)
        if field.kind is Kind.ARRAY and array.itemsize == 1:
            builder.Prep(ALIGNMENT, array.size)
        return int(builder.CreateNumpyVector(array))


def _number(field: Field, value: Any) -> Any:
    """`value` as the file will hold it."""
    if field.enum:
        if value not in field.enum.codes:
            raise ModelError(
                f"{field.name} cannot be {value!r}: a {field.type} is one of {', '.join(field.enum.codes)}"
            )
        return field.enum.codes[value]
    scalar = SCALARS[field.scalar]
    return scalar.unpack(scalar.pack(value))[0]
