"""MediaPipe's custom operators keep their options as the bytes of one of LiteRT's C structures."""

import struct
from dataclasses import replace

from nnkiln.ops.node import Node

_ENUMERATIONS = {
    "padding": {1: "SAME", 2: "VALID"},
    "fused_activation_function": {0: "NONE", 1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6"},
}


def with_struct_options(node: Node, *fields: str) -> Node:
    """`node` with the options that its custom bytes start with: a 32-bit integer for each of `fields`."""
    layout, stored = struct.Struct(f"<{len(fields)}i"), node.operator.custom_options
    node.require(len(stored) >= layout.size, f"its options have {len(stored)} byte(s), but need {layout.size}")
    values = zip(fields, layout.unpack_from(stored), strict=True)
    return replace(node, options={field: _ENUMERATIONS.get(field, {}).get(value, value) for field, value in values})
