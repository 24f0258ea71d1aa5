"""State in a device's memory. Each array is a buffer of its own, which all programs and sessions there can use."""

from functools import cache
from typing import Any

import numpy as np

from nnkiln.backends.opencl import driver
from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.image import ALIGNMENT
from nnkiln.graph import Array, Shape, memory
from nnkiln.graph.frozen import frozen


@frozen
class DeviceMemory:
    index: int
    is_the_hosts: bool

    @staticmethod
    def of(device: Device) -> "DeviceMemory":
        return DeviceMemory(device.index, device.kind == "cpu")

    def hold(self, array: Array) -> "DeviceArray":
        held = DeviceArray(self, array.shape, array.dtype, array.nbytes)
        held.transfer(held.buffer, np.ascontiguousarray(array))
        return held


class DeviceArray:
    def __init__(self, home: DeviceMemory, shape: Shape, dtype: np.dtype[Any], nbytes: int) -> None:
        driver.refuse_after_fork()
        memory.require(nbytes * home.is_the_hosts, "the device's state")
        self.home, self.shape, self.dtype, self.nbytes = home, shape, dtype, nbytes
        self.abandoned: Any = None  # the queue of a run that was given up, which may still be writing
        with driver.reporting("make room for the state"):
            cl, room = driver.pyopencl(), max(nbytes + -nbytes % ALIGNMENT, ALIGNMENT)
            self.buffer = cl.Buffer(driver.context(home.index), cl.mem_flags.READ_WRITE, room)

    def fetch(self) -> Array:
        memory.require(self.nbytes, "the host's copy of the state")
        array = np.empty(self.shape, self.dtype)
        self.transfer(array, self.buffer)
        return array

    def copy(self) -> "DeviceArray":
        twin = DeviceArray(self.home, self.shape, self.dtype, self.nbytes)
        self.transfer(twin.buffer, self.buffer)
        return twin

    def settle(self) -> None:
        if self.abandoned:
            self.abandoned.finish()
            self.abandoned = None

    def transfer(self, target: Any, source: Any) -> None:
        driver.refuse_after_fork()
        with driver.reporting("copy the state"):
            self.settle()
            if self.nbytes:
                driver.pyopencl().enqueue_copy(_queue(self.home.index), target, source).wait()

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.fetch(),)


@cache
def _queue(index: int) -> Any:
    return driver.pyopencl().CommandQueue(driver.context(index))
