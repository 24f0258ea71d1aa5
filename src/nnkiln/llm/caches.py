"""A model's caches. They lie with the back end that used them last, so a device keeps them from step to step."""

import mmap
from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np

from nnkiln.graph import Array, Tensor, memory
from nnkiln.ops.state import Held, Home


class Caches:
    def __init__(self, tensors: Mapping[str, Tensor], fill: int) -> None:
        self._tensors, self._fill = tensors, np.int64(fill)
        self._on_the_host: dict[str, Array] = {}
        self._held: dict[str, Held] = {}
        self._spares: dict[str, Held] = {}

    def on_the_host(self) -> dict[str, Array]:
        if not self._on_the_host:
            memory.require(sum(tensor.nbytes for tensor in self._tensors.values()), "the language model's caches")
            arrays = {name: _untouched(tensor) for name, tensor in self._tensors.items()}
            for name, array in arrays.items():
                if self._held:
                    self._held[name].read(array)
                elif self._fill:
                    array[...] = self._fill.astype(array.dtype)
            self._on_the_host, self._held, self._spares = arrays, {}, {}
        return self._on_the_host

    def held(self, home: Home) -> dict[str, Held]:
        if not self._held:
            if self._on_the_host or self._fill:
                self._held = {name: home.hold(array) for name, array in self.on_the_host().items()}
            else:
                self._held = {name: home.zeros(t.shape, t.dtype.numpy) for name, t in self._tensors.items()}
            self._on_the_host = {}
        return self._held

    def spare(self, name: str) -> Held:
        """For a step that writes a held cache anew."""
        old = self._held[name]
        return self._spares.get(name) or self._spares.setdefault(name, old.home.empty(old.shape, old.dtype))

    def take_spares(self, names: Iterable[str]) -> None:
        """Once that step has ended. One that is given up leaves the caches as they were."""
        for name in names:
            self._held[name], self._spares[name] = self._spares[name], self._held[name]


def _untouched(tensor: Tensor) -> Array:
    """Zeros that cost a page only once it is used. NumPy asks for huge pages, and one token would touch them all."""
    pages = mmap.mmap(-1, max(tensor.nbytes, 1), access=mmap.ACCESS_COPY)  # which a fork does not share
    with suppress(AttributeError, OSError):  # only Linux has them
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, tensor.dtype.numpy, tensor.size).reshape(tensor.shape)
