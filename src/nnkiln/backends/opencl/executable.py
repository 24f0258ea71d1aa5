"""Runs an image on a device. Each call in progress has a session of its own; all share the program and the weights."""

from typing import Any

import numpy as np

from nnkiln.backends.interface import Timer
from nnkiln.backends.opencl import driver
from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.image import Image
from nnkiln.backends.opencl.session import Session, TimedSession
from nnkiln.graph import Array


class OpenClExecutable:
    backend_name = "opencl"

    def __init__(self, image: Image, device: Device, program: Any) -> None:
        cl = driver.pyopencl()
        self.image, self._context, self._program = image, driver.context(device.index), program
        with driver.reporting("take the weights"):
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            self._weights = cl.Buffer(self._context, flags, hostbuf=image.weights)
        self._idle = [Session(image, self._context, program, self._weights)]

    @property
    def arena_bytes(self) -> int:
        return self.image.arena_bytes

    def __call__(self, arguments: tuple[Array, ...], /) -> None:
        driver.refuse_after_fork()
        try:
            session = self._idle.pop()
        except IndexError:
            session = Session(self.image, self._context, self._program, self._weights)
        session.run(arguments)
        self._idle.append(session)

    def timer(self) -> Timer:
        driver.refuse_after_fork()
        return TimedSession(self.image, self._context, self._program, self._weights, wait=False).counted

    def kernel_seconds(self, arguments: tuple[Array, ...], runs: int, wait: bool = False) -> Array:
        """The time of each of the image's kernels in each of `runs` runs, by the device's clock.

        With `wait`, the host waits for each kernel and times it itself, launch included. A driver's error then names
        the kernel that caused it.
        """
        driver.refuse_after_fork()
        session = TimedSession(self.image, self._context, self._program, self._weights, wait)
        return np.array([session.timed(arguments) for _ in range(runs)]).reshape(runs, len(self.image.kernels))
