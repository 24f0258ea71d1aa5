"""Runs an image on a device. Each call in progress has a session of its own; all share the program and the weights."""

import copy
from collections.abc import MutableMapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeVar

from nnkiln.backends.interface import Arguments, Timer
from nnkiln.backends.opencl import driver
from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.image import Image
from nnkiln.backends.opencl.memory import DeviceArray, DeviceMemory
from nnkiln.backends.opencl.session import Session, TimedSession, waits_for_each
from nnkiln.graph import Array, mapping

_S = TypeVar("_S", bound=Session)
_MOST_SIZES = 64  # whose commands are kept


class OpenClExecutable:
    backend_name = "opencl"

    def __init__(self, image: Image, device: Device, program: Any, resident: MutableMapping[str, DeviceArray]) -> None:
        """`resident` has the weights that other programs of the model have put on the device."""
        self.home, self._kernel_named = DeviceMemory.of(device), partial(driver.pyopencl().Kernel, program)
        self._weights = [
            resident.get(name) or resident.setdefault(name, self._uploaded(array))
            for name, array in image.weights.items()
        ]
        self._image = replace(image, weights={})  # the device's copy is the only one
        self._symbols: tuple[int, ...] = ()
        self._to_run = lru_cache(_MOST_SIZES)(
            partial(_to_run, self._image, device, [held.nbytes for held in self._weights])
        )
        self._kind = TimedSession if waits_for_each() else Session
        self._idle = [] if image.formulas else [self._new_session(self._kind)]

    def at(self, symbols: Sequence[int]) -> "OpenClExecutable":
        """It shares this one's sessions too."""
        bound = copy.copy(self)
        bound._symbols = tuple(symbols) if self._image.formulas else ()
        return bound

    @property
    def image(self) -> Image:
        return self._image.at(self._symbols)

    @property
    def arena_bytes(self) -> int:
        return self._to_run(self._symbols).arena_bytes

    def __call__(self, arguments: Arguments, /) -> None:
        driver.refuse_after_fork()
        try:
            session = self._idle.pop()
        except IndexError:
            session = self._new_session(self._kind)
        if session.image is not (image := self._to_run(self._symbols)):
            session.fit(image)
        session.run(arguments)
        self._idle.append(session)

    def timer(self) -> Timer:
        driver.refuse_after_fork()
        return self._new_session(TimedSession).timed

    def _uploaded(self, array: Array) -> DeviceArray:
        held = self.home.empty(array.shape, array.dtype, "weights")
        held.write(array)
        mapping.release(array)
        return held

    def _new_session(self, kind: type[_S]) -> _S:
        return kind(self._to_run(self._symbols), self._kernel_named, self._weights)


def _to_run(image: Image, device: Device, weights: Sequence[int], symbols: tuple[int, ...]) -> Image:
    """A run reads none of the sizes in the records."""
    sized = replace(image, kernels=(), allocations=()).at(symbols)
    check_room(device, weights, sized)
    return replace(sized, kernels=image.kernels)


def check_room(device: Device, weights: Sequence[int], image: Image) -> None:
    """For weights of these sizes, and for the activations once their sizes are known.

    Each argument may come in a buffer of its own, as a language model's caches do.
    """
    arguments = (each.nbytes for each in image.arguments if each.is_sent or each.is_fetched)
    activations = () if image.formulas else (image.arena_bytes, *arguments)
    if max((*weights, *activations)) > device.buffer_bytes or sum((*weights, *activations)) > device.memory_bytes:
        raise driver.out_of_memory(
            f"for {sum(weights):,} bytes of weights and {sum(activations):,} of activations: {device} has "
            f"{device.memory_bytes:,}, and gives at most {device.buffer_bytes:,} at a time"
        )
