"""The options of a custom operator, where they are a FlexBuffer map of numbers and flags."""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

from nnkiln.ops.node import Node

_OptionsT = TypeVar("_OptionsT")


def flex_options(node: Node, kind: Callable[..., _OptionsT]) -> _OptionsT:
    """An instance of the frozen dataclass `kind`, whose fields are named as the map's keys and all have defaults."""
    try:
        return cast(_OptionsT, _parsed(bytes(node.operator.custom_options), kind))
    except (ValueError, TypeError, LookupError, OverflowError, AssertionError, struct.error):
        node.reject("its options are not a FlexBuffer map of numbers that fit in 32 bits")


@lru_cache(64)
def _parsed(contents: bytes, kind: Callable[..., Any]) -> Any:
    """Follows only the keys that it knows, so a damaged map cannot lead it far."""
    from flatbuffers import flexbuffers

    options = dict(vars(kind()))
    for name, default in options.items() if contents else ():
        try:
            value = flexbuffers.GetRoot(contents).AsMap[name]
        except KeyError:
            continue
        if value.IsNumeric or value.IsBool:
            options[name] = type(default)(value.Value)
            struct.pack("<f" if isinstance(default, float) else "<i", options[name])  # raises unless 32 bits hold it
        elif not value.IsNull:
            raise TypeError(f"{name} is not a number")
    return kind(**options)
