"""A command queue. Every launch, and every byte that crosses between the host and a device, goes through one.

pyopencl makes an event for each command, which is a fifth of a small model's run. So the driver is called directly.
"""

from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from nnkiln.backends.opencl import driver
from nnkiln.backends.opencl.image import ALIGNMENT
from nnkiln.graph import Array

Launcher: TypeAlias = Callable[[], int | None]  # gives the driver's status, if that is not success


class Queue:
    def __init__(self, index: int, is_timed: bool = False) -> None:
        cl = self._cl = driver.pyopencl()
        properties = cl.command_queue_properties.PROFILING_ENABLE if is_timed else 0
        self.raw = cl.CommandQueue(driver.context(index), properties=properties)
        self.flush, self._library, self._handle = self.raw.flush, driver.library(), c_void_p(self.raw.int_ptr)
        self._copies: list[Any] = []  # pyopencl waits for a copy when its event is dropped

    def allocate(self, nbytes: int, is_mappable: bool = False) -> Any:
        flags = self._cl.mem_flags
        return self._cl.Buffer(self.raw.context, flags.READ_WRITE | (flags.ALLOC_HOST_PTR * is_mappable), nbytes)

    def grown(self, nbytes: int, needed: int) -> int:
        """The size for a new buffer. Sizes that creep up then replace few, but a large one gains little."""
        roomy: int = min(nbytes + nbytes // 2, needed + (16 << 20), self.raw.device.max_mem_alloc_size)
        return max(needed, roomy // ALIGNMENT * ALIGNMENT)

    def launcher(self, kernel: Any, groups: int, items: int) -> Launcher:
        """The caller keeps the kernel alive."""
        if self._library is None:
            enqueue = partial(self._cl.enqueue_nd_range_kernel, self.raw, kernel, (groups * items,), (items,))
            return lambda: enqueue() and None
        sizes = (c_size_t * 1)(groups * items), (c_size_t * 1)(items)
        arguments = self._handle, c_void_p(kernel.int_ptr), 1, None, *sizes, 0, None, None
        return partial(self._library.clEnqueueNDRangeKernel, *arguments)

    def write(self, buffer: Any, offset: int, source: Array, waits: bool = False) -> None:
        """Unless it `waits`, the caller keeps `source` as it is until the queue has come so far."""
        if self._library is None:
            self._keep(self._cl.enqueue_copy(self.raw, buffer, source, dst_offset=offset, is_blocking=waits), waits)
        else:
            self._copy(self._library.clEnqueueWriteBuffer, buffer, offset, source, waits)

    def read(self, buffer: Any, offset: int, target: Array, waits: bool = False) -> None:
        if self._library is None:
            self._keep(self._cl.enqueue_copy(self.raw, target, buffer, src_offset=offset, is_blocking=waits), waits)
        else:
            self._copy(self._library.clEnqueueReadBuffer, buffer, offset, target, waits)

    def move(self, target: Any, to: int, source: Any, start: int, nbytes: int) -> None:
        """Within the device."""
        if nbytes:
            self._cl.enqueue_copy(self.raw, target, source, byte_count=nbytes, src_offset=start, dst_offset=to)

    def map(self, buffer: Any, nbytes: int) -> Array:
        """Its first bytes in the host's memory, once all that was enqueued is done."""
        both_ways = self._cl.map_flags.READ | self._cl.map_flags.WRITE
        mapped: Array = self._cl.enqueue_map_buffer(self.raw, buffer, both_ways, 0, nbytes, np.uint8)[0]
        return mapped

    def unmap(self, mapped: Any) -> None:
        mapped.base.release(self.raw)

    def mark(self) -> Any:
        """An event for all that was enqueued, which is then on its way."""
        marker = self._cl.enqueue_marker(self.raw)
        self.flush()
        return marker

    def wait_for(self, event: Any) -> None:
        """The queue waits, and not the host."""
        self._cl.enqueue_barrier(self.raw, wait_for=[event])

    def finish(self) -> None:
        self.raw.finish()
        self._copies.clear()

    def _copy(self, enqueue: Any, buffer: Any, offset: int, host: Array, waits: bool) -> None:
        if status := enqueue(self._handle, buffer.int_ptr, waits, offset, host.nbytes, host.ctypes.data, 0, None, None):
            raise driver.failure("copy the data", status)

    def _keep(self, event: Any, is_done: bool) -> None:
        self._copies = [] if is_done else [*self._copies, event]
