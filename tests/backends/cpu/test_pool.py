"""The pool does each item of a kernel once, however it is shared out."""

import ctypes
import threading
import time

import numpy as np
import pytest

from nnkiln.backends.cpu.host.pool import pool_of
from nnkiln.backends.cpu.memory import aligned_zeros
from nnkiln.backends.cpu.sharing import share_out
from nnkiln.codegen.llvm.context import Header, Slot
from nnkiln.codegen.llvm.subnormals import Mode

Kernel = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2)
Share = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, Kernel, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 4)
THREADS, STRIDE = 5, 256
NEVER_STOP = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(lambda _: 0)


def share(items, threads, chunks, failing=None):
    """The status, and each call's thread, range and word of scratch."""
    calls, scratch = [], aligned_zeros([(1 + THREADS) * STRIDE])
    scratch[:STRIDE].view("uintp")[Header.CHECK] = ctypes.cast(NEVER_STOP, ctypes.c_void_p).value
    context = np.zeros(len(Slot), np.uintp)
    context[Slot.FLOAT_MODE] = Mode.KEPT
    scratch.view("uintp").reshape(1 + THREADS, -1)[:, Header.CONTEXT] = context.ctypes.data

    def kernel(_bases, _places, own, begin, end):
        calls.append((threading.get_ident(), own, begin, end, ctypes.c_int64.from_address(own).value))
        time.sleep(0.001 if begin % 3 else 0)  # uneven work, so that threads help each other
        return failing in range(begin, end)

    pool, function = pool_of(THREADS).addresses
    status = Share(function)(
        pool, Kernel(kernel), None, None, scratch.ctypes.data + STRIDE, STRIDE, items, threads, chunks
    )
    return status, calls


@pytest.mark.parametrize("items", [5, 7, 64, 1001])
@pytest.mark.parametrize(("threads", "chunks"), [(2, 1), (2, 5), (3, 2), (5, 4)])
def test_each_item_is_done_once_and_a_thread_knows_when_it_goes_on(items, threads, chunks):
    status, calls = share(items, threads, chunks)
    assert status == 0
    assert sorted(item for *_, begin, end, _ in calls for item in range(begin, end)) == list(range(items))
    assert len({call[:2] for call in calls}) == len({call[1] for call in calls})  # no two threads have one scratch
    ends = {}
    for thread, _, begin, end, goes_on in calls:
        assert begin < end
        assert not goes_on or ends[thread] == begin
        ends[thread] = end


def test_workers_take_part():
    assert any(len({call[0] for call in share(1001, 5, 4)[1]}) > 1 for _ in range(200))


@pytest.mark.parametrize("failing", [0, 50, 99])
def test_a_failure_is_reported_and_forgotten(failing):
    assert share(100, 4, 3, failing)[0] != 0
    assert share(100, 4, 3)[0] == 0


def test_small_work_takes_few_threads():
    def threads(items, cycles, other_cycles=1e6):
        places = np.array([items, 1, 1, 1, 1, 1])
        share_out(places, {0: cycles, 3: other_cycles}, 64)
        return places[1]

    assert threads(100, 1000) == threads(1, 1e9) == 1
    assert 2 <= threads(100, 30_000) <= 8
    assert threads(1000, 1e8) == 64
    assert threads(100, 30_000, other_cycles=0) == 1  # the whole is not worth waking a worker
