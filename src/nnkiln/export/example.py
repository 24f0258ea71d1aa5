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
    r"static unsigned char arena\[\w+\] __attribute__\(\(aligned\(\w+\)\)\);\n(volatile \w+ \w+;\n)?\n"
    r"int main\(void\) \{\n(  long i;\n)?  int status;\n  \w+_init\(arena\);\n"
    r"(  for \(i = 0; i < \w+_ELEMENTS; \+\+i\) \w+\(arena\)\[i\] = (0|\w+_ZERO_POINT);\n)*"
    r"  status = \w+_run\(arena\);\n(  \w+_first_result = \w+\(arena\)\[0\];\n)?  return status;\n\}\n"
)


def example(prefix: str, inputs: Sequence[End], outputs: Sequence[End]) -> str:
    macro = prefix.upper()
    filled = [(at, end.tensor.quantization) for at, end in enumerate(inputs) if end.view.size]
    has_result = bool(outputs and outputs[0].view.size)

    def fill(at: int, has_zero_point: bool) -> str:
        zero = f"{macro}_INPUT{at}_ZERO_POINT" if has_zero_point else "0"
        return f"  for (i = 0; i < {macro}_INPUT{at}_ELEMENTS; ++i) {prefix}_input{at}(arena)[i] = {zero};"

    lines = [
        f"static unsigned char arena[{macro}_ARENA_BYTES] __attribute__((aligned({macro}_ARENA_ALIGNMENT)));",
        *[f"volatile {prefix}_output0_t {prefix}_first_result;"] * has_result,
        "",
        "int main(void) {",
        *["  long i;"] * bool(filled),
        "  int status;",
        f"  {prefix}_init(arena);",
        *(fill(at, quantization is not None and not quantization.per_channel) for at, quantization in filled),
        f"  status = {prefix}_run(arena);",
        *[f"  {prefix}_first_result = {prefix}_output0(arena)[0];"] * has_result,
        "  return status;",
        "}",
    ]
    return _guarded(prefix, "\n".join(lines) + "\n")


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
