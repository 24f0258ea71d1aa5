"""Plain data in and out of the store, by the digest of what it was made from."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from nnkiln.cache import codec
from nnkiln.cache.environment import chosen_store, source_is_unchanged, versions_and_settings
from nnkiln.graph import Array, mapping

_SAMPLES = 16  # tell apart the files of two system images, whose stamps may all be equal
_T = TypeVar("_T")


class DiskCache:
    """Entries that all depend on `context`, such as a model and a processor. Without one, nothing is kept."""

    def __init__(self, *context: object, folder: Path | None = None, of_kernels: bool = False) -> None:
        self._store = chosen_store(folder, of_kernels=of_kernels) if context else None
        try:
            self._context = codec.digest((versions_and_settings(), context)) if self._store else ""
        except TypeError:  # a model built by hand can hold anything
            self._store = None

    @property
    def is_on(self) -> bool:
        return self._store is not None

    def name(self, *key: object) -> str:
        """The name of the entry for `key`; empty if the cache is off."""
        return codec.digest((self._context, key)) if self._store else ""

    def has(self, name: str) -> bool:
        """Without looking whether the entry is sound."""
        return self._store is not None and os.path.exists(self._store.folder / name)  # noqa: PTH110 (it never raises)

    def read(self, name: str, kinds: Iterable[type] = (), fetch: codec.Fetch | None = None) -> Any:
        """None unless the entry is there and sound. `kinds` are the dataclasses that it may hold."""
        try:
            blobs = self._store.read(name) if self._store else None
            return codec.decode(blobs[0].tobytes(), blobs[1:], kinds, fetch) if blobs else None
        except (LookupError, TypeError, ValueError):  # the checksum is right, but something else wrote it
            return None

    def write(self, name: str, value: object) -> None:
        self.write_all({name: value})

    def write_all(self, values: Mapping[str, object], place_of: codec.PlaceOf | None = None) -> None:
        if self._store and values and source_is_unchanged():
            encoded = ((name, codec.encode(value, place_of)) for name, value in values.items())
            self._store.write({name: [np.frombuffer(text, np.uint8), *blobs] for name, (text, blobs) in encoded})

    def remember(self, name: str, make: Callable[[], _T], kinds: Iterable[type] = ()) -> _T:
        value: _T | None = self.read(name, kinds)
        if value is None:
            value = make()
            self.write(name, value)
        return value


def digest_of(data: Array, folder: Path | None) -> str:
    """Of a file's bytes. A gigabyte takes a second, so it is kept for as long as the file stays as it is."""
    disk, stamp = DiskCache("files", folder=folder), mapping.stamp_of(data)
    if not (disk.is_on and stamp):
        return codec.digest(data) if disk.is_on else ""
    samples = [data[start : start + 256].copy() for start in range(0, data.size, -(-data.size // _SAMPLES))]
    mapping.release(data)
    return disk.remember(disk.name(stamp, samples), lambda: codec.digest(data))
