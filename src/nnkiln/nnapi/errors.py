"""The exception that carries a result code, and the checks that raise it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import TypeVar

import numpy as np

from nnkiln import graph
from nnkiln.nnapi.codes import ResultCode

_Code = TypeVar("_Code", bound=IntEnum)
_Item = TypeVar("_Item")


class Error(graph.Error):
    """A call failed. `code` is what the C function returns in its place."""

    code: ResultCode

    def __init__(self, code: ResultCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return f"{self.code.name}: {self.args[1]}"


def bad_data(problem: str) -> Error:
    return Error(ResultCode.BAD_DATA, problem)


def require_data(condition: object, problem: str) -> None:
    if not condition:
        raise bad_data(problem)


def require_state(condition: object, problem: str) -> None:
    if not condition:
        raise Error(ResultCode.BAD_STATE, problem)


def require_object(value: object, kind: type, name: str = "") -> None:
    """None is C's NULL."""
    if not isinstance(value, kind):
        code = ResultCode.UNEXPECTED_NULL if value is None else ResultCode.BAD_DATA
        raise Error(code, f"this call takes an nnapi.{name or kind.__name__}, not {value!r:.60}")


def require_index(index: int, count: int, kind: str) -> None:
    if not (isinstance(index, int | np.integer) and 0 <= index < count):
        raise bad_data(f"there is no {kind} {index!r:.60}: the model has {count}")


def unsigned(value: int, what: str) -> int:
    """An argument that C's types would keep whole and not negative."""
    if not isinstance(value, int | np.integer) or not 0 <= value < 1 << 64:
        raise bad_data(f"{what} must be a whole number that is not negative, not {value!r:.60}")
    return int(value)


def listed(values: Iterable[_Item], what: str) -> tuple[_Item, ...]:
    try:
        return tuple(values)
    except TypeError:
        raise bad_data(f"{what} come in a list, not as {values!r:.60}") from None


def member(enumeration: type[_Code], value: int) -> _Code:
    try:
        return enumeration(value)
    except ValueError:
        raise bad_data(f"{value!r} is no {enumeration.__name__}") from None


def as_error(error: Exception) -> Error:
    """What a client is told about any failure."""
    if isinstance(error, Error):
        return error
    if isinstance(error, MemoryError):
        return Error(
            ResultCode.OUT_OF_MEMORY, str(error) if isinstance(error, graph.Error) else "there is not enough memory"
        )
    if isinstance(error, TimeoutError):
        return Error(ResultCode.MISSED_DEADLINE_TRANSIENT, str(error))
    if isinstance(error, graph.BackendError):
        return Error(ResultCode.UNAVAILABLE_DEVICE, str(error))
    return Error(ResultCode.OP_FAILED, str(error) if isinstance(error, graph.Error) else repr(error))


@contextmanager
def with_result_codes() -> Iterator[None]:
    """Gives the errors of the layers below their codes."""
    try:
        yield
    except (graph.Error, MemoryError) as error:
        raise as_error(error) from None
