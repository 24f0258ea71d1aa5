"""Every error that nnkiln raises on purpose. A message names the cause and, where there is one, the way out."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeVar

from nnkiln.graph.frozen import frozen
from nnkiln.graph.limits import MAX_COMPILED_ELEMENTS

_E = TypeVar("_E", bound="Error")


class Error(Exception):
    """The base of all nnkiln errors."""


class ModelError(Error, ValueError):
    """A model cannot be read or written, or contradicts itself."""


class UnsupportedError(Error):
    """A well-formed model needs an operator, type or option that nnkiln lacks."""


class TooLargeToCompile(UnsupportedError):
    """Generated code could not index something that it needs. The operators concerned run on the reference."""

    def __str__(self) -> str:
        return f"it needs {self.args[0]}, past the limit of {MAX_COMPILED_ELEMENTS:,} for generated code"


class InputError(Error, ValueError):
    """An argument or an input array is not what the call takes."""


class ExecutionError(Error, RuntimeError):
    """A run failed on its data, such as an index out of range."""


class OutOfMemory(ExecutionError, MemoryError):
    """A model needs more memory than the process may take."""


class Timeout(ExecutionError, TimeoutError):
    """Work was still going on when its time was up."""


class BackendError(Error, RuntimeError):
    """A back end cannot work on this machine."""


def add_note(error: BaseException, note: str) -> None:
    """As the method of Python 3.11."""
    vars(error).setdefault("__notes__", []).append(note)


@contextmanager
def filtered_warnings(action: Literal["error", "ignore"], category: type[Warning] = Warning) -> Iterator[None]:
    """As `catch_warnings` of Python 3.11."""
    with warnings.catch_warnings():
        warnings.simplefilter(action, category)
        yield


@frozen
class Fault:
    """The parts of an error's message, for a layer that tells it in other terms."""

    operators: tuple[tuple[int, int, str], ...]  # the subgraph, index and name of each that may be to blame
    problem: str

    def __str__(self) -> str:
        operators = ", ".join(f"{name} (operator {index})" for _, index, name in self.operators)
        return f"{operators}: {self.problem}" if operators else self.problem

    def error(self, kind: type[_E], message: str = "") -> _E:
        """`message` takes the place of the usual one."""
        error = kind(message or str(self))
        vars(error)["_fault"] = self  # which users are not shown, and which pickles with the error
        return error

    @staticmethod
    def of(error: Error) -> "Fault":
        return vars(error).get("_fault") or Fault((), str(error))
