"""Python's side of `polling`. A signal's handler runs only between bytecodes, so long runs run a few."""

import ctypes
from collections.abc import Iterator

from nnkiln.graph.deadlines import check_time

_Poll = ctypes.CFUNCTYPE(ctypes.c_int32)


class Interrupts:
    """`address` is a function for generated code, which returns nonzero once time is up or a handler has raised."""

    def __init__(self) -> None:
        self.raised: list[BaseException] = []
        answers = _answers(self.raised)
        next(answers)
        self._poll = _Poll(answers.__next__)
        self.address = ctypes.cast(self._poll, ctypes.c_void_p).value or 0


def _answers(raised: list[BaseException]) -> Iterator[int]:
    """A generator resumes within its `try`. A function would run the handler before it, and ctypes drop the error."""
    try:
        while True:
            yield 0
            check_time()
    except GeneratorExit:
        return
    except BaseException as error:
        raised.append(error)
    yield 1
