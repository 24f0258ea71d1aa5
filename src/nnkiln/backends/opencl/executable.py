"""Runs an image on a device. Each call in progress has a session of its own; all share the program and the weights."""

from typing import Any, TypeVar

from nnkiln.backends.interface import Arguments, Timer
from nnkiln.backends.opencl import driver
from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.image import Image
from nnkiln.backends.opencl.memory import DeviceMemory
from nnkiln.backends.opencl.session import Session, TimedSession, waits_for_each
from nnkiln.graph import memory

_S = TypeVar("_S", bound=Session)


class OpenClExecutable:
    backend_name = "opencl"

    def __init__(self, image: Image, device: Device, program: Any) -> None:
        cl = driver.pyopencl()
        self.image, self._context, self._program = image, driver.context(device.index), program
        self.home = DeviceMemory.of(device)
        memory.require(image.weights.nbytes * self.home.is_the_hosts, "the device's copy of the weights")
        with driver.reporting("take the weights"):
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            self._weights = cl.Buffer(self._context, flags, hostbuf=image.weights)
        self._kind = TimedSession if waits_for_each() else Session
        self._idle = [self._new_session(self._kind)]

    @property
    def arena_bytes(self) -> int:
        return self.image.arena_bytes

    def __call__(self, arguments: Arguments, /) -> None:
        driver.refuse_after_fork()
        try:
            session = self._idle.pop()
        except IndexError:
            session = self._new_session(self._kind)
        session.run(arguments)
        self._idle.append(session)

    def timer(self) -> Timer:
        driver.refuse_after_fork()
        return self._new_session(TimedSession).timed

    def _new_session(self, kind: type[_S]) -> _S:
        pinned = sum(argument.nbytes for argument in self.image.arguments)
        memory.require(pinned + self.arena_bytes * self.home.is_the_hosts, "the arena of a run")
        return kind(self.image, self._context, self._program, self._weights)
