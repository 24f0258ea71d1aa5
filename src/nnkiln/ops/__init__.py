"""What each operator means: its options, its checks, its output shapes and its NumPy reference. Private."""

from nnkiln.ops.effort import evaluate
from nnkiln.ops.node import Node, ValueNeeded
from nnkiln.ops.registry import (
    Definition,
    bind,
    definition_of,
    definitions,
    output_shapes,
    with_output_shapes,
)

__all__ = [
    "Definition",
    "Node",
    "ValueNeeded",
    "bind",
    "definition_of",
    "definitions",
    "evaluate",
    "output_shapes",
    "with_output_shapes",
]
