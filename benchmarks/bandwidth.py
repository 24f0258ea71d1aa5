"""How fast some threads can read main memory, with a loop that does nothing else."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from nnkiln.backends.cpu import machine
from nnkiln.backends.cpu.host.loader import LoadedCode
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.backends.cpu.memory import aligned_zeros
from nnkiln.codegen.llvm.builder import Builder, Value, constant
from nnkiln.codegen.llvm.isa import Isa

_BYTES = 1 << 29  # for each thread: far more than any cache
_STREAMS = (1, 4, 8)  # a core's prefetcher runs further ahead on several


def read_bandwidth(threads: int) -> Callable[[], float]:
    """A function that measures it in bytes a second, with the number of streams that is best."""
    isa, arrays = chosen_isa(), [aligned_zeros([_BYTES]) for _ in range(threads)]
    for array in arrays:
        array.fill(1)
    codes = [LoadedCode(machine.emit_object(_source(isa, streams), isa)) for streams in _STREAMS]

    def rate(code: LoadedCode) -> float:
        read = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address("read"))
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            list(pool.map(read, [array.ctypes.data for array in arrays]))
            return threads * _BYTES / (time.perf_counter() - start)

    return lambda: max(map(rate, codes))


def _source(isa: Isa, streams: int) -> str:
    b, data, step = Builder(), Value("ptr", 1, "%data"), 4 * isa.lanes

    def iterate(counter: Value, totals: list[Value]) -> list[Value]:
        start = b.advance(data, b.binary("mul", counter, step))
        loads = (b.load(b.advance(start, stream * _BYTES // streams), "i32", isa.lanes) for stream in range(streams))
        return [b.binary("add", total, loaded) for total, loaded in zip(totals, loads, strict=True)]

    zeros = [constant("i32", 0, isa.lanes)] * streams
    for number, total in enumerate(b.loop(0, _BYTES // streams // step, iterate, zeros)):
        b.store(b.advance(data, number * step), total)
    b.statement("ret void")
    function = f"define void @read(ptr %data) #0 {{\n{b.body()}\n}}"
    return "\n".join([function, *b.declarations, machine.kernel_attributes(isa)])
