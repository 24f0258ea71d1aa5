"""Writes docs/operators.md from the registry of operators. Run it after adding or changing one."""

from pathlib import Path

from nnkiln.compiler.lowering import rule_for
from nnkiln.formats.schemas.dialects import dialect
from nnkiln.graph import CUSTOM_PREFIX
from nnkiln.ops import Definition, definitions

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
NOT_OPERATORS = {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
AT_COMPILE_TIME = {"CALL_ONCE", "HASHTABLE", "RANK", "SHAPE", "VAR_HANDLE"}

INTRODUCTION = """\
# Operators

`python tools/operator_table.py` writes this page from the registry.

Each operator runs on the reference back end. One marked *compiled* also runs as generated code, except on strings and
in [a few cases](python.md#shapes-that-data-decides) where data decides its shapes. *Types* are those of its main
input. Any other combination of types and options
is refused by `nnkiln.compile`, which lists all of a model's refusals at once. An operator's version number is ignored.
"""


def builtins(format: str) -> set[str]:
    return set(dialect(format).schema.enums["BuiltinOperator"].codes) - NOT_OPERATORS


def missing(format: str) -> list[str]:
    return sorted(builtins(format) - definitions().keys())


def row(definition: Definition) -> str:
    name = definition.name
    runs = "when compiling" if name in AT_COMPILE_TIME else "compiled" if rule_for(name) else "reference"
    types = ", ".join(map(str, definition.types)) or "any"
    return f"| `{name.removeprefix(CUSTOM_PREFIX)}` | {types} | {runs} | {definition.note} |".replace("|  |", "| |")


def page() -> str:
    known = {name: definition for name, definition in definitions().items() if not definition.is_python}
    tflite, circle = builtins("tflite"), builtins("circle") - builtins("tflite")
    custom = {name for name in known if name.startswith(CUSTOM_PREFIX)}
    others = {name for name in known.keys() - tflite - circle - custom if not name.startswith("nnkiln:")}
    lines = [INTRODUCTION]
    for title, names in (("TFLite", tflite), ("Circle", circle), ("Custom", custom), ("NNAPI only", others)):
        if rows := [row(known[name]) for name in sorted(names & known.keys())]:
            lines += [
                f"## {title} ({len(rows)})\n",
                "| operator | types | runs | notes |",
                "|---|---|---|---|",
                *rows,
                "",
            ]
    lines.append("## Not implemented\n")
    for reason, names in (
        ("In TFLite's schema, but LiteRT's interpreter does not run them either", missing("tflite")),
        ("In Circle's schema", sorted(circle - known.keys())),
    ):
        lines += [f"{reason}: {', '.join(f'`{name}`' for name in names)}.\n"] if names else []
    lines.append("Other custom operators can be [written in Python](python.md#custom-operators).")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
