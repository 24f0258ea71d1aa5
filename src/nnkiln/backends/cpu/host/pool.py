"""Worker threads, shared by all networks with the same thread count. They are Python threads parked in native code."""

import ctypes
import os
import threading
from contextlib import suppress
from functools import cache

import numpy as np

from nnkiln.backends.cpu.host.loader import LoadedCode
from nnkiln.backends.cpu.host.pool_code import WORKER_WORDS, WORKERS_START, Field, WorkerField, pool_module
from nnkiln.backends.cpu.host.processor import host_architecture, host_identity
from nnkiln.backends.cpu.memory import aligned_zeros
from nnkiln.backends.locks import before_any_fork
from nnkiln.cache import DiskCache
from nnkiln.codegen.llvm.isa import Isa


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


@cache
def pool_code() -> LoadedCode:
    def compile_pool() -> bytes:
        from nnkiln.backends.cpu.machine import emit_object

        return emit_object(pool_module(host_architecture()), Isa())

    disk = DiskCache(host_identity())
    return LoadedCode(disk.remember(disk.name("pool"), compile_pool))


class Pool:
    def __init__(self, threads: int) -> None:
        code, words = pool_code(), aligned_zeros([WORKERS_START + threads * WORKER_WORDS], np.uint64)
        self.addresses = words.ctypes.data, code.address("share")
        # Workers outlive the interpreter's clean-up at exit, so their code and memory must never be freed.
        api = ctypes.pythonapi
        api.Py_IncRef(ctypes.py_object((words, code)))

        # Python's own locks are the one way to sleep that every system has. They do not need the GIL.
        allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(_address(api.PyThread_allocate_lock))
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(_address(api.PyThread_acquire_lock))
        system = ctypes.CDLL("kernel32") if os.name == "nt" else ctypes.CDLL(None)
        words[Field.THREADS] = threads
        words[Field.ACQUIRE] = _address(api.PyThread_acquire_lock)
        words[Field.RELEASE] = _address(api.PyThread_release_lock)
        words[Field.YIELD] = _address(system.SwitchToThread if os.name == "nt" else system.sched_yield)
        work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address("work"))
        for number in range(1, threads):
            lock = words[WORKERS_START + number * WORKER_WORDS + WorkerField.LOCK] = allocate_lock()
            acquire(lock, 1)
            with suppress(RuntimeError):  # no more threads may start, and the others take this one's share
                threading.Thread(target=work, args=(self.addresses[0], number), name="nnkiln", daemon=True).start()


_POOLS: dict[int, Pool] = {}
_STARTING = threading.Lock()


def pool_of(threads: int) -> Pool:
    if threads not in _POOLS:
        with before_any_fork(), _STARTING:
            _POOLS[threads] = _POOLS.get(threads) or Pool(threads)
    return _POOLS[threads]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_POOLS.clear)  # it has no workers, and starts its own if it runs a network
