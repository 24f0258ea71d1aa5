"""From a lowered model to an object file: choose each kernel's code, plan the arena, and call the kernels in order."""

from collections.abc import Sequence
from typing import Protocol

from nnkiln.backends.firmware import machine
from nnkiln.backends.firmware.firmware import Constants, Failure, Firmware, Job, allowed_overlaps
from nnkiln.backends.firmware.microcontrollers import Microcontroller
from nnkiln.backends.firmware.targets import Kernels, Target
from nnkiln.backends.firmware.vector_cores import VectorCore
from nnkiln.codegen.llvm.builder import INDEX, Value
from nnkiln.codegen.llvm.flow import LlvmFlow
from nnkiln.codegen.llvm.function import KernelCode
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import Buffer, Kernel, Program, Routine, Step
from nnkiln.compiler.ir.kernels import transform_kernels
from nnkiln.compiler.memory.planner import Plan
from nnkiln.graph import DType
from nnkiln.graph.frozen import frozen

_ARENA = Value("ptr", 1, "%arena")


class _Core(Protocol):
    alignment: int  # of each buffer
    writes_in_order: bool  # so that a kernel's output may lie over what it has read
    needs_optimising: bool  # by LLVM's passes

    @property
    def isa(self) -> Isa: ...

    def prepare(self, program: Program) -> Program: ...

    def generate(self, kernel: Kernel) -> KernelCode: ...


@frozen(eq=False, kw_only=True)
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
    has_vectors = target.kernels is Kernels.VECTOR
    core: _Core = VectorCore(target.isa) if has_vectors else Microcontroller(target, fpu, job.stored_bits)

    def generate(kernel: Kernel) -> _Generated:
        code = core.generate(kernel)
        scratch = (Buffer(DType.UINT8, code.scratch_bytes),) if code.scratch_bytes else ()
        return _Generated(body=(), origins=kernel.origins, code=code, written=kernel.writes(), scratch=scratch)

    program = core.prepare(job.program)
    generated: dict[Kernel, Kernel] = {kernel: generate(kernel) for kernel in program.kernels()}
    steps = transform_kernels(program, lambda kernel: [generated[kernel]]).steps
    plan = job.plan(steps, allowed_overlaps(generated) if core.writes_in_order else [], core.alignment)
    module = _Module(plan, core)
    module.add_entry(f"{job.prefix}_init", [generate(kernel) for kernel in job.initialisers])
    module.add_entry(f"{job.prefix}_run", steps)
    built = machine.build(module.parts(), target, fpu and module.uses_floats, core.needs_optimising)
    sizes, alignment = (built.flash_bytes, built.stack_bytes), max(core.alignment, 8)
    return Firmware(built.code, plan, alignment, *sizes, tuple(module.failures), built.uses_fpu, built.helpers)


class _Module(LlvmFlow):
    def __init__(self, plan: Plan, core: _Core) -> None:
        self._plan, self._core = plan, core
        self._constants = Constants()
        self._kernels: dict[str, str] = {}  # the symbol of each distinct function
        self._entries: list[str] = []
        self._declarations: list[str] = []
        self._most_buffers = 0
        self.failures: list[Failure] = []
        self.uses_floats = False

    def add_entry(self, name: str, steps: Sequence[Step]) -> None:
        self.b = self._core.isa.builder()
        self.block(steps)
        self.b.statement("ret i32 0")
        self._entries.append(f"define i32 @{name}({_ARENA}) #0 {{\n{self.b.body()}\n}}")

    def parts(self) -> list[str]:
        functions = [f"define internal i32 @{symbol}{function}" for function, symbol in self._kernels.items()]
        places = ", ".join(f"{INDEX} {word}" for base in range(self._most_buffers) for word in (base, 0))
        tables = [f"@places = private constant [{2 * self._most_buffers} x {INDEX}] [{places}]"]
        for name, buffer in self._constants.buffers.items():
            assert buffer.data is not None
            data = buffer.data.tobytes() + bytes(buffer.slack_bytes or not buffer.size)
            text, alignment = "\\" + data.hex("\\"), max(buffer.element_bytes, self._core.alignment)
            tables.append(f'@{name} = private constant [{len(data)} x i8] c"{text}", align {alignment}')
        return [*functions, *self._entries, *self._declarations, *tables]

    def address(self, buffer: Buffer) -> Value:
        if buffer.data is not None:
            return Value("ptr", 1, f"@{self._constants.name_of(buffer)}")
        return self.b.advance(_ARENA, self._plan.offsets[buffer])

    def call(self, kernel: Kernel) -> None:
        assert isinstance(kernel, _Generated)
        b, code = self.b, kernel.code
        symbol = self._kernels.setdefault(self._function(kernel), f"{code.name}_{len(self._kernels)}")
        self._declarations += code.declarations
        self.uses_floats |= not code.elements.isdisjoint(("float", "half"))
        status = b.call_pointer(f"@{symbol}", "i32", 1, *map(self.address, kernel.reads()))
        if code.problems:
            self.failures.append(Failure(kernel.origins, code.problems))
            b.return_if(b.compare("ne", status, 0), len(self.failures))

    def _function(self, step: _Generated) -> str:
        """The kernel with its buffers as parameters. The tables that its code looks them up in are optimised away."""
        code, index = step.code, self.b.index_type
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
        body = "\n".join(["entry:", *prologue, code.body])
        return f"({', '.join(parameters)}) noinline #0 {{\n{body}\n}}"
