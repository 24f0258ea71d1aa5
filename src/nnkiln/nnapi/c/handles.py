"""Between C's arguments and Python's objects."""

import itertools
from typing import Any, TypeAlias, TypeVar

from nnkiln.nnapi.codes import ResultCode
from nnkiln.nnapi.errors import Error, bad_data, require_data
from nnkiln.nnapi.operands import MAX_BYTES, OperandType

Pointer: TypeAlias = Any  # cffi's
_T = TypeVar("_T")
_MOST_DIMENSIONS = 1 << 10  # past any valid rank, so that a count left uninitialised is not followed


def given(*pointers: Pointer) -> None:
    if not all(pointers):
        raise Error(ResultCode.UNEXPECTED_NULL, "an argument is NULL")


class Handles:
    """A handle is a number that is never used twice, so one that has been freed is an error and not a crash."""

    def __init__(self, ffi: Any) -> None:
        self.ffi = ffi
        self._objects: dict[Pointer, object] = {}
        self._numbers = itertools.count(16, 16)

    def add(self, value: object) -> Pointer:
        handle = self.ffi.cast("void*", next(self._numbers))
        self._objects[handle] = value
        return handle

    def get(self, handle: Pointer, kind: type[_T]) -> _T:
        value = self._objects.get(handle)
        if not isinstance(value, kind):
            given(handle)
            raise bad_data(f"an argument is no {kind.__name__}, or has been freed")
        return value

    def each(self, handles: Pointer, count: int, kind: type[_T]) -> list[_T]:
        return [self.get(handle, kind) for handle in self.items(handles, count)]

    def release(self, handle: Pointer, kind: type[_T]) -> _T | None:
        if not handle:
            return None
        value = self.get(handle, kind)
        del self._objects[handle]
        return value

    def items(self, pointer: Pointer, count: int) -> list[Any]:
        if not count:
            return []
        given(pointer)
        return list(self.ffi.unpack(pointer, count))

    def buffer(self, pointer: Pointer, length: int) -> Any:
        """The client's own bytes, or None for NULL and 0."""
        if length:
            given(pointer)
        require_data(length <= MAX_BYTES, "a buffer must be smaller than 4 GiB")
        return self.ffi.buffer(pointer, length) if pointer else None

    def dimensions(self, pointer: Pointer, count: int) -> tuple[int, ...]:
        require_data(count <= _MOST_DIMENSIONS, f"{count} is too many dimensions")
        return tuple(self.items(pointer, count))

    def type_fields(self, type: Pointer) -> tuple[int, tuple[int, ...], float, int]:
        is_consistent = bool(type.dimensions) == bool(type.dimensionCount)
        require_data(is_consistent, "a type's dimensions must be NULL if, and only if, their count is 0")
        return type.type, self.dimensions(type.dimensions, type.dimensionCount), type.scale, type.zeroPoint

    def operand_type(self, type: Pointer) -> OperandType | None:
        return OperandType(*self.type_fields(type)) if type else None
