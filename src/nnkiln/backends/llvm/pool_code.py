"""The thread pool's native side.

A kernel's items are cut into chunks, and each thread has a counter of the chunks left in its own share. It works
through that first, so the same rows stay in the same cache from layer to layer, and then takes from the others. The
caller waits only for chunks that were taken: a worker that is asleep, or has lost its core, holds nobody up. A job's
fields are read only after a chunk is taken, while the caller cannot change them. A second caller works alone.
"""

from enum import IntEnum

from nnkiln.backends.llvm.builder import Builder, Value, constant

LINE_WORDS = 16  # two cache lines, as they are fetched in pairs
_CHUNKS_PER_THREAD = 4
_SPINS_PER_YIELD = 64
_SPINS_BEFORE_SLEEP = 4096  # about a tenth of a millisecond: longer than the gap between two layers


class Field(IntEnum):
    THREADS, ACQUIRE, RELEASE, YIELD = range(4)
    BUSY = LINE_WORDS
    EPOCH, KERNEL, BASES, PLACES, SCRATCH, SCRATCH_BYTES, ITEMS = range(2 * LINE_WORDS, 2 * LINE_WORDS + 7)
    DONE, FAILED = range(3 * LINE_WORDS, 3 * LINE_WORDS + 2)


class WorkerField(IntEnum):
    CHUNKS_LEFT, ASLEEP, LOCK = range(3)


WORKERS_START = 4 * LINE_WORDS
_POOL = Value("ptr", 1, "%pool")


class _PoolBuilder(Builder):
    def __init__(self, architecture: str) -> None:
        super().__init__()
        self._architecture = architecture

    def field(self, field: Field) -> Value:
        return self.advance(_POOL, int(field), "i64")

    def worker_field(self, worker: Value, field: WorkerField) -> Value:
        return self.advance(
            _POOL, self.binary("add", self.binary("mul", worker, LINE_WORDS), WORKERS_START + field), "i64"
        )

    def read(self, field: Field, element: str = "i64") -> Value:
        return self.load(self.field(field), element)

    def observe(self, pointer: Value) -> Value:
        return self.emit("i64", 1, f"load atomic i64, {pointer} seq_cst, align 8")

    def publish(self, pointer: Value, number: int) -> None:
        self.statement(f"store atomic i64 {number}, {pointer} release, align 8")

    def modify(self, operation: str, pointer: Value, operand: Value | int) -> Value:
        """Returns what was there before."""
        operand = constant("i64", operand) if isinstance(operand, int) else operand
        return self.emit("i64", 1, f"atomicrmw {operation} {pointer}, {operand} seq_cst")

    def spin(self, counter: Value) -> None:
        """One round of waiting. Now and then the core is offered to whoever else needs it."""
        spins = self.binary("add", self.load(counter, "i64"), 1)
        self.store(counter, spins)
        if self._architecture == "x86_64":
            self.call("llvm.x86.sse2.pause", "void", 1)
        is_due = self.compare("eq", self.binary("urem", spins, _SPINS_PER_YIELD), 0)
        self.when(is_due, lambda: self.call_pointer(self.read(Field.YIELD, "ptr").text, "i32", 1))

    def define(self, signature: str, ending: str) -> str:
        self.statement(ending)
        return f"define {signature} nounwind {{\n{self.body()}\n}}"


def pool_module(architecture: str) -> str:
    builders = [_PoolBuilder(architecture) for _ in range(3)]
    functions = [emit(b) for emit, b in zip((_take_chunks, _share, _work), builders, strict=True)]
    return "\n\n".join([*functions, *{declaration for b in builders for declaration in b.declarations}])


def _take_chunks(b: _PoolBuilder) -> str:
    me, threads, left = Value("i64", 1, "%me"), b.read(Field.THREADS), b.local("i64")

    def drain(step: Value) -> None:
        owner = b.binary("urem", b.binary("add", me, step), threads)
        counter = b.worker_field(owner, WorkerField.CHUNKS_LEFT)

        def take() -> Value:
            b.store(left, b.observe(counter))
            b.when(b.compare("sgt", b.load(left, "i64"), 0), lambda: b.store(left, b.modify("sub", counter, 1)))
            return b.compare("sgt", b.load(left, "i64"), 0)

        def run_chunk() -> None:
            chunk = b.binary("sub", b.binary("mul", b.binary("add", owner, 1), _CHUNKS_PER_THREAD), b.load(left, "i64"))
            items, chunks = b.read(Field.ITEMS), b.binary("mul", threads, _CHUNKS_PER_THREAD)
            begin, end = (b.binary("udiv", b.binary("mul", items, b.binary("add", chunk, k)), chunks) for k in (0, 1))

            def call_kernel() -> None:
                scratch = b.advance(b.read(Field.SCRATCH, "ptr"), b.binary("mul", me, b.read(Field.SCRATCH_BYTES)))
                tables = b.read(Field.BASES, "ptr"), b.read(Field.PLACES, "ptr"), scratch
                status = b.call_pointer(b.read(Field.KERNEL, "ptr").text, "i32", 1, *tables, begin, end)
                b.when(b.compare("ne", status, 0), lambda: b.publish(b.field(Field.FAILED), 1))

            b.when(b.compare("ult", begin, end), call_kernel)
            b.modify("add", b.field(Field.DONE), 1)

        b.repeat_while(take, run_chunk)

    b.for_each(0, threads, drain)
    return b.define("internal void @take_chunks(ptr %pool, i64 %me)", "ret void")


def _share(b: _PoolBuilder) -> str:
    pointers = (Field.KERNEL, Field.BASES, Field.PLACES, Field.SCRATCH)
    job = {
        field: Value("ptr" if field in pointers else "i64", 1, f"%{field.name.lower()}")
        for field in (*pointers, Field.SCRATCH_BYTES, Field.ITEMS)
    }
    status, spins, threads = b.local("i32"), b.local("i64"), b.read(Field.THREADS)

    def alone() -> None:
        tables = (job[field] for field in pointers[1:])
        b.store(status, b.call_pointer("%kernel", "i32", 1, *tables, constant("i64", 0), job[Field.ITEMS]))

    def wake(worker: Value) -> None:
        asleep = b.worker_field(worker, WorkerField.ASLEEP)

        def release() -> None:
            lock = b.load(b.worker_field(worker, WorkerField.LOCK), "ptr")
            b.call_pointer(b.read(Field.RELEASE, "ptr").text, "void", 1, lock)

        is_asleep = b.compare("ne", b.observe(asleep), 0)
        b.when(is_asleep, lambda: b.when(b.compare("ne", b.modify("xchg", asleep, 0), 0), release))

    def together() -> None:
        for field, value in job.items():
            b.store(b.field(field), value)
        for counter in (b.field(Field.DONE), b.field(Field.FAILED), spins):
            b.store(counter, constant("i64", 0))
        b.for_each(0, threads, lambda k: b.publish(b.worker_field(k, WorkerField.CHUNKS_LEFT), _CHUNKS_PER_THREAD))
        b.modify("add", b.field(Field.EPOCH), 1)
        b.for_each(1, threads, wake)
        b.call_pointer("@take_chunks", "void", 1, _POOL, constant("i64", 0))
        chunks = b.binary("mul", threads, _CHUNKS_PER_THREAD)
        b.repeat_while(lambda: b.compare("ne", b.observe(b.field(Field.DONE)), chunks), lambda: b.spin(spins))
        b.store(status, b.convert("trunc", b.read(Field.FAILED), "i32"))
        b.publish(b.field(Field.BUSY), 0)

    b.when(b.compare("ne", b.modify("xchg", b.field(Field.BUSY), 1), 0), alone, together)
    parameters = ", ".join(map(str, (_POOL, *job.values())))
    return b.define(f"i32 @share({parameters})", f"ret {b.load(status, 'i32')}")


def _work(b: _PoolBuilder) -> str:
    me, spins = Value("i64", 1, "%me"), b.local("i64")
    asleep = b.worker_field(me, WorkerField.ASLEEP)

    def serve() -> None:
        seen = b.observe(b.field(Field.EPOCH))
        b.call_pointer("@take_chunks", "void", 1, _POOL, me)
        b.store(spins, constant("i64", 0))

        def is_idle() -> Value:
            return b.compare("eq", b.observe(b.field(Field.EPOCH)), seen)

        def block() -> None:
            lock = b.load(b.worker_field(me, WorkerField.LOCK), "ptr")
            b.call_pointer(b.read(Field.ACQUIRE, "ptr").text, "i32", 1, lock, constant("i32", 1))

        def sleep() -> None:
            # Whoever clears the flag decides: if a caller did, it releases the lock, which must then be taken.
            b.modify("xchg", asleep, 1)
            b.when(is_idle(), block, lambda: b.when(b.compare("eq", b.modify("xchg", asleep, 0), 0), block))

        def wait() -> None:
            b.when(b.compare("ult", b.load(spins, "i64"), _SPINS_BEFORE_SLEEP), lambda: b.spin(spins), sleep)

        b.repeat_while(is_idle, wait)

    b.repeat_while(lambda: constant("i1", 1), serve)
    return b.define("void @work(ptr %pool, i64 %me)", "ret void")
