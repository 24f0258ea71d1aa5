"""From a lowered model to an object file: choose each kernel's code, plan the arena, and call the kernels in order."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from nnkiln.backends.firmware import machine
from nnkiln.backends.firmware.arranging import Chained, Finish, Finished, arrange
from nnkiln.backends.firmware.firmware import Constants, Cost, Failure, Firmware, Job
from nnkiln.backends.firmware.layers import layers_of
from nnkiln.backends.firmware.microcontrollers import Microcontroller
from nnkiln.backends.firmware.scripts import STOPPED, Case, Script, script_of, supplied_row_bytes
from nnkiln.backends.firmware.targets import Kernels, Target
from nnkiln.backends.firmware.vector_cores import VectorCore
from nnkiln.backends.firmware.webassembly import linked
from nnkiln.codegen.llvm.builder import INDEX, Value, element_of
from nnkiln.codegen.llvm.flow import LlvmFlow
from nnkiln.codegen.llvm.function import KernelCode
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import Buffer, Expr, Kernel, Program, Step
from nnkiln.compiler.memory.planner import Plan
from nnkiln.graph import DType

_ARENA, _READER, _CONTEXT = (Value("ptr", 1, name) for name in ("%arena", "%reader", "%context"))


class _Core(Protocol):
    alignment: int  # of each buffer
    writes_in_order: bool  # so that a kernel's output may lie over what it has read
    needs_optimising: bool  # by LLVM's passes

    @property
    def isa(self) -> Isa: ...

    def prepare(self, program: Program) -> Program: ...

    def generate(self, kernel: Kernel, row: Expr | None) -> tuple[KernelCode, int]:
        """The code, and how many pixels it works on at once."""


def compile_object(job: Job, target: Target, fpu: bool) -> Firmware:
    has_vectors = target.kernels is Kernels.VECTOR
    core: _Core = VectorCore(target.isa) if has_vectors else Microcontroller(job, target, fpu)

    def finish(kernel: Kernel, row: Expr | None) -> Finished:
        code, pixels = core.generate(kernel, row)
        buffers = code.buffers + ((Buffer(DType.UINT8, code.scratch_bytes),) if code.scratch_bytes else ())
        return Finished(defined=kernel, origins=kernel.origins, code=code, parameters=buffers, pixels_at_once=pixels)

    arranged = arrange(job, core.prepare(job.program), finish, core.alignment, writes_in_order=core.writes_in_order)
    plan, (init, run) = arranged.plan, job.entries
    module = _Module(plan, core, finish)
    module.add_entry(init, [_ARENA], [finish(kernel, None) for kernel in job.initialisers])
    module.add_entry(run, [_ARENA, _READER, _CONTEXT] if job.streamed else [_ARENA], arranged.steps)
    built = machine.build(module.parts(), target, fpu and module.uses_floats, core.needs_optimising)
    costs = {kernel: built.costs.get(symbol, Cost()) for kernel, symbol in module.symbols.items()}
    layers = layers_of(arranged, module.scripts, (lambda k: costs.get(k, Cost())) if target.timings else None)
    code, address, flash = built.code, 0, built.flash_bytes
    if target.is_web:
        code, address = linked(code, built.stack_bytes, plan.arena_bytes)
        flash = len(code)
    facts = tuple(module.failures), tuple(layers), built.uses_fpu, built.helpers, address
    return Firmware(code, plan, max(core.alignment, 8), flash, built.stack_bytes, *facts)


class _Module(LlvmFlow):
    def __init__(self, plan: Plan, core: _Core, finish: Finish) -> None:
        self._plan, self._core, self._finish = plan, core, finish
        self._constants = Constants()
        self._kernels: dict[str, str] = {}  # the symbol of each distinct function
        self._entries: list[str] = []
        self._declarations: list[str] = []
        self._most_buffers = 0
        self.failures: list[Failure] = []
        self.uses_floats = False
        self.symbols: dict[Finished, str] = {}
        self.scripts: dict[Chained, Script] = {}

    def add_entry(self, name: str, parameters: Sequence[Value], steps: Sequence[Step]) -> None:
        self.b = self._core.isa.builder()
        self.block(steps)
        self.b.statement("ret i32 0")
        signature = f'i32 @{name}({", ".join(map(str, parameters))}) #0 "wasm-export-name"="{name}"'
        self._entries.append(f"define {signature} {{\n{self.b.body()}\n}}")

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
        if isinstance(kernel, Chained):
            self._follow(kernel)
        else:
            assert isinstance(kernel, Finished)
            self._call(kernel, {})

    def _call(self, kernel: Finished, placed: Mapping[Buffer, Value]) -> None:
        b, code = self.b, kernel.code
        symbol = self._kernels.setdefault(self._function(kernel), f"{code.name}_{len(self._kernels)}")
        self.symbols[kernel] = symbol
        self._declarations += code.declarations
        self.uses_floats |= not code.elements.isdisjoint(("float", "half"))
        status = b.call_pointer(f"@{symbol}", "i32", 1, *(placed.get(p) or self.address(p) for p in kernel.parameters))
        if code.problems:
            self.failures.append(Failure(kernel.origins, code.problems))
            b.return_if(b.compare("ne", status, 0), len(self.failures))

    def _follow(self, step: Chained) -> None:
        b, script = self.b, script_of(step, self._plan.offsets, self._finish)
        self.scripts[step] = script
        element, holder = element_of(script.table.dtype.numpy), b.local("i32")

        def word(record: Value, at: int) -> Value:
            return b.convert("sext", b.load(b.advance(record, at, element), element), "i32")

        def run(record: Value, case: Case) -> list[Value]:
            kernel, number = case.kernel, word(record, 1)
            placed = {each: b.advance(_ARENA, word(record, at), "i32") for at, each in enumerate(case.placed, 2)}
            if row_bytes := supplied_row_bytes(kernel):
                row = b.advance(placed[case.placed[0]], b.binary("mul", number, row_bytes))
                b.return_if(b.compare("ne", b.call_pointer(_READER.text, "i32", 1, _CONTEXT, number, row), 0), STOPPED)
            elif kernel.number:
                b.store(holder, number)
                self._call(kernel, placed | {kernel.number: holder})
            return [b.advance(record, case.length, element)]

        def dispatch(record: Value, numbers: Sequence[int]) -> list[Value]:
            if len(numbers) == 1:
                return run(record, script.cases[numbers[0]])
            low, high = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
            is_low = b.compare("slt", word(record, 0), high[0])
            return b.choose(is_low, lambda: dispatch(record, low), lambda: dispatch(record, high))

        b.iterate(
            lambda at: b.compare("sge", word(at[0], 0), 0),
            lambda at: dispatch(at[0], list(script.cases)),
            [self.address(script.table)],
        )

    def _function(self, step: Finished) -> str:
        """The kernel with its buffers as parameters. The tables that its code looks them up in are optimised away."""
        code, index = step.code, self.b.index_type
        count = len(code.buffers)
        self._most_buffers = max(self._most_buffers, count)
        parameters = [f"ptr %buffer{number}" for number in range(count)] + ["ptr %scratch"] * bool(code.scratch_bytes)
        prologue = [
            f"%bases = alloca [{count} x ptr]",
            "%places = getelementptr i8, ptr @places, i32 0",
            f"%begin = add {index} 0, 0",
            f"%end = add {index} 0, {code.items}",
            *([] if code.scratch_bytes else ["%scratch = getelementptr i8, ptr null, i32 0"]),
        ]
        for number in range(count):
            prologue.append(f"%base{number} = getelementptr ptr, ptr %bases, i32 {number}")
            prologue.append(f"store ptr %buffer{number}, ptr %base{number}")
        body = "\n".join(["entry:", *prologue, code.body])
        return f"({', '.join(parameters)}) noinline #0 {{\n{body}\n}}"
