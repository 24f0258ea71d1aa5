"""The thread pool's native side.

Each thread that shares a kernel gets an equal run of its items, so the same rows stay in the same cache from layer to
layer. A share is cut into chunks of a half, a quarter and so on. Its owner takes them from the front, and threads that
have finished their own from the back. The caller waits only for chunks that were taken: a worker that is asleep, or has
lost its core, holds nobody up. A second caller works alone.

Moving a cache line between cores takes as long as thousands of multiply-adds, so all that a worker needs is in the one
line that it watches. It reads the job there only after taking a chunk, while the caller cannot change it.
"""

from enum import IntEnum

from nnkiln.codegen.llvm import subnormals
from nnkiln.codegen.llvm.builder import Builder, Value, constant
from nnkiln.codegen.llvm.context import Header, Slot
from nnkiln.codegen.llvm.polling import header, must_stop

LINE_WORDS = 16  # two cache lines, as they are fetched in pairs
_SPINS_PER_YIELD = 512  # a yield takes a microsecond, and most waits are shorter than ten
_SPINS_BEFORE_SLEEP = 4096  # about a tenth of a millisecond: longer than the gap between two layers
_NEIGHBOURS = 3  # that a worker helps; the caller helps all
_COUNT_BITS = 20


class Field(IntEnum):
    THREADS, ACQUIRE, RELEASE, YIELD = range(4)
    BUSY, AWAITED = range(LINE_WORDS, LINE_WORDS + 2)
    DONE, FAILED = range(2 * LINE_WORDS, 2 * LINE_WORDS + 2)  # DONE counts the chunks that workers have ever finished


class WorkerField(IntEnum):
    # COUNTS holds, from the top: the share's chunks, those taken from its back, and those taken from its front.
    COUNTS, KERNEL, BASES, PLACES, SCRATCH, SCRATCH_BYTES, BEGIN, END = range(8)
    ASLEEP, LOCK = range(LINE_WORDS, LINE_WORDS + 2)


WORKERS_START = 3 * LINE_WORDS
WORKER_WORDS = 2 * LINE_WORDS
_POOL, _ME, _OWNER = Value("ptr", 1, "%pool"), Value("i64", 1, "%me"), Value("i64", 1, "%owner")
_ZERO = constant("i64", 0)


class _PoolBuilder(Builder):
    def __init__(self, architecture: str) -> None:
        super().__init__()
        self._architecture = architecture

    def field(self, field: Field) -> Value:
        return self.advance(_POOL, int(field), "i64")

    def worker_field(self, worker: Value, field: WorkerField) -> Value:
        start = self.binary("mul", worker, WORKER_WORDS)
        return self.advance(_POOL, self.binary("add", start, WORKERS_START + field), "i64")

    def read(self, field: Field, element: str = "i64") -> Value:
        return self.load(self.field(field), element)

    def observe(self, pointer: Value) -> Value:
        return self.emit("i64", 1, f"load atomic i64, {pointer} seq_cst, align 8")

    def publish(self, pointer: Value, value: Value) -> None:
        self.statement(f"store atomic {value}, {pointer} release, align 8")

    def modify(self, operation: str, pointer: Value, operand: Value | int) -> Value:
        """Returns what was there before."""
        operand = constant("i64", operand) if isinstance(operand, int) else operand
        return self.emit("i64", 1, f"atomicrmw {operation} {pointer}, {operand} seq_cst")

    def unpack(self, counts: Value) -> list[Value]:
        """Taken from the front, taken from the back, and all chunks."""
        parts = (self.binary("lshr", counts, part * _COUNT_BITS) for part in range(3))
        return [self.binary("and", part, (1 << _COUNT_BITS) - 1) for part in parts]

    def has_chunks(self, counts: Value) -> Value:
        front, back, chunks = self.unpack(counts)
        return self.compare("ult", self.binary("add", front, back), chunks)

    def spin(self, counter: Value) -> None:
        """One round of waiting. Now and then the core is offered to whoever else needs it."""
        spins = self.binary("add", self.load(counter, "i64"), 1)
        self.store(counter, spins)
        if self._architecture == "x86_64":
            self.call("llvm.x86.sse2.pause", "void", 1)
        elif self._architecture == "aarch64":
            self.call("llvm.aarch64.isb", "void", 1, constant("i32", 15))
        is_due = self.compare("eq", self.binary("urem", spins, _SPINS_PER_YIELD), 0)
        self.when(is_due, lambda: self.call_pointer(self.read(Field.YIELD, "ptr").text, "i32", 1))

    def adopt_float_mode(self, scratch: Value) -> None:
        if subnormals.has_modes(self._architecture):
            context = self.load(header(self, scratch, Header.CONTEXT), "ptr")
            subnormals.adopt(self, self.advance(context, int(Slot.FLOAT_MODE), "ptr"))

    def define(self, signature: str, ending: str) -> str:
        self.statement(ending)
        return f"define {signature} nounwind {{\n{self.body()}\n}}"


def pool_module(architecture: str) -> str:
    builders = {emit: _PoolBuilder(architecture) for emit in (_run_chunk, _drain, _share, _work)}
    functions = [emit(b) for emit, b in builders.items()]
    return "\n\n".join([*functions, *{declaration for b in builders.values() for declaration in b.declarations}])


def _run_chunk(b: _PoolBuilder) -> str:
    chunk, chunks = Value("i64", 1, "%chunk"), Value("i64", 1, "%chunks")

    def job(field: WorkerField, element: str = "i64") -> Value:
        return b.load(b.worker_field(_OWNER, field), element)

    first, last, following = job(WorkerField.BEGIN), job(WorkerField.END), b.binary("add", chunk, 1)
    size = b.binary("sub", last, first)
    begin, end = (b.binary("sub", last, b.binary("lshr", size, halvings)) for halvings in (chunk, following))
    end = b.select(b.compare("eq", following, chunks), last, end)

    def call_kernel() -> None:
        scratch = b.advance(job(WorkerField.SCRATCH, "ptr"), b.binary("mul", _ME, job(WorkerField.SCRATCH_BYTES)))
        b.store(scratch, b.select(b.compare("eq", _ME, _OWNER), b.binary("sub", begin, first), _ZERO))
        b.adopt_float_mode(scratch)
        tables = job(WorkerField.BASES, "ptr"), job(WorkerField.PLACES, "ptr"), scratch
        status = b.call_pointer(job(WorkerField.KERNEL, "ptr").text, "i32", 1, *tables, begin, end)
        b.when(b.compare("ne", status, 0), lambda: b.publish(b.field(Field.FAILED), constant("i64", 1)))

    b.when(b.compare("ult", begin, end), call_kernel)
    return b.define(f"internal void @run_chunk({_POOL}, {_ME}, {_OWNER}, {chunk}, {chunks})", "ret void")


def _drain(b: _PoolBuilder) -> str:
    """Runs chunks of one share until none is left, and returns how many."""
    counter, is_own = b.worker_field(_OWNER, WorkerField.COUNTS), b.compare("eq", _ME, _OWNER)
    step = b.select(is_own, constant("i64", 1), constant("i64", 1 << _COUNT_BITS))
    counts, finished = b.local("i64"), b.local("i64")
    b.store(finished, _ZERO)

    def take() -> Value:
        b.store(counts, b.observe(counter))
        b.when(b.has_chunks(b.load(counts, "i64")), lambda: b.store(counts, b.modify("add", counter, step)))
        return b.has_chunks(b.load(counts, "i64"))

    def run() -> None:
        front, back, chunks = b.unpack(b.load(counts, "i64"))
        chunk = b.select(is_own, front, b.binary("sub", b.binary("sub", chunks, back), 1))
        b.call_pointer("@run_chunk", "void", 1, _POOL, _ME, _OWNER, chunk, chunks)
        b.store(finished, b.binary("add", b.load(finished, "i64"), 1))

    b.repeat_while(take, run)
    return b.define(f"internal i64 @drain({_POOL}, {_ME}, {_OWNER})", f"ret {b.load(finished, 'i64')}")


def _share(b: _PoolBuilder) -> str:
    pointers = (WorkerField.KERNEL, WorkerField.BASES, WorkerField.PLACES, WorkerField.SCRATCH)
    job = {field: Value("ptr", 1, f"%{field.name.lower()}") for field in pointers}
    job[WorkerField.SCRATCH_BYTES] = Value("i64", 1, "%scratch_bytes")
    items, sharers, chunks = (Value("i64", 1, name) for name in ("%items", "%sharers", "%chunks"))
    status, spins = b.local("i32"), b.local("i64")

    def alone() -> None:
        b.store(status, b.call_pointer("%kernel", "i32", 1, *(job[field] for field in pointers[1:]), _ZERO, items))

    def hand_out(worker: Value) -> None:
        # The caller starts first, so it takes an odd item.
        ends = (b.binary("mul", b.binary("add", worker, k), items) for k in (0, 1))
        begin, end = (b.binary("udiv", b.binary("add", at, b.binary("sub", sharers, 1)), sharers) for at in ends)
        for field, value in (*job.items(), (WorkerField.BEGIN, begin), (WorkerField.END, end)):
            b.store(b.worker_field(worker, field), value)
        taken = b.convert("zext", b.compare("eq", worker, 0), "i64")  # the caller's first
        counts = b.binary("or", b.binary("shl", chunks, 2 * _COUNT_BITS), taken)
        b.publish(b.worker_field(worker, WorkerField.COUNTS), counts)

    def wake(worker: Value) -> None:
        """No fence comes before this. A worker that falls asleep just now only misses one kernel."""
        asleep = b.worker_field(worker, WorkerField.ASLEEP)

        def release() -> None:
            lock = b.load(b.worker_field(worker, WorkerField.LOCK), "ptr")
            b.call_pointer(b.read(Field.RELEASE, "ptr").text, "void", 1, lock)

        is_asleep = b.compare("ne", b.observe(asleep), 0)
        b.when(is_asleep, lambda: b.when(b.compare("ne", b.modify("xchg", asleep, 0), 0), release))

    def help_out(owner: Value, awaited: list[Value]) -> list[Value]:
        return [b.binary("sub", awaited[0], b.call_pointer("@drain", "i64", 1, _POOL, _ZERO, owner))]

    def wait() -> None:
        """Only the caller can learn that the run is to stop, and a worker's chunk may take hours."""
        b.spin(spins)
        is_due = b.compare("eq", b.binary("urem", b.load(spins, "i64"), _SPINS_PER_YIELD), 0)
        b.when(is_due, lambda: must_stop(b, job[WorkerField.SCRATCH]))

    def together() -> None:
        b.for_each(0, sharers, hand_out)
        b.for_each(1, sharers, wake)
        b.call_pointer("@run_chunk", "void", 1, _POOL, _ZERO, _ZERO, _ZERO, chunks)
        others = b.binary("sub", b.binary("mul", sharers, chunks), 1)
        (awaited,) = b.loop(0, sharers, help_out, [b.binary("add", b.read(Field.AWAITED), others)])
        b.store(b.field(Field.AWAITED), awaited)
        b.store(spins, _ZERO)
        b.repeat_while(lambda: b.compare("ne", b.observe(b.field(Field.DONE)), awaited), wait)
        failed = b.read(Field.FAILED)
        b.when(b.compare("ne", failed, 0), lambda: b.store(b.field(Field.FAILED), _ZERO))
        b.store(status, b.convert("trunc", failed, "i32"))
        b.publish(b.field(Field.BUSY), _ZERO)

    b.when(b.compare("ne", b.modify("xchg", b.field(Field.BUSY), 1), 0), alone, together)
    parameters = ", ".join(map(str, (_POOL, *job.values(), items, sharers, chunks)))
    return b.define(f"i32 @share({parameters})", f"ret {b.load(status, 'i32')}")


def _work(b: _PoolBuilder) -> str:
    spins, threads = b.local("i64"), b.read(Field.THREADS)
    asleep, counter = (b.worker_field(_ME, field) for field in (WorkerField.ASLEEP, WorkerField.COUNTS))

    def is_idle() -> Value:
        return b.binary("xor", b.has_chunks(b.observe(counter)), 1)

    def block() -> None:
        lock = b.load(b.worker_field(_ME, WorkerField.LOCK), "ptr")
        b.call_pointer(b.read(Field.ACQUIRE, "ptr").text, "i32", 1, lock, constant("i32", 1))
        b.store(spins, _ZERO)  # its share may be gone by now, but more is coming

    def sleep() -> None:
        # Whoever clears the flag decides: if a caller did, it releases the lock, which must then be taken.
        b.modify("xchg", asleep, 1)
        b.when(is_idle(), block, lambda: b.when(b.compare("eq", b.modify("xchg", asleep, 0), 0), block))

    def wait() -> None:
        b.when(b.compare("ult", b.load(spins, "i64"), _SPINS_BEFORE_SLEEP), lambda: b.spin(spins), sleep)

    def help_out(step: Value) -> None:
        owner = b.binary("urem", b.binary("sub", b.binary("add", _ME, threads), step), threads)
        finished = b.call_pointer("@drain", "i64", 1, _POOL, _ME, owner)
        b.when(b.compare("ne", finished, 0), lambda: b.modify("add", b.field(Field.DONE), finished))

    def serve() -> None:
        b.store(spins, _ZERO)
        b.repeat_while(is_idle, wait)
        b.for_each(0, b.intrinsic("umin", threads, 1 + _NEIGHBOURS), help_out)

    b.repeat_while(lambda: constant("i1", 1), serve)
    return b.define(f"void @work({_POOL}, {_ME})", "ret void")
