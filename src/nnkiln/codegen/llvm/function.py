"""The calling convention of a kernel, and the function being written for one.

    i32 kernel(ptr bases, ptr places, ptr scratch, i64 begin, i64 end)

A kernel does the items `begin` to `end` of its work, at least one, and returns nonzero if a check on its data failed
or it was interrupted. Its k-th buffer lies at bases[places[2k]] + places[2k + 1]: so code holds no address, and layers
that differ only in their buffers share it. `scratch` is the calling thread's own. On the pool, its first word is
nonzero if this thread's last call did the items just before `begin`, and the rest of it is then as that call left it.
"""

from dataclasses import dataclass, field

from nnkiln.codegen.llvm.builder import INDEX, Value, constant
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.codegen.llvm.polling import PollingBuilder
from nnkiln.compiler.ir import Buffer, Role

PARAMETERS = f"ptr %bases, ptr %places, ptr %scratch, {INDEX} %begin, {INDEX} %end"


def definition(symbol: str, body: str, *, is_internal: bool = True) -> str:
    return f"define {'internal ' * is_internal}i32 @{symbol}({PARAMETERS}) #0 {{\nentry:\n{body}\n}}"


@dataclass(frozen=True, eq=False)
class KernelCode:
    name: str  # explains a row of a profile; equal bodies are compiled once, whatever their names
    body: str  # without its first label
    declarations: tuple[str, ...]
    buffers: tuple[Buffer, ...]
    items: int
    cycles: float  # roughly, for all items: decides whether threads are worth waking
    scratch_bytes: int = 0
    problems: tuple[str, ...] = ()  # what a nonzero result may mean
    elements: frozenset[str] = frozenset()  # the types that it computes in


@dataclass
class KernelFunction:
    isa: Isa
    scratch = Value("ptr", 1, "%scratch")
    _pointers: dict[Buffer, Value] = field(default_factory=dict)
    _problems: dict[str, None] = field(default_factory=dict)
    _failed: Value | None = None

    def __post_init__(self) -> None:
        isa = self.isa
        self.b = PollingBuilder() if isa.polls else isa.builder()
        self.begin, self.end = (Value(self.b.index_type, 1, name) for name in ("%begin", "%end"))

    def pointer(self, buffer: Buffer) -> Value:
        if buffer.role is Role.SCRATCH:
            return self.scratch
        if buffer not in self._pointers:

            def at_entry(element: str, instruction: str) -> Value:
                return self.b.emit(element, 1, instruction, at_entry=True)

            slot = 2 * len(self._pointers)
            base_number, offset = (
                at_entry(INDEX, f"load {INDEX}, {at_entry('ptr', f'getelementptr {INDEX}, ptr %places, i32 {at}')}")
                for at in (slot, slot + 1)
            )
            base = at_entry("ptr", f"load ptr, {at_entry('ptr', f'getelementptr ptr, ptr %bases, {base_number}')}")
            self._pointers[buffer] = at_entry("ptr", f"getelementptr i8, {base}, {offset}")
        return self._pointers[buffer]

    def fail_if(self, failed: Value, problem: str) -> None:
        self._problems[problem] = None
        if self._failed is None:
            self._failed = self.b.local("i32")
            self.b.prologue_statement(f"store i32 0, {self._failed}")
        so_far = self.b.load(self._failed, "i32")
        self.b.store(self._failed, self.b.binary("or", so_far, self.b.convert("zext", failed, "i32")))

    def finish(self, name: str, items: int, cycles: float, scratch_bytes: int = 0) -> KernelCode:
        self.b.statement(f"ret {self.b.load(self._failed, 'i32') if self._failed else constant('i32', 0)}")
        declarations, buffers = tuple(self.b.declarations), tuple(self._pointers)
        return KernelCode(
            name,
            self.b.instructions(),
            declarations,
            buffers,
            items,
            cycles,
            scratch_bytes,
            (*self._problems,),
            frozenset(self.b.elements),
        )
