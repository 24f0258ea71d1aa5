"""Frozen dataclasses that are quick to define, for classes that users never see.

`dataclass` compiles six methods for each class, which came to a third of a warm start's own time. This compiles one.
So it is mypy that refuses an assignment to a field, and not the run.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar, overload

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # Python 3.10 lacks it

    def dataclass_transform(**_):
        return lambda decorator: decorator


_C = TypeVar("_C", bound=type)


@overload
def frozen(cls: _C, /) -> _C: ...
@overload
def frozen(*, eq: bool = True, kw_only: bool = False) -> Callable[[_C], _C]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: Any = None, /, *, eq: bool = True, kw_only: bool = False) -> Any:
    def define(cls: Any) -> Any:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` works one out
        own = fields(dataclass(cls, repr=False, eq=False, kw_only=kw_only))
        methods: dict[str, object] = {"__repr__": _spelled}
        if eq:
            compared = [each.name for each in own if each.compare]
            key = attrgetter(*compared * (2 if len(compared) == 1 else 1)) if compared else lambda _: ()  # a tuple
            methods["__eq__"] = lambda a, b: key(a) == key(b) if type(a) is type(b) else NotImplemented
            methods["__hash__"] = lambda a: hash(key(a))
        for name, method in methods.items():
            if vars(cls).get(name) is None:
                setattr(cls, name, method)
        return cls

    return define if cls is None else define(cls)


def _spelled(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"
