"""From a lowered model to one file of C99: a function for each kernel, and two that call them."""

import textwrap
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from nnkiln.backends.firmware.constants import Narrower
from nnkiln.backends.firmware.firmware import (
    WORD_BYTES,
    Constants,
    Failure,
    Firmware,
    Job,
    allowed_overlaps,
    as_scalar_code,
    for_microcontrollers,
)
from nnkiln.codegen.c import Printer, quoted
from nnkiln.codegen.c.c99 import C99
from nnkiln.compiler.ir import Buffer, If, Kernel, Routine, Step, Type, While
from nnkiln.compiler.ir.flow import Block, Flow
from nnkiln.compiler.ir.kernels import transform_kernels
from nnkiln.compiler.memory.planner import Plan
from nnkiln.compiler.passes.loops import merge_loops
from nnkiln.graph import DType

_NUMBERS_PER_LINE = 16
_PREAMBLE = """/* Written by nnkiln. Do not compile it with -ffast-math. */
{includes}

/* Each float operation rounds by itself, and the same bytes of the arena hold one type after another. */
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=off")
#endif
#ifdef __GNUC__
#define IN_ARENA __attribute__((__may_alias__))
#else
#define IN_ARENA
#endif
"""


def compile_source(job: Job) -> Firmware:
    program, narrow = for_microcontrollers(job.program), Narrower(job.stored_bits)
    scalar = {kernel: as_scalar_code(kernel, narrow) for kernel in program.kernels()}
    steps = transform_kernels(program, lambda kernel: [scalar[kernel]]).steps
    plan = job.plan(steps, allowed_overlaps(scalar), WORD_BYTES)
    file = _File(plan)
    file.add_entry(f"{job.prefix}_init", [as_scalar_code(kernel, narrow) for kernel in job.initialisers])
    file.add_entry(f"{job.prefix}_run", steps)
    flash = sum(buffer.nbytes for buffer in file.constants.buffers.values())
    return Firmware(file.source(f"{job.prefix}.h").encode(), plan, 8, flash, None, tuple(file.failures))


class _Function(Printer):
    def __init__(self, dialect: C99, kernel: Kernel) -> None:
        super().__init__(dialect)
        self.buffers: dict[Buffer, str] = {}
        self.problems: dict[str, None] = {}
        if isinstance(kernel, Routine):
            self.routine(kernel.body)
            return
        kernel = merge_loops(kernel)
        with ExitStack() as loops:
            for index in kernel.indices:
                self.hoist_reductions(kernel.value)
                loops.enter_context(self.loop(index))
            self.store(kernel.output.buffer, kernel.offset, kernel.value)

    def pointer(self, buffer: Buffer, *, writes: bool = False) -> str:
        return self.buffers.setdefault(buffer, f"p{len(self.buffers)}")

    def failure(self, problem: str) -> str:
        self.problems[problem] = None
        return "failed = 1;"


class _File(Flow[str]):
    def __init__(self, plan: Plan) -> None:
        self._plan, self._dialect = plan, C99()
        self._functions: dict[tuple[str, str], str] = {}  # the name for each distinct result type and rest
        self._entries: list[str] = []
        self._arena_types: dict[str, str] = {}
        self.constants = Constants()
        self.failures: list[Failure] = []

    def add_entry(self, name: str, steps: Sequence[Step]) -> None:
        calls = _indented(self.block(steps))
        start = "  unsigned char *bytes = (unsigned char *)arena;\n  (void)bytes;"
        self._entries.append(f"int {name}(void *arena) {{\n{start}\n{calls}  return 0;\n}}")

    def source(self, header: str) -> str:
        tables = [self._table(name, buffer) for name, buffer in self.constants.buffers.items()]
        includes = [f'"{header}"', "<stdint.h>", *["<math.h>"] * self._dialect.needs_mathematics]
        parts = [
            _PREAMBLE.format(includes="\n".join(f"#include {name}" for name in includes))
            + "".join(f"typedef {element} IN_ARENA {alias};\n" for alias, element in self._arena_types.items()),
            *self._dialect.helpers.values(),
            *tables,
            *(f"static {result} {name}{rest}" for (result, rest), name in self._functions.items()),
            *self._entries,
        ]
        return "\n\n".join(part.rstrip() for part in parts) + "\n"

    def _table(self, name: str, buffer: Buffer) -> str:
        assert buffer.data is not None
        element, data = self._dialect.element_name(buffer.dtype), buffer.data
        if buffer.dtype in (DType.FLOAT32, DType.FLOAT64) and np.isfinite(data).all():
            numbers = [self._dialect.literal(value, Type.of(buffer.dtype)).strip("()") for value in data.tolist()]
        elif buffer.dtype in (DType.FLOAT32, DType.FLOAT64):
            self._dialect.needs_mathematics = True
            spelled = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
            numbers = [spelled.get(repr(value), f"({element}){value!r}") for value in data.tolist()]
        else:
            values = data.view(element.removesuffix("_t")).tolist()
            numbers = [f"{value + 1} - 1" if value in (-(2**31), -(2**63)) else str(value) for value in values]
        rows = (", ".join(numbers[at : at + _NUMBERS_PER_LINE]) for at in range(0, len(numbers), _NUMBERS_PER_LINE))
        return "static const {} {}[] = {{\n  {}\n}};".format(element, name, ",\n  ".join(rows) or "0")

    def _pointer_type(self, buffer: Buffer) -> str:
        element = self._dialect.element_name(buffer.dtype)
        if buffer.data is not None:
            return f"const {element} *"
        alias = f"arena_{element.removesuffix('_t')}"
        self._arena_types[alias] = element
        return f"{alias} *"

    def _address(self, buffer: Buffer) -> str:
        if buffer.data is not None:
            return self.constants.name_of(buffer)
        return f"({self._pointer_type(buffer)})(void *)(bytes + {self._plan.offsets[buffer]})"

    def branch(self, step: If, then: Block[str], otherwise: Block[str]) -> str:
        return f"if ({self._flag(step)}) {{\n{_indented(then())}}} else {{\n{_indented(otherwise())}}}\n"

    def loop(self, step: While, test: Block[str], body: Block[str]) -> str:
        return f"for (;;) {{\n{_indented(test())}  if (!{self._flag(step)}) break;\n{_indented(body())}}}\n"

    def _flag(self, step: If | While) -> str:
        return f"bytes[{self._plan.offsets[step.condition]}]"

    def call(self, kernel: Kernel) -> str:
        function = _Function(self._dialect, kernel)
        parameters = ", ".join(self._pointer_type(buffer) + name for buffer, name in function.buffers.items())
        lines = ["  int failed = 0;", *function.lines, "  return failed;"] if function.problems else function.lines
        text = "int" if function.problems else "void", "({}) {{\n{}\n}}".format(parameters or "void", "\n".join(lines))
        name = self._functions.setdefault(text, f"kernel{len(self._functions)}")
        call = f"{name}({', '.join(map(self._address, function.buffers))})"
        if function.problems:
            self.failures.append(Failure(kernel.origins, tuple(function.problems)))
            call = f"if ({call}) return {len(self.failures)}"
        operators = ", ".join(origin.name for origin in kernel.origins)
        return f"{call};{f' /* {quoted(operators)} */' if operators else ''}\n"


def _indented(statements: list[str]) -> str:
    return textwrap.indent("".join(statements), "  ")
