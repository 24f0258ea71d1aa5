"""From a lowered model to an object file: choose each kernel's code, plan the arena, and call the kernels in order."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from nnkiln.backends.cpu import codegen as desktop
from nnkiln.backends.cpu.isa.choice import ISAS
from nnkiln.backends.cpu.memory import ALIGNMENT
from nnkiln.backends.firmware import machine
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
from nnkiln.backends.firmware.kernels import dsp, helium
from nnkiln.backends.firmware.kernels.frame import Microcontroller
from nnkiln.backends.firmware.kernels.operands import has_fast_kernel
from nnkiln.backends.firmware.targets import Kernels, Target
from nnkiln.codegen.llvm.builder import INDEX, Builder, Value
from nnkiln.codegen.llvm.function import KernelCode
from nnkiln.compiler.ir import Buffer, Depthwise, Filter, If, Kernel, Routine, Step, While
from nnkiln.compiler.ir.kernels import transform_kernels
from nnkiln.compiler.memory.planner import Plan
from nnkiln.graph import DType

_ARENA = Value("ptr", 1, "%arena")


@dataclass(frozen=True, eq=False, kw_only=True)
class _Generated(Routine):
    """A kernel that has become LLVM IR. All that a planner sees of it is its buffers."""

    code: KernelCode
    written: list[Buffer]
    scratch: tuple[Buffer, ...]

    def reads(self) -> list[Buffer]:
        return [*self.code.buffers, *self.scratch]

    def writes(self) -> list[Buffer]:
        return self.written


def compile_object(job: Job, target: Target, fpu: bool) -> Firmware:
    isa = ISAS[target.isa] if target.is_hosted else Microcontroller()
    narrow = Narrower(job.stored_bits)

    def generate(kernel: Kernel) -> _Generated:
        if target.is_hosted:
            code = desktop.generate_kernel(kernel, isa)
        else:
            code = _fast_code(kernel, target, narrow) or desktop.generate_kernel(as_scalar_code(kernel, narrow), isa)
        scratch = (Buffer(DType.UINT8, code.scratch_bytes),) if code.scratch_bytes else ()
        return _Generated(body=(), origins=kernel.origins, code=code, written=kernel.writes(), scratch=scratch)

    program = desktop.prepare(job.program, isa) if target.is_hosted else for_microcontrollers(job.program)
    generated: dict[Kernel, Kernel] = {kernel: generate(kernel) for kernel in program.kernels()}
    steps = transform_kernels(program, lambda kernel: [generated[kernel]]).steps
    alignment = ALIGNMENT if target.is_hosted else WORD_BYTES
    plan = job.plan(steps, [] if target.is_hosted else allowed_overlaps(generated), alignment)
    module = _Module(plan, isa.index_type, max(alignment, 8))
    module.add_entry(f"{job.prefix}_init", [generate(kernel) for kernel in job.initialisers])
    module.add_entry(f"{job.prefix}_run", steps)
    built = machine.build(module.source(), target, fpu and module.uses_floats())
    sizes = built.flash_bytes, built.stack_bytes
    return Firmware(built.code, plan, module.alignment, *sizes, tuple(module.failures), built.uses_fpu, built.helpers)


def _fast_code(kernel: Kernel, target: Target, narrow: Narrower) -> KernelCode | None:
    if target.kernels is Kernels.SCALAR or not isinstance(kernel, Filter) or not has_fast_kernel(kernel):
        return None
    if narrow.packed_bits(kernel.weights.buffer):  # these kernels would spend a byte on each weight
        return None
    family = dsp if target.kernels is Kernels.DSP else helium
    code: KernelCode = (family.Depthwise if isinstance(kernel, Depthwise) else family.Convolution)(
        kernel, narrow
    ).generate()
    return code


class _Module:
    def __init__(self, plan: Plan, index_type: str, alignment: int) -> None:
        self._plan, self._index_type, self.alignment = plan, index_type, alignment
        self._constants = Constants()
        self._kernels: dict[str, str] = {}  # the symbol of each distinct function
        self._entries: list[str] = []
        self._declarations: dict[str, None] = {}
        self._most_buffers = 0
        self.failures: list[Failure] = []

    def add_entry(self, name: str, steps: Sequence[Step]) -> None:
        b = Builder(self._index_type)
        self._emit_steps(b, steps)
        b.statement("ret i32 0")
        self._entries.append(f"define i32 @{name}({_ARENA}) #0 {{\n{b.body()}\n}}")

    def uses_floats(self) -> bool:
        return any(re.search(r"\b(float|half)\b", function) for function in self._kernels)

    def source(self) -> str:
        functions = [f"define internal i32 @{symbol}{function}" for function, symbol in self._kernels.items()]
        places = ", ".join(f"{INDEX} {word}" for base in range(self._most_buffers) for word in (base, 0))
        tables = [f"@places = private constant [{2 * self._most_buffers} x {INDEX}] [{places}]"]
        for name, buffer in self._constants.buffers.items():
            assert buffer.data is not None
            data = buffer.data.tobytes() + bytes(buffer.slack_bytes or not buffer.size)
            text = "\\" + data.hex("\\")
            alignment = self.alignment if self.alignment > 8 else max(buffer.element_bytes, WORD_BYTES)
            tables.append(f'@{name} = private constant [{len(data)} x i8] c"{text}", align {alignment}')
        return "\n\n".join([*functions, *self._entries, *self._declarations, *tables])

    def _address(self, b: Builder, buffer: Buffer) -> Value:
        if buffer.data is not None:
            return Value("ptr", 1, f"@{self._constants.name_of(buffer)}")
        return b.advance(_ARENA, self._plan.offsets[buffer])

    def _emit_steps(self, b: Builder, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, If | While):
                self._emit_control(b, step)
            else:
                assert isinstance(step, _Generated)
                self._emit_call(b, step)

    def _emit_control(self, b: Builder, step: If | While) -> None:
        def holds() -> Value:
            self._emit_steps(b, step.test if isinstance(step, While) else ())
            return b.compare("ne", b.load(self._address(b, step.condition), "i8"), 0)

        if isinstance(step, While):
            b.repeat_while(holds, lambda: self._emit_steps(b, step.body))
        else:
            b.when(holds(), lambda: self._emit_steps(b, step.then), lambda: self._emit_steps(b, step.otherwise))

    def _emit_call(self, b: Builder, step: _Generated) -> None:
        code = step.code
        symbol = self._kernels.setdefault(self._function(step), f"{code.name}_{len(self._kernels)}")
        self._declarations.update(dict.fromkeys(code.declarations))
        status = b.call_pointer(f"@{symbol}", "i32", 1, *(self._address(b, buffer) for buffer in step.reads()))
        if code.problems:
            self.failures.append(Failure(step.origins, code.problems))
            b.return_if(b.compare("ne", status, 0), len(self.failures))

    def _function(self, step: _Generated) -> str:
        """The kernel with its buffers as parameters. The tables that its code looks them up in are optimised away."""
        code, index = step.code, self._index_type
        count = len(code.buffers)
        self._most_buffers = max(self._most_buffers, count)
        parameters = [f"ptr %buffer{number}" for number in range(count)] + ["ptr %scratch"] * len(step.scratch)
        prologue = [
            f"%bases = alloca [{count} x ptr]",
            "%places = getelementptr i8, ptr @places, i32 0",
            f"%begin = add {index} 0, 0",
            f"%end = add {index} 0, {code.items}",
            *([] if step.scratch else ["%scratch = getelementptr i8, ptr null, i32 0"]),
        ]
        for number in range(count):
            prologue.append(f"%base{number} = getelementptr ptr, ptr %bases, i32 {number}")
            prologue.append(f"store ptr %buffer{number}, ptr %base{number}")
        body = code.body.replace("entry:", "\n".join(["entry:", *prologue]), 1)
        return f"({', '.join(parameters)}) noinline #0 {{\n{body}\n}}"
