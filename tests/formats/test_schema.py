"""Our tables of the schemas against the code that flatc generated from the originals."""

import importlib
import inspect
import re

import pytest
from ai_edge_litert import schema_py_generated as tflite
from circle_schema import circle

from nnkiln.formats.flatbuffer.schema import Kind
from nnkiln.formats.schemas.dialects import dialect

FORMATS = pytest.mark.parametrize("name", ["tflite", "circle"])
RENAMED = {"AdjointLhs": "AdjX", "AdjointRhs": "AdjY"}


def module_of(name, declaration):
    return tflite if name == "tflite" else importlib.import_module(f"{circle.__name__}.{declaration}")


class Recorder:
    """Stands in for a flatbuffers.Builder, and keeps the one call that it gets."""

    def __getattr__(self, method):
        return lambda slot, _, default: setattr(self, "call", (slot, method[7:-4].lower(), default))


def their_fields(module, table):
    """By field: its slot, stored type and default, and the type of its elements."""
    fields = {}
    for function in dir(module):
        if not (match := re.fullmatch(f"{table}Add([A-Z]\\w*)", function)):
            continue
        getattr(module, function)(recorder := Recorder(), 0)
        element = None
        if recorder.call[1] == "uoffsettrelative":
            source = inspect.getsource(getattr(getattr(module, table), match[1]))
            found = re.search(r"obj = (\w+)\(\)|\.Get\(flatbuffers\.number_types\.(\w+)Flags|\.(String)\(", source)
            element = ("[]" if "(self, j)" in source else "") + (found[found.lastindex].lower() if found else "table")
        fields[RENAMED.get(match[1], match[1])] = (*recorder.call, element)
    return fields


def our_fields(schema, table):
    fields = {}
    for field in schema.fields(table).values():
        name = field.name.title().replace("_", "")
        if field.kind is Kind.SCALAR:
            fields[name] = (
                field.slot,
                field.scalar,
                field.enum.codes[field.default] if field.enum else field.default,
                None,
            )
            continue
        if field.kind is Kind.UNION:
            fields[f"{name}Type"] = field.slot - 1, "uint8", 0, None
        single = {Kind.UNION: "table", Kind.TABLE: field.type.lower(), Kind.STRING: "string", Kind.BYTES: "[]uint8"}
        fields[name] = field.slot, "uoffsettrelative", 0, single.get(field.kind, f"[]{field.scalar.lower()}")
    return fields


@FORMATS
def test_every_table_that_a_model_can_reach_matches(name):
    schema = dialect(name).schema
    pending, seen = [schema.root], {"NONE"}
    while pending:
        table = pending.pop()
        if table in seen:
            continue
        seen.add(table)
        assert our_fields(schema, table) == their_fields(module_of(name, table), table), table
        for field in schema.fields(table).values():
            if field.kind in (Kind.TABLE, Kind.TABLES, Kind.UNION):
                pending += field.enum.codes if field.enum else [field.type]
    assert len(seen) > 160


@FORMATS
def test_every_enum_and_union_matches(name):
    schema = dialect(name).schema
    for title, ours in (schema.enums | schema.unions).items():
        theirs = vars(getattr(module_of(name, title), title))
        assert ours.codes == {member: code for member, code in theirs.items() if member[0] != "_"}, title


def test_the_options_that_operators_share_are_for_operators_that_exist():
    rules = dialect("circle")
    assert set(rules.options) <= set(rules.schema.enums["BuiltinOperator"].codes)
    assert rules.options["SUM"] == ("builtin_options", "ReducerOptions")
    assert rules.options["STABLEHLO_PAD"] == ("builtin_options_2", "StablehloPadOptions")
