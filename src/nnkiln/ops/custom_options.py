"""A custom operator's options: a FlexBuffer map of numbers, flags and lists, or in MediaPipe a C structure."""

import struct
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar, cast

from nnkiln.graph import Operator
from nnkiln.ops.node import Node

_OptionsT = TypeVar("_OptionsT")
_ENUMERATIONS = {
    "padding": {1: "SAME", 2: "VALID"},
    "fused_activation_function": {0: "NONE", 1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6"},
}


def flex_options(node: Node, kind: Callable[..., _OptionsT]) -> _OptionsT:
    """An instance of the frozen dataclass `kind`, whose fields are named as the map's keys and all have defaults."""
    if (options := stated_options(node.operator, kind)) is None:
        node.reject("its options are not a FlexBuffer map of numbers that fit in 32 bits")
    return options


def stated_options(operator: Operator, kind: Callable[..., _OptionsT]) -> _OptionsT | None:
    """The same, or None if they are damaged."""
    try:
        return cast(_OptionsT, _parsed(bytes(operator.custom_options), kind))
    except (ValueError, TypeError, LookupError, OverflowError, AssertionError, struct.error):
        return None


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
        if isinstance(default, tuple):
            items = value.AsTypedVector if value.IsTypedVector else value.AsVector
            if len(items) > len(contents):
                raise ValueError(f"{name} is longer than the options")
            options[name] = tuple(items[at].AsInt for at in range(len(items)))
        elif value.IsNumeric or value.IsBool:
            options[name] = type(default)(value.Value)
            struct.pack("<f" if isinstance(default, float) else "<i", options[name])  # raises unless 32 bits hold it
        elif not value.IsNull:
            raise TypeError(f"{name} is not a number")
    return kind(**options)


def with_struct_options(node: Node, *fields: str) -> Node:
    """`node` with the options that its custom bytes start with: a 32-bit integer for each of `fields`."""
    layout, stored = struct.Struct(f"<{len(fields)}i"), node.operator.custom_options
    node.require(len(stored) >= layout.size, f"its options have {len(stored)} byte(s), but need {layout.size}")
    values = zip(fields, layout.unpack_from(stored), strict=True)
    return replace(node, options={field: _ENUMERATIONS.get(field, {}).get(value, value) for field, value in values})
