"""From a lowered program to a library: a function for each distinct kernel, and `run`, which calls them.

`run` returns zero, or k + 1 if kernel k found its data wrong or was stopped.
"""

import textwrap

import numpy as np

from nnkiln import debug
from nnkiln.backends.c import filters
from nnkiln.backends.c.executable import ALIGNMENT, Image
from nnkiln.backends.c.function import LINES_BETWEEN_POLLS, Function
from nnkiln.backends.c.toolchain import Toolchain
from nnkiln.backends.records import KernelRecord, allocations_of
from nnkiln.cache import weights
from nnkiln.codegen.c.c99 import C99
from nnkiln.compiler import pipeline
from nnkiln.compiler.ir import Buffer, Contraction, Depthwise, If, Kernel, Program, Role, Routine, While
from nnkiln.compiler.ir.flow import Block, Flow
from nnkiln.compiler.memory.planner import plan_arena
from nnkiln.compiler.target import Pass, Target
from nnkiln.graph import Array
from nnkiln.graph.deadlines import check_time

_PREAMBLE = f"""#include <math.h>
#include <stdint.h>
#include <time.h>

#ifdef __clang__
#define FUSED __attribute__((noinline))
#define FUSE _Pragma("STDC FP_CONTRACT ON")
#else
#define FUSED __attribute__((noinline, optimize("fp-contract=fast")))
#define FUSE
#endif

struct clock {{ int32_t left; int (*poll)(void); int64_t *profile; }};

static int must_stop(struct clock *clock) {{
  clock->left = {LINES_BETWEEN_POLLS};
  return clock->poll();
}}

static void mark(struct clock *clock, int kernel, int ends) {{
  struct timespec now;
#ifdef __APPLE__
  clock_gettime(CLOCK_MONOTONIC_RAW, &now);
#else
  clock_gettime(CLOCK_MONOTONIC, &now);
#endif
  clock->profile[2 * kernel] += (ends ? 1 : -1) * (now.tv_sec * (int64_t)1000000000 + now.tv_nsec);
  clock->profile[2 * kernel + 1] += ends;
}}

#define COUNT(lines) do {{ if ((clock->left -= (lines)) < 0 && must_stop(clock)) return 1; }} while (0)
#define STEP(kernel, call) do {{ \\
    if (profile) mark(clock, kernel, 0); \\
    if (call) return kernel + 1; \\
    if (profile) mark(clock, kernel, 1); \\
  }} while (0)"""
_RUN = """int run(unsigned char **bases, int (*poll)(void), int64_t *profile) {{
  struct clock clock[1] = {{{{{lines}, poll, profile}}}};
{steps}  return 0;
}}
"""


def compile_program(program: Program, toolchain: Toolchain) -> Image:
    passes = Pass.DEPTHWISE | Pass.ONE_CHANNEL | Pass.STORAGE
    program = pipeline.prepare(program, Target(passes, toolchain.lanes, input_format=filters.input_format))
    plan = plan_arena(program.steps, ALIGNMENT)
    file = _File(program, plan.offsets, toolchain.lanes)
    debug.show(debug.Level.IR, lambda: file.source)
    constants = tuple(_shared(buffer.data) for buffer in file.bases if buffer.data is not None)
    records, allocations = tuple(file.records), allocations_of(program.kernels(), plan.offsets)
    library = toolchain.build(file.source)
    return Image(library, constants, len(program.arguments), plan.arena_bytes, records, allocations)


def _shared(array: Array) -> Array:
    stored = weights.shared(array)
    return np.require(array, requirements=["C", "A"]) if stored is None else stored


class _File(Flow[str]):
    def __init__(self, program: Program, offsets: dict[Buffer, int], lanes: int) -> None:
        self._offsets, self._lanes, self._dialect = offsets, lanes, C99()
        self._functions: dict[str, str] = {}  # the name for each distinct definition
        self.bases = {buffer: number for number, buffer in enumerate(program.arguments, 1)}
        self.records: list[KernelRecord] = []
        run = _RUN.format(lines=LINES_BETWEEN_POLLS, steps=_indented(self.block(program.steps)))
        functions = (f"__attribute__((noinline)) static int {name}{rest}" for rest, name in self._functions.items())
        self.source = "\n\n".join([_PREAMBLE, *self._dialect.helpers.values(), *functions, run])

    def _address(self, buffer: Buffer) -> str:
        if buffer.role is Role.TEMPORARY:
            return f"(bases[0] + {self._offsets[buffer]})"
        return f"bases[{self.bases.setdefault(buffer, 1 + len(self.bases))}]"

    def branch(self, step: If, then: Block[str], otherwise: Block[str]) -> str:
        return f"if (*{self._address(step.condition)}) {{\n{_indented(then())}}} else {{\n{_indented(otherwise())}}}\n"

    def loop(self, step: While, test: Block[str], body: Block[str]) -> str:
        leaving = f"  if (!*{self._address(step.condition)}) break;\n  COUNT(16);\n"
        return f"for (;;) {{\n{_indented(test())}{leaving}{_indented(body())}}}\n"

    def call(self, kernel: Kernel) -> str:
        check_time()
        function = Function(self._dialect)
        if isinstance(kernel, Routine):
            function.routine(kernel.body)
        elif isinstance(kernel, Contraction):
            filters.print_contraction(function, kernel, self._lanes)
        else:
            function.map(filters.spelled_out(kernel) if isinstance(kernel, Depthwise) else kernel)
        name = self._functions.setdefault(function.definition(), f"kernel{len(self._functions)}")
        self.records.append(KernelRecord.of(kernel, type(kernel).__name__.lower(), tuple(function.problems)))
        arguments = ", ".join(["clock", *(f"(void *){self._address(buffer)}" for buffer in function.buffers)])
        return f"STEP({len(self.records) - 1}, {name}({arguments}));\n"


def _indented(statements: list[str]) -> str:
    return textwrap.indent("".join(statements), "  ")
