"""The calling convention of a kernel, and the function being written for one.

    i32 kernel(ptr bases, ptr places, ptr scratch, i64 begin, i64 end)

A kernel does the items `begin` to `end` of its work, at least one, and returns nonzero if a check on its data failed
or it was interrupted. `places` has two words for each of its buffers, the number of a base and an offset from that, and
one for each size that comes at run time. So code holds no address, and layers that differ only in those share it.

`scratch` is the calling thread's own. On the pool, its first word is
nonzero if this thread's last call did the items just before `begin`, and the rest of it is then as that call left it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nnkiln.codegen.llvm.builder import INDEX, Value, constant
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.codegen.llvm.polling import PollingBuilder
from nnkiln.compiler.ir import Buffer, Role
from nnkiln.graph.frozen import frozen

PARAMETERS = f"ptr %bases, ptr %places, ptr %scratch, {INDEX} %begin, {INDEX} %end"


def definition(symbol: str, body: str, *, is_internal: bool = True) -> str:
    return f"define {'internal ' * is_internal}i32 @{symbol}({PARAMETERS}) #0 {{\nentry:\n{body}\n}}"


@frozen(eq=False)
class KernelCode:
    name: str  # explains a row of a profile; equal bodies are compiled once, whatever their names
    body: str  # without its first label
    declarations: tuple[str, ...]
    places: tuple[Buffer | int, ...]
    items: int
    cycles: float  # roughly, for all items at typical sizes: decides whether threads are worth waking
    scratch_bytes: int = 0
    problems: tuple[str, ...] = ()  # what a nonzero result may mean
    elements: frozenset[str] = frozenset()  # the types that it computes in

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(place for place in self.places if isinstance(place, Buffer))


@dataclass
class KernelFunction:
    isa: Isa
    scratch = Value("ptr", 1, "%scratch")
    _pointers: dict[Buffer, Value] = field(default_factory=dict)
    _sizes: dict[int, Value] = field(default_factory=dict)
    _places: list[Buffer | int] = field(default_factory=list)
    _words: int = 0
    _problems: dict[str, None] = field(default_factory=dict)
    _failed: Value | None = None

    def __post_init__(self) -> None:
        isa = self.isa
        self.b = PollingBuilder() if isa.polls else isa.builder()
        self.begin, self.end = (Value(self.b.index_type, 1, name) for name in ("%begin", "%end"))
        self.b.load_size, self.b.has_float_extremes = self._size, isa.has_float_extremes

    def pointer(self, buffer: Buffer) -> Value:
        if buffer.role is Role.SCRATCH:
            return self.scratch
        if buffer not in self._pointers:
            base_number, offset = self._loaded(first := self.reserve([buffer])), self._loaded(first + 1)
            base = self._at_entry(f"load ptr, {self._at_entry(f'getelementptr ptr, ptr %bases, {base_number}')}")
            self._pointers[buffer] = self._at_entry(f"getelementptr i8, {base}, {offset}")
        return self._pointers[buffer]

    def word(self, number: int) -> Value:
        """`number` as data, so that kernels which differ in it still share their code."""
        return self._loaded(self.reserve([number]))

    def reserve(self, places: Sequence[Buffer | int]) -> int:
        """Add to the kernel's places. Returns the number of the first word."""
        first = self._words
        self._places += places
        self._words += sum(1 + isinstance(place, Buffer) for place in places)
        return first

    def _size(self, size: int) -> Value:
        if size not in self._sizes:
            self._sizes[size] = self.word(size)
        return self._sizes[size]

    def _loaded(self, word: int) -> Value:
        return self._at_entry(
            f"load {INDEX}, {self._at_entry(f'getelementptr {INDEX}, ptr %places, i32 {word}')}", INDEX
        )

    def _at_entry(self, instruction: str, element: str = "ptr") -> Value:
        return self.b.emit(element, 1, instruction, at_entry=True)

    def fail_if(self, failed: Value, problem: str) -> None:
        self._problems[problem] = None
        if self._failed is None:
            self._failed = self.b.local("i32")
            self.b.prologue_statement(f"store i32 0, {self._failed}")
        so_far = self.b.load(self._failed, "i32")
        self.b.store(self._failed, self.b.binary("or", so_far, self.b.convert("zext", failed, "i32")))

    def finish(self, name: str, items: int, cycles: float, scratch_bytes: int = 0) -> KernelCode:
        self.b.statement(f"ret {self.b.load(self._failed, 'i32') if self._failed else constant('i32', 0)}")
        declarations, places = tuple(self.b.declarations), tuple(self._places)
        return KernelCode(
            name,
            self.b.instructions(),
            declarations,
            places,
            items,
            cycles,
            scratch_bytes,
            (*self._problems,),
            frozenset(self.b.elements),
        )
