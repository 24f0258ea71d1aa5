"""How far a compile has come, for whoever shows that. It is told on the thread that waits, so it needs no other."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

_T = TypeVar("_T")


class Progress:
    """This one shows nothing."""

    done = total = 0  # kernels, once the back end knows them

    def begin(self) -> None:
        """One compile may begin and end several times in close succession."""

    def meanwhile(self) -> None:
        """Many times a second."""

    def end(self) -> None:
        self.done = self.total = 0


_CURRENT: ContextVar[Progress] = ContextVar("progress")


@contextmanager
def reported_to(progress: Progress) -> Iterator[None]:
    token = _CURRENT.set(progress)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def current() -> Progress:
    return _CURRENT.get(None) or Progress()


def counted(kernels: Sequence[_T]) -> Iterator[_T]:
    progress = current()
    for number, kernel in enumerate(kernels):
        progress.done, progress.total = number, len(kernels)
        yield kernel
