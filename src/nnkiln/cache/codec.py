"""Plain data as JSON with its bytes and arrays set apart, so that those are neither copied nor parsed.

Each JSON list is a tag followed by parts. Decoding builds only containers, arrays and the dataclasses that the caller
names: unlike a pickle, an entry cannot choose what runs.
"""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from nnkiln.graph import Array, DType, mapping

# For arrays that are kept elsewhere: from one to its place, as JSON, or None; and back, given its size in bytes.
PlaceOf: TypeAlias = Callable[[Array], object]
Fetch: TypeAlias = Callable[[Any, int], Array]

_T = TypeVar("_T")
_SCALARS = {type(None), bool, int, float, str}
_ARRAYS = (np.ndarray, np.generic)
_COLLECTIONS: dict[str, type] = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()


class Deferred(Generic[_T]):
    """Plain data without arrays that few runs need, and that is decoded only once `get` is called."""

    def __init__(self, get: Callable[[], _T]) -> None:
        self.get = cache(get)


class _Encoder:
    def __init__(self, place_of: PlaceOf | None, is_for_a_digest: bool) -> None:
        self._place_of, self._is_for_a_digest = place_of, is_for_a_digest
        self.blobs: list[Array] = []
        self._numbers: dict[tuple[int, int], int] = {}

    def tree(self, value: Any) -> Any:
        kind: type = type(value)
        if kind in _SCALARS:
            return value
        if kind is tuple or kind is list:
            return self._tagged(kind.__name__, value)
        if names := _field_names(kind):
            return self._tagged(kind.__name__, [getattr(value, name) for name in names])
        if kind is Deferred:
            return ["deferred", self._blob(np.frombuffer(encode(value.get())[0], np.uint8))]
        if kind is DType:
            return ["DType", value.name]
        if isinstance(value, _ARRAYS) and not value.dtype.hasobject:
            if self._place_of and isinstance(value, np.ndarray) and value.size and (place := self._place_of(value)):
                return ["elsewhere", value.dtype.str, value.shape, place]
            if self._is_for_a_digest and value.size > 1 and not any(value.strides):  # as zero points often are
                return ["repeated", value.shape, self.tree(value.flat[0])]
            return ["array", value.dtype.str, value.shape, self._blob(value)]
        if kind in (set, frozenset):
            return self._tagged(kind.__name__, sorted(value, key=repr))
        if isinstance(value, np.dtype):
            return ["dtype", value.str]
        if isinstance(value, bytes):
            return ["bytes", self._blob(np.frombuffer(value, np.uint8))]
        if isinstance(value, Mapping):
            return self._tagged("dict", value.items())
        raise TypeError(f"a {kind.__name__} is not plain data")

    def _tagged(self, tag: str, parts: Iterable[Any]) -> list[Any]:
        return [tag] + [part if type(part) in _SCALARS else self.tree(part) for part in parts]

    def _blob(self, value: Array | np.generic) -> int:
        """Many tensors may share one large buffer, which must not count many times."""
        array, number = value.ravel(), len(self.blobs)
        if array.nbytes > 4096:
            number = self._numbers.setdefault((array.ctypes.data, array.nbytes), number)
        if number == len(self.blobs):
            self.blobs.append(array.view(np.uint8))
        return number


def encode(value: Any, place_of: PlaceOf | None = None, *, is_for_a_digest: bool = False) -> tuple[bytes, list[Array]]:
    """The JSON, and the byte arrays that it refers to by number. Raises TypeError for what is not plain data."""
    encoder = _Encoder(place_of, is_for_a_digest)
    return json.dumps(encoder.tree(value), separators=(",", ":"), check_circular=False).encode(), encoder.blobs


def decode(text: bytes, blobs: Sequence[Array], kinds: Iterable[type], fetch: Fetch | None = None) -> Any:
    """What `encode` was given. Arrays are views of `blobs`. Raises LookupError for a dataclass not in `kinds`."""
    classes = {kind.__name__: kind for kind in kinds}

    def value(tree: Any) -> Any:
        if type(tree) is not list:
            return tree
        tag, *parts = tree
        match tag:
            case "DType":
                return DType[parts[0]]
            case "array":
                return np.frombuffer(blobs[parts[2]], parts[0]).reshape(parts[1])
            case "elsewhere" if fetch:
                nbytes = math.prod(parts[1]) * np.dtype(parts[0]).itemsize
                return fetch(parts[2], nbytes).view(parts[0]).reshape(parts[1])
            case "dtype":
                return np.dtype(parts[0])
            case "bytes":
                return blobs[parts[0]].tobytes()
            case "deferred":
                return Deferred(partial(decode, blobs[parts[0]].tobytes(), (), classes.values()))
            case "dict":
                return dict(map(value, parts))
        return _COLLECTIONS[tag](map(value, parts)) if tag in _COLLECTIONS else classes[tag](*map(value, parts))

    return value(json.loads(text))


def digest(value: Any, place_of: PlaceOf | None = None) -> str:
    text, blobs = encode(value, place_of, is_for_a_digest=True)
    hasher = hashlib.sha256(b"%d:%b%r" % (len(text), text, [blob.size for blob in blobs]))
    for blob in blobs:
        for part in mapping.passing_over(blob):
            hasher.update(part)
    return hasher.hexdigest()
