"""A table that the modules of a package fill as they are imported. A model needs few of them, and start-up counts."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TypeVar

_T = TypeVar("_T")

# Looked in first, as most models need nothing else.
_COMMON = (
    "convolution", "formulas", "arithmetic", "activations", "pooling", "reshaping", "fully_connected", "normalizations",
    "conversions", "reductions", "padding", "joining", "rearranging", "slicing", "resize", "matmul",
)  # fmt: skip


class LazyTable(Mapping[str, _T]):
    def __init__(self, package: ModuleType) -> None:
        self.registered: dict[str, _T] = {}  # so far
        self._package = package
        self._unread: list[str] | None = None

    def __getitem__(self, name: str) -> _T:
        self.read_until(name)
        return self.registered[name]

    def __iter__(self) -> Iterator[str]:
        self.read_until(None)
        return iter(self.registered)

    def __len__(self) -> int:
        self.read_until(None)
        return len(self.registered)

    def read_until(self, name: str | None) -> None:
        if self._unread is None:
            modules = [module.name for module in pkgutil.iter_modules(self._package.__path__)]
            self._unread = list(dict.fromkeys([*(common for common in _COMMON if common in modules), *modules]))
        # Another thread may be at it too. Then one waits for the other's import, or repeats it at no cost.
        while name not in self.registered and (unread := self._unread):
            importlib.import_module(f"{self._package.__name__}.{unread[0]}")
            self._unread = unread[1:]
