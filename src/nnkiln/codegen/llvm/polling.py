"""Lets a timeout or Ctrl-C end generated code, at no cost to a kernel that is known to be short.

The loops of a long kernel count their instructions, in a header before their thread's scratch. Every million or so they
call `check`, which tells whether the run is to stop. On the caller's thread, and ten times a second at most, that asks
Python: doing so takes the GIL, which another thread may keep for 5 ms.
"""

from collections.abc import Callable, Sequence

from nnkiln.codegen.llvm import subnormals
from nnkiln.codegen.llvm.builder import Builder, Value, constant
from nnkiln.codegen.llvm.context import INTERRUPTED, Header, Slot
from nnkiln.graph.sizes import at_most, is_one, is_symbolic, smaller

_SCRATCH = Value("ptr", 1, "%scratch")
_INSTRUCTIONS_BETWEEN_CHECKS = 1 << 20
_INSTRUCTIONS_BETWEEN_COUNTS = 1 << 10
_SHORT_LOOP = 1 << 16  # instructions in all; the loop around such a one counts for it
_SHORT_SUM = 1 << 26  # the same for a loop that carries values: a call within it would push them out of the registers
_NANOSECONDS_BETWEEN_POLLS = 100_000_000


def header(b: Builder, scratch: Value, word: Header) -> Value:
    return b.advance(scratch, int(word), "i64")


def slot_of(b: Builder, context: Value, slot: Slot, element: str = "ptr") -> Value:
    return b.load(b.advance(context, int(slot), "ptr"), element)


def must_stop(b: Builder, scratch: Value) -> Value:
    check = b.load(header(b, scratch, Header.CHECK), "ptr")
    return b.compare("ne", b.emit("i32", 1, f"call i32 {check.text}({scratch}) cold"), 0)


def count(b: Builder, scratch: Value, instructions: int) -> None:
    """Count work that was done, and return if the run is to stop. The count then stays high, for the next call."""
    counter = header(b, scratch, Header.SPENT)
    spent = b.binary("add", b.load(counter, "i64"), smaller(instructions, _INSTRUCTIONS_BETWEEN_CHECKS))
    b.store(counter, spent)

    def check() -> None:
        b.return_if(must_stop(b, scratch), INTERRUPTED)
        b.store(counter, constant("i64", 0))

    b.when(b.compare("sge", spent, _INSTRUCTIONS_BETWEEN_CHECKS), check)


def clock(b: Builder, context: Value) -> Value:
    """In nanoseconds."""
    moment = b.local("i64", 2)
    b.call_pointer(slot_of(b, context, Slot.CLOCK).text, "i32", 1, slot_of(b, context, Slot.CLOCK_ID, "i32"), moment)
    seconds, nanoseconds = b.load(moment, "i64"), b.load(b.advance(moment, 1, "i64"), "i64")
    return b.binary("add", b.binary("mul", seconds, 10**9), nanoseconds)


def check_function(architecture: str) -> str:
    b = Builder()
    context = b.load(header(b, _SCRATCH, Header.CONTEXT), "ptr")
    stopped, due = (b.advance(context, int(slot), "ptr") for slot in (Slot.STOPPED, Slot.NEXT_POLL))
    b.return_if(b.compare("ne", b.load(stopped, "i32", afresh=True), 0), 1)
    b.return_if(b.compare("ne", _SCRATCH, slot_of(b, context, Slot.SCRATCH)), 0)
    moment = b.local("i64")
    b.store(moment, constant("i64", 0))
    b.when(  # without a clock, the next poll comes nearer with each check
        b.compare("ne", slot_of(b, context, Slot.CLOCK), Value("ptr", 1, "null")),
        lambda: b.store(moment, clock(b, context)),
        lambda: b.store(due, b.binary("sub", b.load(due, "i64"), _INSTRUCTIONS_BETWEEN_CHECKS // 2)),
    )
    now = b.load(moment, "i64")
    b.return_if(b.compare("slt", now, b.load(due, "i64")), 0)
    b.store(due, b.binary("add", now, _NANOSECONDS_BETWEEN_POLLS))
    with subnormals.restored_after(b, architecture):  # Python's signal handlers run in here
        answer = b.call_pointer(slot_of(b, context, Slot.POLL).text, "i32", 1)
    b.store(stopped, answer)
    b.statement(f"ret {answer}")
    return f"define i32 @check({_SCRATCH}) noinline optnone {{\n{b.body()}\n}}"


class PollingBuilder(Builder):
    """Writes a kernel whose loops count their instructions."""

    def __init__(self) -> None:
        super().__init__()
        self._repeated = 0  # instructions that the loops so far run beyond those written, and do not count themselves

    def _instructions(self) -> int:
        return len(self._lines) + self._repeated

    def iterate(
        self,
        test: Callable[[list[Value]], Value],
        body: Callable[[list[Value]], Sequence[Value]],
        carried: Sequence[Value],
    ) -> list[Value]:
        start = self._instructions()

        def counted(current: list[Value]) -> Sequence[Value]:
            results = body(current)
            count(self, _SCRATCH, self._instructions() - start)
            return results

        return super().iterate(test, counted, carried)

    def short_loop(
        self, count: Value, most: int, body: Callable[[Value, list[Value]], Sequence[Value]], carried: Sequence[Value]
    ) -> list[Value]:
        start = self._instructions()
        results = super().short_loop(count, most, body, carried)
        self._repeated += (most - 1) * (self._instructions() - start)
        return results

    def loop(
        self,
        begin: Value | int,
        end: Value | int,
        body: Callable[[Value, list[Value]], Sequence[Value]],
        carried: Sequence[Value] = (),
        step: int = 1,
    ) -> list[Value]:
        rounds = (end - begin) // step if isinstance(begin, int) and not isinstance(end, Value) else None

        def counted(counter: Value, current: list[Value]) -> Sequence[Value]:
            start = self._instructions()
            results = body(counter, current)
            each = self._instructions() - start + 3  # with the loop's own
            if rounds and (
                is_one(rounds) or (rounds * each <= _SHORT_SUM if carried else at_most(rounds * each, _SHORT_LOOP))
            ):
                self._repeated += (rounds - 1) * each
            elif is_symbolic(each) or (together := _INSTRUCTIONS_BETWEEN_COUNTS // each) < 2:
                count(self, _SCRATCH, each)
            else:
                period = 1 << (together * step - 1).bit_length()
                is_due = self.compare("uge", self.binary("and", counter, period - 1), period - step)
                self.when(is_due, lambda: count(self, _SCRATCH, each * period // step))
            return results

        return super().loop(begin, end, counted, carried, step)
