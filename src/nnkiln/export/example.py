"""The example of an export. Build systems compile every file in a library's folder, so it is empty unless asked for."""

import re
from collections.abc import Sequence

from nnkiln.export.lowering import End

SUFFIX = "_example.c"

_TITLE = "/* Runs the model once on inputs that stand for zero. It needs no C library. */\n"
_GUARD = (
    "/* Compile it with -D{macro}_EXAMPLE_MAIN. Without that it is empty, so that no program gets a second main. */\n"
)
_GUARD += "#ifdef {macro}_EXAMPLE_MAIN\n"
# The program that `example` writes, for any model. Release 0.1 wrote it without the guard.
_PROGRAM = re.compile(
    r"(static int read_row\(void \*context, int row, void \*to\) \{\n  \(void\)context, \(void\)row;\n"
    r"  for \(long i = 0; i < \w+ / \w+; \+\+i\) \(\(\w+ \*\)to\)\[i\] = (0|\w+_ZERO_POINT);\n  return 0;\n\}\n\n)?"
    r"static unsigned char arena\[\w+\] __attribute__\(\(aligned\(\w+\)\)\);\n(volatile \w+ \w+;\n)?\n"
    r"int main\(void\) \{\n(  long i;\n)?  int status;\n  \w+_init\(arena\);\n"
    r"(  for \(i = 0; i < \w+_ELEMENTS; \+\+i\) \w+\(arena\)\[i\] = (0|\w+_ZERO_POINT);\n)*"
    r"  status = \w+_run(\(arena\)|_streamed\(arena, read_row, 0\));\n"
    r"(  \w+_first_result = \w+\(arena\)\[0\];\n)?  return status;\n\}\n"
)


def example(prefix: str, inputs: Sequence[End], outputs: Sequence[End], *, streams: bool) -> str:
    macro = prefix.upper()
    filled = [at for at, end in enumerate(inputs) if end.view.size and not (streams and at == 0)]
    has_result = bool(outputs and outputs[0].view.size)
    lines = [
        *(row_reader(prefix, inputs[0]) if streams else []),
        f"static unsigned char arena[{macro}_ARENA_BYTES] __attribute__((aligned({macro}_ARENA_ALIGNMENT)));",
        *[f"volatile {prefix}_output0_t {prefix}_first_result;"] * has_result,
        "",
        "int main(void) {",
        *["  long i;"] * bool(filled),
        "  int status;",
        f"  {prefix}_init(arena);",
        *(f"  {filling(prefix, at, inputs[at], f'{prefix}_input{at}(arena)')}" for at in filled),
        f"  status = {prefix}_run{'_streamed(arena, read_row, 0)' if streams else '(arena)'};",
        *[f"  {prefix}_first_result = {prefix}_output0(arena)[0];"] * has_result,
        "  return status;",
        "}",
    ]
    return _guarded(prefix, "\n".join(lines) + "\n")


def filling(prefix: str, at: int, end: End, pointer: str) -> str:
    return f"for (i = 0; i < {prefix.upper()}_INPUT{at}_ELEMENTS; ++i) {pointer}[i] = {_zero(prefix, at, end)};"


def _zero(prefix: str, at: int, end: End) -> str:
    quantization = end.tensor.quantization
    return f"{prefix.upper()}_INPUT{at}_ZERO_POINT" if quantization and not quantization.per_channel else "0"


def row_reader(prefix: str, end: End) -> list[str]:
    macro, zero = f"{prefix.upper()}_INPUT0", _zero(prefix, 0, end)
    return [
        "static int read_row(void *context, int row, void *to) {",
        "  (void)context, (void)row;",
        f"  for (long i = 0; i < {macro}_ELEMENTS / {macro}_ROWS; ++i) (({prefix}_input0_t *)to)[i] = {zero};",
        "  return 0;",
        "}",
        "",
    ]


def renewed(prefix: str, text: str) -> str | None:
    """The example that an export left as `text`, with its guard. None if anyone else has written or edited it."""
    program = _PROGRAM.search(text)
    if program and text in (_opening(prefix) + program[0], guarded := _guarded(prefix, program[0])):
        return guarded
    return None


def _opening(prefix: str) -> str:
    return f'{_TITLE}#include "{prefix}.h"\n\n'


def _guarded(prefix: str, program: str) -> str:
    return f"{_opening(prefix)}{_GUARD.format(macro=prefix.upper())}{program}#endif\n"
