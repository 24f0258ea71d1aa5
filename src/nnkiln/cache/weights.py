"""The weight store: each of a model's large constants once in memory, and once on disk, for each of its layouts.

A back end asks for a packed array by its recipe, and gets the one that any other size or signature already has. What
a kernel reads where it lies in the model is never copied. On disk, code refers to both kinds by key. The arrays that a
compile has added go into one further entry, a pack, which is mapped; an index says which pack has which.
"""

import bisect
import gc
import math
import mmap
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from nnkiln.cache import codec
from nnkiln.cache.disk import DiskCache
from nnkiln.graph import Array, Model, Shape, mapping, memory
from nnkiln.graph.mapping import byte_bounds

FEWEST_BYTES = 4096  # a smaller constant stays with its code
_DIGITS = 32  # of a digest in a key
_HUGE_BYTES = 4 << 20
_T = TypeVar("_T")
_Place: TypeAlias = str | list[int]  # a key; or a subgraph, a tensor and an offset in its bytes


def packed(shape: Shape, dtype: DTypeLike, fill: Callable[[Array], object], source: Array, *recipe: object) -> Array:
    """The array that `fill` makes from zeros. `recipe` is plain data, and with `source` says all that it reads."""
    session = _SESSION.get(None)
    if session is None or math.prod(shape) * np.dtype(dtype).itemsize < FEWEST_BYTES:
        fill(array := np.zeros(shape, dtype))
        return array
    return session.packed(shape, np.dtype(dtype), fill, source, recipe)


def packed_shapes(source: Array) -> list[Shape]:
    """Of the arrays that have been made from `source`, for a caller who can choose."""
    session = _SESSION.get(None)
    return session.packed_shapes(source) if session and source.nbytes >= FEWEST_BYTES else []


def shared(array: Array) -> Array | None:
    """The one copy of a large constant; None for a small one, and outside a model's compile."""
    session = _SESSION.get(None)
    if session is None or array.nbytes < FEWEST_BYTES:
        return None
    if array.flags.c_contiguous and session.store.place_of(array):
        return array
    return packed(array.shape, array.dtype, lambda copy: np.copyto(copy, array), array)


def name_of(array: Array) -> str:
    """Within one model, arrays of the same name are equal."""
    session = _SESSION.get(None)
    return session.name_of(array) if session else codec.digest(array)


class WeightStore:
    """An array stays in memory for as long as any code uses it."""

    def __init__(self, model: Model, disk: DiskCache) -> None:
        """`disk` is for this model, on any back end."""
        self.model, self.disk = model, disk
        self.arrays: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()
        self.unsaved: set[str] = set()
        self._keys: dict[int, str] = {}  # by address, which may since be another array's
        self._tensors = sorted(
            (*byte_bounds(tensor.data), index, number)
            for index, subgraph in enumerate(model.subgraphs)
            for number, tensor in enumerate(subgraph.tensors)
            if tensor.data is not None and tensor.data.nbytes >= FEWEST_BYTES and tensor.data.flags.c_contiguous
        )

    def read(self, name: str, kinds: Iterable[type] = ()) -> Any:
        """None unless the entry and all its weights are there and sound."""
        return self.disk.read(name, kinds, _Session(self).fetch)

    def remember(self, name: str, make: Callable[[], _T], kinds: Iterable[type] = ()) -> _T:
        value: _T | None = self.read(name, kinds)
        if value is not None:
            return value
        value, saved_bytes = self._make(name, make)
        if saved_bytes < mapping.FEWEST_BYTES:
            return value
        del value  # for the one that maps the pack
        gc.collect()  # its arrays hang in circles of the compiler's
        memory.trim_heap()
        return self.read(name, kinds) or self._make(name, make)[0]

    def add(self, key: str, flat: Array) -> None:
        self.arrays[key], self._keys[flat.ctypes.data] = flat, key

    def place_of(self, array: Array) -> _Place | None:
        start, end = byte_bounds(array)
        own = self.arrays.get(key := self._keys.get(start, ""))
        if own is not None and byte_bounds(own) == (start, end):
            return key
        at = bisect.bisect(self._tensors, (start, math.inf)) - 1
        if at >= 0 and end <= self._tensors[at][1]:
            return [*self._tensors[at][2:], start - self._tensors[at][0]]
        return None

    def _make(self, name: str, make: Callable[[], _T]) -> tuple[_T, int]:
        session = _Session(self)
        with session.current():
            value = make()
        stored = [tensor.data for subgraph in self.model.subgraphs for tensor in subgraph.tensors]
        if mapping.LOST:
            mapping.check_files(stored)
        for data in stored:
            if data is not None and data.nbytes >= FEWEST_BYTES:
                mapping.release(data)
        saved_bytes = session.save(name, value) if self.disk.is_on else 0
        self._keys = {address: key for address, key in self._keys.copy().items() if key in self.arrays}
        self.unsaved.intersection_update(self._keys.values())
        return value, saved_bytes


class _Session:
    """One reading or making of an entry. It holds each pack that it opens, so that none is checked twice."""

    def __init__(self, store: WeightStore) -> None:
        self.store, self._disk = store, store.disk
        self._shapes: dict[str, list[Shape]] | None = None  # as they were when it began
        self._packs: dict[str, dict[str, Array]] = {}

    @contextmanager
    def current(self) -> Iterator[None]:
        token = _SESSION.set(self)
        try:
            yield
        finally:
            _SESSION.reset(token)

    def packed(
        self, shape: Shape, dtype: np.dtype[Any], fill: Callable[[Array], object], source: Array, recipe: object
    ) -> Array:
        key = f"{self.name_of(source)} {' '.join(map(str, shape))} {codec.digest((dtype, recipe))[:_DIGITS]}"
        flat = self._find(key)
        if flat is None:
            fill((flat := _zeros(shape, dtype)).reshape(shape))
            flat.flags.writeable = False
            self.store.add(key, flat)
            self.store.unsaved.add(key)
        mapping.release(source)
        return flat.reshape(shape)

    def packed_shapes(self, source: Array) -> list[Shape]:
        if self._shapes is None:
            self._shapes = {}
            for name, *shape, _ in map(str.split, {*list(self.store.arrays), *self._index}):
                self._shapes.setdefault(name, []).append(tuple(map(int, shape)))
        return self._shapes.get(self.name_of(source), []) if self._shapes else []

    def fetch(self, place: _Place, nbytes: int) -> Array:
        if isinstance(place, str):
            found = self._find(place)
        elif (found := self.store.model.subgraphs[place[0]].tensors[place[1]].data) is not None:
            found = found.reshape(-1).view(np.uint8)[place[2] :][:nbytes]
        if found is None:
            raise LookupError(place)
        return found

    def save(self, name: str, value: object) -> int:
        """Gives the size of the new pack."""
        store, disk, places = self.store, self._disk, list[_Place]()

        def place_of(array: Array) -> _Place | None:
            if place := store.place_of(array) if array.flags.c_contiguous else None:
                places.append(place)
            return place

        codec.encode(value, place_of)
        entries: dict[str, object] = {}
        keys = sorted({place for place in places if isinstance(place, str)})
        index = self._read_index() if keys else {}
        present = set(filter(disk.has, set(index.values())))
        new = {key: store.arrays[key] for key in keys if key in store.unsaved or index.get(key) not in present}
        if new:
            pack = disk.name("pack", list(new))
            disk.write(pack, new)
            if not disk.has(pack):
                return 0
            entries[disk.name("index")] = {k: p for k, p in index.items() if p in present} | dict.fromkeys(new, pack)
        disk.write_all(entries | {name: value}, place_of)
        saved_bytes = sum(array.nbytes for array in new.values())
        store.unsaved -= new.keys()
        for key in new if saved_bytes >= mapping.FEWEST_BYTES else ():
            store.arrays.pop(key, None)  # so that the pack's take their place
        return saved_bytes

    def name_of(self, source: Array) -> str:
        """Where it lies says as much as its contents, which take long to hash."""
        return codec.digest(source, lambda _: (place := self.store.place_of(source)) and [place, source.strides])[
            :_DIGITS
        ]

    @cached_property
    def _index(self) -> dict[str, str]:
        return self._read_index()

    def _read_index(self) -> dict[str, str]:
        """Processes that add to it at once may lose an addition. What they lose is packed again."""
        return self._disk.read(self._disk.name("index")) or {}

    def _find(self, key: str) -> Array | None:
        if (flat := self.store.arrays.get(key)) is not None:
            return flat
        if (pack := self._index.get(key)) is None:
            return None
        if pack not in self._packs:
            self._packs[pack] = self._disk.read(pack) or {}
        if (found := self._packs[pack].get(key)) is not None:
            # Views keep alive the last array in their chain of bases, and a memoryview ends that chain.
            self.store.add(key, flat := np.frombuffer(found.data, found.dtype))
        return flat


_SESSION: ContextVar[_Session] = ContextVar("weights")


def _zeros(shape: Shape, dtype: DTypeLike) -> Array:
    """Flat. Unlike the heap's, these pages go back to the system when the array does."""
    count = math.prod(shape)
    try:
        pages = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1), access=mmap.ACCESS_COPY)
    except OSError:
        raise MemoryError from None
    if len(pages) >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype, count)
