"""Lets Ctrl-C end a compiled loop. Python runs a signal's handler only between bytecodes, so long loops run a few."""

import ctypes
from collections.abc import Iterator

_Poll = ctypes.CFUNCTYPE(ctypes.c_int32)


class Interrupts:
    """`address` is a function for generated code to call. It returns nonzero once a handler has raised an exception."""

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
    except GeneratorExit:
        return
    except BaseException as error:
        raised.append(error)
    yield 1
