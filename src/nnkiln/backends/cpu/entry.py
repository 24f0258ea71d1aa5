"""The entry points, which call the kernels in order and run the program's loops and branches.

i32 run(ptr context)
ptr run_from_python(ptr array_of_context, ptr tuple_of_arrays), a function for Python to call as one of its own

They return zero, INTERRUPTED, or k + 1 if kernel k found its data wrong or was interrupted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnkiln.backends.cpu.sharing import SHARING_WORDS
from nnkiln.codegen.llvm import polling, subnormals
from nnkiln.codegen.llvm.builder import INDEX, Builder, Value, constant, index
from nnkiln.codegen.llvm.context import FIRST_ARGUMENT_BASE, INTERRUPTED, Slot
from nnkiln.codegen.llvm.flow import LlvmFlow
from nnkiln.compiler.ir import Buffer, Kernel, Step, While
from nnkiln.compiler.ir.flow import Block
from nnkiln.compiler.ir.kernels import Subnormals, kernels_in
from nnkiln.graph.frozen import frozen

_CONTEXT = Value("ptr", 1, "%context")
_CYCLES_BETWEEN_CHECKS = 1 << 25  # of kernels that do not check for themselves
_CYCLES_OF_A_CALL = 50


@frozen
class Call:
    number: int
    symbol: str
    places: int  # where its places start in the table
    can_fail: bool
    cycles: float
    polls: bool


def _slot(b: Builder, slot: Slot, element: str = "ptr") -> Value:
    return polling.slot_of(b, _CONTEXT, slot, element)


def entry_points(
    steps: Sequence[Step],
    calls: Mapping[Kernel, Call],
    flags: Mapping[Buffer, int],
    arguments: int,
    elsewhere: Sequence[str],
    architecture: str,
) -> list[str]:
    """`elsewhere` has the symbols of the kernels in the context's table."""
    b = Builder()
    numbers = {symbol: number for number, symbol in enumerate(elsewhere)}
    _Run(b, calls, flags, numbers, subnormals.has_modes(architecture)).block(steps)
    # The wait for a worker may learn of a stop in a kernel that does not poll, and that then ends well.
    b.return_if(b.compare("ne", _slot(b, Slot.STOPPED, "i32"), 0), INTERRUPTED)
    b.statement("ret i32 0")
    # Nothing here gains from optimisation, and a long model would pay for it.
    kernels = f"define internal i32 @kernels(ptr %context) noinline optnone {{\n{b.body()}\n}}"
    functions = [kernels, _run(architecture), _step(), _from_python(arguments), polling.check_function(architecture)]
    return functions + subnormals.declarations(architecture)


def _run(architecture: str) -> str:
    b = Builder()
    with subnormals.restored_after(b, architecture, b.advance(_CONTEXT, int(Slot.FLOAT_MODE), "ptr")):
        status = b.call_pointer("@kernels", "i32", 1, _CONTEXT)
    b.statement(f"ret {status}")
    return f"define i32 @run(ptr %context) noinline optnone {{\n{b.body()}\n}}"


@dataclass
class _Run(LlvmFlow):
    b: Builder
    calls: Mapping[Kernel, Call]
    flags: Mapping[Buffer, int]  # where the place of each condition stands in the table
    elsewhere: Mapping[str, int]
    has_modes: bool
    _mode: Subnormals | None = None  # where that is known

    def address(self, buffer: Buffer) -> Value:
        b, places = self.b, _slot(self.b, Slot.PLACES)
        base, offset = (b.load(b.advance(places, self.flags[buffer] + word, INDEX), INDEX) for word in (0, 1))
        return b.advance(b.load(b.advance(_slot(b, Slot.BASES), base, "ptr"), "ptr"), offset)

    def call(self, kernel: Kernel) -> None:
        b, call = self.b, self.calls[kernel]
        wanted = max((origin.subnormals for origin in kernel.origins), default=Subnormals.EITHER)
        if self.has_modes and wanted not in (Subnormals.EITHER, self._mode):
            subnormals.switch(b, b.advance(_CONTEXT, int(Slot.FLOAT_MODE), "ptr"), subnormals.Mode[wanted.name])
            self._mode = wanted
        function = Value("ptr", 1, f"@{call.symbol}")
        if call.symbol in self.elsewhere:
            function = b.load(b.advance(_slot(b, Slot.KERNELS), self.elsewhere[call.symbol], "ptr"), "ptr")
        status = b.call_pointer("@step", "i32", 1, _CONTEXT, function, index(call.number), index(call.places))
        if call.can_fail or call.polls:  # the context tells if it was interrupted instead
            b.return_if(b.compare("ne", status, 0), call.number + 1)

    def loop(self, step: While, test: Block[None], body: Block[None]) -> None:
        def counted() -> list[None]:
            polling.count(self.b, _slot(self.b, Slot.SCRATCH), int(self._cycles(step)))
            return test()

        super().loop(step, counted, body)

    def block(self, steps: Sequence[Step]) -> list[None]:
        b, unchecked, self._mode = self.b, 0.0, None
        for step in steps:
            self.step(step)
            unchecked += self._cycles(step)
            if unchecked > _CYCLES_BETWEEN_CHECKS:
                b.return_if(polling.must_stop(b, _slot(b, Slot.SCRATCH)), INTERRUPTED)
                unchecked = 0
        self._mode = None
        return []

    def _cycles(self, step: Step) -> float:
        return sum(self.calls[kernel].cycles + _CYCLES_OF_A_CALL for kernel in kernels_in([step]))


def _step() -> str:
    """Runs one kernel, here or on the pool, and times it if asked."""
    b = Builder()
    kernel = Value("ptr", 1, "%kernel")
    number, start = (Value(INDEX, 1, f"%{name}") for name in ("number", "start"))
    places = b.advance(_slot(b, Slot.PLACES), start, INDEX)
    items, threads, chunks = (b.load(b.advance(places, word, INDEX), INDEX) for word in range(SHARING_WORDS))
    status, profile = b.local("i32"), _slot(b, Slot.PROFILE)
    is_profiled = b.compare("ne", profile, Value("ptr", 1, "null"))

    def add_clock(operation: str) -> None:
        total = b.advance(profile, b.binary("mul", number, 2), "i64")
        if operation == "sub":
            calls = b.advance(total, 1, "i64")
            b.store(calls, b.binary("add", b.load(calls, "i64"), 1))
        now = polling.clock(b, _CONTEXT)
        b.store(total, b.binary(operation, b.load(total, "i64"), now))

    b.when(is_profiled, lambda: add_clock("sub"))
    pool = _slot(b, Slot.POOL)
    tables = _slot(b, Slot.BASES), b.advance(places, SHARING_WORDS, INDEX), _slot(b, Slot.SCRATCH)

    def share() -> None:
        job = kernel, *tables, _slot(b, Slot.SCRATCH_BYTES, INDEX), items, threads, chunks
        b.store(status, b.call_pointer(_slot(b, Slot.SHARE).text, "i32", 1, pool, *job))

    b.when(
        b.binary("and", b.compare("ne", threads, 1), b.compare("ne", pool, Value("ptr", 1, "null"))),
        share,
        lambda: b.store(status, b.call_pointer(kernel.text, "i32", 1, *tables, constant(INDEX, 0), items)),
    )
    b.when(is_profiled, lambda: add_clock("add"))
    b.statement(f"ret {b.load(status, 'i32')}")
    parameters = ", ".join(map(str, (_CONTEXT, kernel, number, start)))
    return f"define internal i32 @step({parameters}) noinline optnone {{\n{b.body()}\n}}"


def _from_python(arguments: int) -> str:
    """Takes the addresses out of the arrays itself: asking NumPy for them costs as much as a small model's run.

    A tuple's items follow its header, and an array's data pointer is the first field after the object header. Both
    are what the C macros PyTuple_GET_ITEM and PyArray_DATA compile to. A call through ctypes would take twice as long
    as all else that a call does.
    """
    b = Builder()
    context = b.load(b.advance(Value("ptr", 1, "%self"), object.__basicsize__), "ptr")

    def python(slot: Slot, element: str, *args: Value) -> Value:
        return b.call_pointer(polling.slot_of(b, context, slot).text, element, 1, *args)

    items, bases = b.advance(Value("ptr", 1, "%arrays"), tuple.__basicsize__), polling.slot_of(b, context, Slot.BASES)

    def copy_address(number: Value) -> None:
        array = b.load(b.advance(items, number, "ptr"), "ptr")
        base = b.advance(b.advance(bases, FIRST_ARGUMENT_BASE, "ptr"), number, "ptr")
        b.store(base, b.load(b.advance(array, object.__basicsize__), "ptr"))

    if arguments:
        b.for_each(0, arguments, copy_address)
    thread = python(Slot.RELEASE_GIL, "ptr")
    status = b.call_pointer("@run", "i32", 1, context)
    python(Slot.TAKE_GIL, "void", thread)
    b.statement(f"ret {python(Slot.MAKE_INTEGER, 'ptr', b.convert('sext', status, 'i64'))}")
    return f"define ptr @run_from_python(ptr %self, ptr %arrays) noinline optnone {{\n{b.body()}\n}}"
