"""A kernel object of the driver, which remembers its arguments so that only those that change are set again."""

from typing import Any

import numpy as np

from nnkiln.backends.opencl.image import ALIGNMENT, Launch

_WEIGHTS, _SOURCE, _TARGET, _NUMBER, _OFFSETS = range(5)  # where the parameters are


class BoundKernel:
    def __init__(self, raw: Any, launch: Launch, weights: Any) -> None:
        self.raw = raw
        # For a number, `set_arg` first tries every other kind, which takes a hundred times as long as setting it.
        self._set_number = getattr(raw, "_set_arg_buf", raw.set_arg)
        self._numbers: tuple[int | None, ...] = (None,) * len(launch.offsets + launch.numbers)
        self._slots = len(launch.arguments)
        raw.set_arg(_WEIGHTS, weights)
        self._set_number(_NUMBER, np.int32(launch.number))

    def set_arena(self, arena: Any) -> None:
        self.raw.set_arg(_SOURCE, arena)
        self.raw.set_arg(_TARGET, arena)

    def set_numbers(self, launch: Launch) -> None:
        if (numbers := launch.offsets + launch.numbers) != self._numbers:
            for position, (number, before) in enumerate(zip(numbers, self._numbers, strict=True), _OFFSETS):
                if number != before:
                    self._set_number(position, np.uint32(number & 0xFFFF_FFFF))
            self._numbers = numbers

    def set_argument(self, slot: int, buffer: Any, offset: int) -> None:
        """`slot` is its place in the launch's `arguments`."""
        position = _OFFSETS + len(self._numbers) + slot
        self.raw.set_arg(position, buffer)
        self._set_number(position + self._slots, np.uint32(offset // ALIGNMENT))
