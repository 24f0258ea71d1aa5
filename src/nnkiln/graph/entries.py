"""A model's metadata or embedded files, some of which may be damaged. Only asking for such a one fails."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from nnkiln.graph.errors import ModelError


class DamagedEntries(Mapping[str, bytes]):
    def __init__(self, readable: Mapping[str, bytes], problems: Mapping[str, str], unlisted: str = "") -> None:
        """`unlisted` says why there may be further entries, whose names cannot be read."""
        self.readable, self._problems, self._unlisted = readable, problems, unlisted

    @property
    def problems(self) -> list[str]:
        return [*self._problems.values(), *filter(None, [self._unlisted])]

    def __getitem__(self, name: str) -> bytes:
        if name not in self.readable and (problem := self._problems.get(name, self._unlisted)):
            raise ModelError(problem)
        return self.readable[name]

    def __contains__(self, name: object) -> bool:
        return name in self.readable or name in self._problems or super().__contains__(name)

    def __iter__(self) -> Iterator[str]:
        if self._unlisted:
            raise ModelError(self._unlisted)
        return iter({**self.readable, **self._problems})

    def __len__(self) -> int:
        return sum(1 for _ in self)


class LateEntries(Mapping[str, bytes]):
    """Read when they are first looked at."""

    def __init__(self, read: Callable[[], Mapping[str, bytes]]) -> None:
        self.read = cache(read)

    def __getitem__(self, name: str) -> bytes:
        return self.read()[name]

    def __contains__(self, name: object) -> bool:
        return name in self.read()

    def __iter__(self) -> Iterator[str]:
        return iter(self.read())

    def __len__(self) -> int:
        return len(self.read())

    def __repr__(self) -> str:
        return repr(self.read())

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.read(),)


def entries(readable: Mapping[str, bytes], problems: Mapping[str, str], unlisted: str = "") -> Mapping[str, bytes]:
    return DamagedEntries(readable, problems, unlisted) if problems or unlisted else readable


def readable(named: Mapping[str, bytes]) -> Mapping[str, bytes]:
    named = _at_hand(named)
    return named.readable if isinstance(named, DamagedEntries) else named


def problems_of(named: Mapping[str, bytes]) -> list[str]:
    named = _at_hand(named)
    return named.problems if isinstance(named, DamagedEntries) else []


def _at_hand(named: Mapping[str, bytes]) -> Mapping[str, bytes]:
    return named.read() if isinstance(named, LateEntries) else named
