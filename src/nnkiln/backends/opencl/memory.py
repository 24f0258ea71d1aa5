"""Arrays in a device's memory. Each is a buffer of its own, which all programs and sessions there can use."""

import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from types import EllipsisType
from typing import Any

import numpy as np

from nnkiln.backends.opencl import driver
from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.image import ALIGNMENT
from nnkiln.backends.opencl.queues import Queue
from nnkiln.graph import Array, Shape, memory
from nnkiln.graph.frozen import frozen

FEWEST_BORROWED_BYTES = 1 << 18  # a smaller array is quicker to copy than to show to the driver
_serials = count(1)


@frozen
class DeviceMemory:
    index: int
    is_the_hosts: bool

    @staticmethod
    def of(device: Device) -> "DeviceMemory":
        return DeviceMemory(device.index, device.shares_memory)

    def empty(self, shape: Shape, dtype: np.dtype[Any], subject: str = "state") -> "DeviceArray":
        driver.refuse_after_fork()
        nbytes = math.prod(shape) * dtype.itemsize
        memory.require(nbytes * self.is_the_hosts, f"the device's {subject}")
        with driver.reporting(f"make room for the {subject}"):
            buffer = _queue(self.index).allocate(max(nbytes + -nbytes % ALIGNMENT, ALIGNMENT), self.is_the_hosts)
        return DeviceArray(self, shape, dtype, buffer)

    def zeros(self, shape: Shape, dtype: np.dtype[Any]) -> "DeviceArray":
        held = self.empty(shape, dtype)
        with held.settled() as queue:
            driver.pyopencl().enqueue_fill_buffer(queue.raw, held.buffer, np.uint32(0), 0, held.buffer.size).wait()
        return held

    def hold(self, array: Array) -> "DeviceArray":
        held = self.empty(array.shape, array.dtype)
        held.write(array)
        return held

    def borrowed(self, array: Array, is_written: bool) -> "DeviceArray | None":
        """The very memory of a large array that starts a page, which is what drivers ask in order not to copy it."""
        if array.nbytes % ALIGNMENT or array.ctypes.data % mmap.PAGESIZE:
            return None
        cl = driver.pyopencl()
        flags = cl.mem_flags.USE_HOST_PTR | (cl.mem_flags.READ_WRITE if is_written else cl.mem_flags.READ_ONLY)
        return DeviceArray(self, array.shape, array.dtype, cl.Buffer(driver.context(self.index), flags, hostbuf=array))


class DeviceArray:
    """Each copy has ended when its method returns."""

    def __init__(self, home: DeviceMemory, shape: Shape, dtype: np.dtype[Any], buffer: Any) -> None:
        self.home, self.shape, self.dtype, self.buffer = home, shape, dtype, buffer
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.serial = next(_serials)  # by which a session knows it without keeping it alive
        self.abandoned: list[Queue] = []  # of runs that were given up, and may still be using it

    def read(self, into: Array) -> None:
        """`into` is dense."""
        self._check_size(into)
        with self.settled() as queue:
            if self.nbytes:
                queue.read(self.buffer, 0, into, waits=True)

    def write(self, source: "Array | DeviceArray") -> None:
        self._check_size(source)
        if source is self or not self.nbytes:
            return
        if isinstance(source, DeviceArray) and source.home.index != self.home.index:
            source = source.fetch()
        with self.settled() as queue:
            if isinstance(source, DeviceArray):
                source.settle()
                queue.move(self.buffer, 0, source.buffer, 0, self.nbytes)
            else:
                queue.write(self.buffer, 0, np.ascontiguousarray(source), waits=True)
            queue.finish()  # a write that waits may only have taken a copy, and kernels run on other queues

    def __setitem__(self, everything: EllipsisType, source: "Array | DeviceArray") -> None:
        self.write(source)

    def fetch(self) -> Array:
        memory.require(self.nbytes, "the host's copy of the state")
        array = np.empty(self.shape, self.dtype)
        self.read(array)
        return array

    def copy(self) -> "DeviceArray":
        twin = self.home.empty(self.shape, self.dtype)
        twin.write(self)
        return twin

    def settle(self) -> None:
        for queue in self.abandoned:
            queue.finish()
        self.abandoned = []

    @contextmanager
    def settled(self) -> Iterator[Queue]:
        driver.refuse_after_fork()
        with driver.reporting("copy the data"):
            self.settle()
            yield _queue(self.home.index)

    def _check_size(self, other: "Array | DeviceArray") -> None:
        if other.nbytes != self.nbytes:
            raise ValueError(f"{other.nbytes} bytes do not match a device array of {self.nbytes}")

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.fetch(),)


@cache
def _queue(index: int) -> Queue:
    return Queue(index)
