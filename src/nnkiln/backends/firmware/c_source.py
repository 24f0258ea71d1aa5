"""From a lowered model to one file of C99: a function for each kernel, and two that call them."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from nnkiln.backends.firmware.arranging import Chained, Finish, Finished, arrange
from nnkiln.backends.firmware.choosing import Chooser
from nnkiln.backends.firmware.firmware import Constants, Failure, Firmware, Job, for_microcontrollers
from nnkiln.backends.firmware.layers import layers_of
from nnkiln.backends.firmware.scripts import STOPPED, Script, script_of, supplied_row_bytes
from nnkiln.backends.firmware.targets import Core
from nnkiln.codegen.c import Dialect, Printer, quoted
from nnkiln.codegen.c.c99 import C99
from nnkiln.compiler.ir import Buffer, Expr, If, Kernel, Op, Routine, Step, Type, While
from nnkiln.compiler.ir.flow import Block, Flow
from nnkiln.compiler.memory.planner import Plan
from nnkiln.compiler.passes.loops import merge_loops
from nnkiln.compiler.schedule.lines import WORD_BYTES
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
/* Built for size, as Arduino and ESP-IDF do, the register tiles would spill. */
#if defined(__OPTIMIZE_SIZE__) && defined(__GNUC__) && !defined(__clang__) && !defined(__AVR__)
#pragma GCC optimize("O2", "no-tree-loop-distribute-patterns")
#endif
#ifdef __GNUC__
#define IN_ARENA __attribute__((__may_alias__))
#else
#define IN_ARENA
#endif

/* An AVR or an ESP8266 would copy plain constants to its RAM. In flash they take other instructions to read. */
#if defined(__AVR_HAVE_ELPM__) && {flash_bytes} > 16384 /* they may reach past 64 KB; this takes -std=gnu99 */
#define FLASH_SPACE __memx
#elif defined(__AVR__)
#include <avr/pgmspace.h>
#define FLASH_SECTION PROGMEM
#define FLASH_BYTE(at) pgm_read_byte(at)
#elif defined(ESP8266) || defined(__ets__) || defined(__XTENSA_CALL0_ABI__) /* which loads only whole words there */
#define FLASH_SECTION __attribute__((section(".irom.text"), aligned(4)))
#define FLASH_BYTE(at) (*(const volatile uint32_t *)((uintptr_t)(at) & ~(uintptr_t)3) >> ((uintptr_t)(at) & 3) * 8)
#endif
#ifndef FLASH_SPACE
#define FLASH_SPACE
#endif
#ifdef FLASH_BYTE
static inline __attribute__((always_inline)) void copy_from_flash(void *to, const void *from, unsigned size) {{
  for (unsigned at = 0; at < size; ++at) ((uint8_t *)to)[at] = (uint8_t)FLASH_BYTE((const uint8_t *)from + at);
}}
#define FROM_FLASH(type, element) __extension__({{ type copy; copy_from_flash(&copy, &(element), sizeof copy); copy; }})
#else
#define FLASH_SECTION
#define FROM_FLASH(type, element) (element)
#endif
"""


def compile_source(job: Job, core: Core) -> Firmware:
    chooser, dialect = Chooser(job, core), C99()

    def finish(kernel: Kernel, row: Expr | None) -> Finished:
        chosen = chooser.choose(kernel, row)
        function = _Function(dialect, chosen.kernel)
        buffers, pixels = tuple(function.buffers), chosen.pixels_at_once
        return Finished(
            defined=kernel, origins=kernel.origins, code=function, parameters=buffers, pixels_at_once=pixels
        )

    arranged = arrange(job, for_microcontrollers(job.program), finish, WORD_BYTES, writes_in_order=True)
    plan, (init, run) = arranged.plan, job.entries
    file = _File(plan, dialect, finish)
    file.add_entry(f"{init}(void *arena)", [finish(kernel, None) for kernel in job.initialisers])
    reader = f", {job.prefix}_row_reader reader, void *context" if job.streamed else ""
    file.add_entry(f"{run}(void *arena{reader})", arranged.steps)
    source, layers = file.source(f"{job.prefix}.h").encode(), tuple(layers_of(arranged, file.scripts, None))
    return Firmware(source, plan, 8, file.flash_bytes, None, tuple(file.failures), layers)


def _from_flash(dialect: Dialect, buffer: Buffer, element: str) -> str:
    return f"FROM_FLASH({dialect.element_name(buffer.dtype)}, {element})"


class _Function(Printer):
    def __init__(self, dialect: C99, kernel: Kernel) -> None:
        super().__init__(dialect)
        self._c99 = dialect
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

    def value(self, node: Expr) -> str:
        """An 8-bit core has instructions for the product of two ints, but calls a routine for a wider one."""
        is_short = (
            node.op is Op.MUL and node.type is Type.I32 and all(n.within(-32767, 32767) for n in (node, *node.args))
        )
        if is_short and node not in self.known:
            first, second = map(self.value, node.args)
            self.known[node] = self.declare(Type.I32, f"(int)((unsigned){first} * (unsigned){second})")
        return super().value(node)

    def element(self, buffer: Buffer, pointer: str, offset: str) -> str:
        if buffer.data is None:
            return super().element(buffer, pointer, offset)
        stored = _from_flash(self.dialect, buffer, f"{pointer}[{offset}]")
        return self._c99.from_half(stored) if buffer.dtype is DType.FLOAT16 else stored

    def failure(self, problem: str) -> str:
        self.problems[problem] = None
        return "failed = 1;"


class _File(Flow[str]):
    def __init__(self, plan: Plan, dialect: C99, finish: Finish) -> None:
        self._plan, self._dialect, self._finish = plan, dialect, finish
        self._functions: dict[tuple[str, str], str] = {}  # the name for each distinct result type and rest
        self._entries: list[str] = []
        self._arena_types: dict[str, str] = {}
        self.constants = Constants()
        self.failures: list[Failure] = []
        self.scripts: dict[Chained, Script] = {}

    def add_entry(self, signature: str, steps: Sequence[Step]) -> None:
        calls = _indented(self.block(steps))
        start = "  unsigned char *bytes = (unsigned char *)arena;\n  (void)bytes;"
        self._entries.append(f"int {signature} {{\n{start}\n{calls}  return 0;\n}}")

    @property
    def flash_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.constants.buffers.values())

    def source(self, header: str) -> str:
        tables = [self._table(name, buffer) for name, buffer in self.constants.buffers.items()]
        includes = [f'"{header}"', "<stdint.h>", *["<math.h>"] * self._dialect.needs_mathematics]
        parts = [
            _PREAMBLE.format(includes="\n".join(f"#include {name}" for name in includes), flash_bytes=self.flash_bytes)
            + "".join(f"typedef {element} IN_ARENA {alias};\n" for alias, element in self._arena_types.items()),
            *self._dialect.helpers.values(),
            *tables,
            *(f"static {result} {name}{rest}" for (result, rest), name in self._functions.items()),
            *self._entries,
        ]
        if any(re.search(r"\bdouble v\d", rest) for _, rest in self._functions):  # an AVR's is a float by default
            parts.insert(1, "typedef char double_must_have_64_bits[sizeof(double) == 8 ? 1 : -1];")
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
        return "static const FLASH_SPACE {} {}[] FLASH_SECTION = {{\n  {}\n}};".format(
            element, name, ",\n  ".join(rows) or "0"
        )

    def _pointer_type(self, buffer: Buffer) -> str:
        element = self._dialect.element_name(buffer.dtype)
        if buffer.data is not None:
            return f"const FLASH_SPACE {element} *"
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
        if isinstance(kernel, Chained):
            return self._follow(kernel)
        assert isinstance(kernel, Finished)
        return self._call(kernel, {})

    def _follow(self, step: Chained) -> str:
        """A buffer of which only some lines exist may start outside the arena, so its address is found as a number."""
        script, cases = script_of(step, self._plan.offsets, self._finish), {}
        self.scripts[step] = script

        def word(at: int) -> str:
            return _from_flash(self._dialect, script.table, f"record[{at}]")

        for number, case in script.cases.items():
            kernel, row_bytes = case.kernel, supplied_row_bytes(case.kernel)
            further = f" + (uintptr_t)number * {row_bytes}" if row_bytes else ""
            offsets = (f"(uintptr_t){word(at)} * {WORD_BYTES}{further}" for at in range(2, case.length))
            placed = {
                buffer: f"({self._pointer_type(buffer)})((uintptr_t)bytes + {offset})"
                for buffer, offset in zip(case.placed, offsets, strict=True)
            }
            if kernel.number and not row_bytes:
                call = self._call(kernel, placed | {kernel.number: f"({self._pointer_type(kernel.number)})&number"})
            else:
                call = f"if (reader(context, (int)number, {placed[case.placed[0]]})) return {STOPPED};\n"
            cases[number] = [call, f"record += {case.length};\n"]

        def dispatch(numbers: list[int]) -> list[str]:
            """A switch would become a table, which an ESP8266 keeps in RAM."""
            if len(numbers) == 1:
                return cases[numbers[0]]
            low, high = (
                _indented(dispatch(part)) for part in (numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :])
            )
            return [f"if ({word(0)} < {numbers[len(numbers) // 2]}) {{\n{low}}} else {{\n{high}}}\n"]

        body = [f"int32_t number = {word(1)};\n", *dispatch(list(cases))]
        start = f"{self._pointer_type(script.table)}record = {self._address(script.table)}"
        return f"for ({start}; {word(0)} >= 0;) {{\n{_indented(body)}}}\n"

    def _call(self, kernel: Finished, placed: Mapping[Buffer, str]) -> str:
        function = kernel.code
        parameters = ", ".join(self._pointer_type(buffer) + name for buffer, name in function.buffers.items())
        lines = ["  int failed = 0;", *function.lines, "  return failed;"] if function.problems else function.lines
        text = "int" if function.problems else "void", "({}) {{\n{}\n}}".format(parameters or "void", "\n".join(lines))
        name = self._functions.setdefault(text, f"kernel{len(self._functions)}")
        call = f"{name}({', '.join(placed.get(buffer) or self._address(buffer) for buffer in function.buffers)})"
        if function.problems:
            self.failures.append(Failure(kernel.origins, tuple(function.problems)))
            call = f"if ({call}) return {len(self.failures)}"
        operators = ", ".join(origin.name for origin in kernel.origins)
        return f"{call};{f' /* {quoted(operators)} */' if operators else ''}\n"


def _indented(statements: list[str]) -> str:
    return textwrap.indent("".join(statements), "  ")
