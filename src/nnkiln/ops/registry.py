"""The table of operators. Each has one definition: its options, a check-and-shape rule and a NumPy reference.

    def _same_shape(node: Node) -> Shapes:
        node.require_type(node.output, node.input(0).dtype)
        return [node.input(0).shape]

    @define("FLOOR", _same_shape, types=[DType.FLOAT32])
    def _floor(node: Node, x: Array) -> Array:
        return np.floor(x)

The rule sees everything but the data, and must turn down whatever the reference or a kernel would get wrong.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, TypeAlias, TypeVar

from nnkiln.graph import OMITTED, Array, DType, Operator, Shape, Subgraph, Tensor, UnsupportedError
from nnkiln.graph.frozen import frozen
from nnkiln.graph.limits import MAX_RANK, MAX_TENSOR_BYTES
from nnkiln.graph.sizes import whole
from nnkiln.ops import families
from nnkiln.ops.lazy_table import LazyTable
from nnkiln.ops.node import Constants, Node

Shapes: TypeAlias = Sequence[Shape | None]  # one per output; None where only the computation itself can tell
ShapeRule: TypeAlias = Callable[[Node], Shapes]
Reference: TypeAlias = Callable[..., Array | Sequence[Array]]
# The bytes of temporaries that a reference needs, where the sizes of its inputs and outputs do not bound them.
Workspace: TypeAlias = Callable[[Node], int]
_ReferenceT = TypeVar("_ReferenceT", bound=Reference)

MANY = 1 << 31  # an input count with no upper limit


def _no_workspace(node: Node) -> int:
    return 0


@frozen
class Definition:
    name: str
    shapes: ShapeRule
    reference: Reference  # takes the node, then each input's array; None for one that is left out
    types: tuple[DType, ...]  # that input `typed_input` may have; empty if the rule decides
    inputs: tuple[int, int] = (1, 1)  # the fewest and the most
    typed_input: int = 0
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of every option that the operator reads
    pure: bool = True  # the outputs follow from the inputs and nothing else changes, so it may be folded or dropped
    note: str = ""  # for the table of operators: weight types, limits
    is_python: bool = False  # a user's function
    workspace: Workspace = _no_workspace
    # The greatest shape of each output, where data decides how many rows some have. Those all have as many.
    bounds: Callable[[Node], Sequence[Shape]] | None = None


_DEFINITIONS: LazyTable[Definition] = LazyTable(families)


def redefine(definition: Definition) -> None:
    """Register `definition`, over nnkiln's own if there is one."""
    _DEFINITIONS.read_until(definition.name)
    _DEFINITIONS.registered[definition.name] = definition


def define(
    name: str,
    shapes: ShapeRule,
    *,
    types: Sequence[DType],
    inputs: int | tuple[int, int] = 1,
    typed_input: int = 0,
    defaults: Mapping[str, Any] | None = None,
    pure: bool = True,
    note: str = "",
    workspace: Workspace = _no_workspace,
    bounds: Callable[[Node], Sequence[Shape]] | None = None,
) -> Callable[[_ReferenceT], _ReferenceT]:
    """Register the decorated function as the reference of the operator `name`."""

    def register(reference: _ReferenceT) -> _ReferenceT:
        counts = (inputs, inputs) if isinstance(inputs, int) else inputs
        _DEFINITIONS.registered[name] = Definition(
            name,
            shapes,
            reference,
            tuple(types),
            counts,
            typed_input,
            defaults or {},
            pure,
            note,
            False,
            workspace,
            bounds,
        )
        return reference

    return register


def definitions() -> Mapping[str, Definition]:
    """Every operator by name."""
    return _DEFINITIONS


def definition_of(name: str) -> Definition:
    if name not in definitions():
        raise UnsupportedError(f"nnkiln has no operator {name!r}")
    return _DEFINITIONS[name]


def bind(
    operator: Operator,
    index: int,
    tensors: Sequence[Tensor] | Mapping[int, Tensor],
    subgraphs: Sequence[Subgraph] = (),
    subgraph: int = 0,
) -> Node:
    """The node of `operator` over `tensors`. Only the constants' elements are known."""
    inputs = tuple(None if number == OMITTED else tensors[number] for number in operator.inputs)
    return Node(
        operator,
        index,
        {**definition_of(operator.name).defaults, **operator.options},
        inputs,
        tuple(tensors[number] for number in operator.outputs),
        Constants(inputs),
        tuple(tensors[number] for number in operator.intermediates),
        subgraphs,
        subgraph,
    )


def output_shapes(node: Node) -> Shapes:
    """Check `node` and work out its outputs' shapes. Raises ValueNeeded if they depend on an unknown input."""
    definition = definition_of(node.name)
    fewest, most = definition.inputs
    if not fewest <= len(node.inputs) <= most:
        expected = f"{fewest}" if fewest == most else f"at least {fewest}" if most == MANY else f"{fewest} to {most}"
        node.reject(f"it has {len(node.inputs)} input(s) but takes {expected}")
    if definition.pure and not node.outputs:
        node.reject("it has no output")
    if definition.types:
        node.require_type(node.input(definition.typed_input), *definition.types)
    shapes = definition.shapes(node)
    node.require(len(shapes) == len(node.outputs), f"it has {len(node.outputs)} output(s) but gives {len(shapes)}")
    return [None if shape is None else bounded(node, t, shape) for t, shape in zip(node.outputs, shapes, strict=True)]


def bounded(node: Node, output: Tensor, shape: Shape) -> Shape:
    """`shape`, if a tensor like `output` may have it."""
    shape = tuple(map(whole, shape))
    if len(shape) > MAX_RANK or any(size < 0 for size in shape):
        node.reject(f"no tensor can have the shape {list(shape[: MAX_RANK + 1])}")
    if math.prod(filter(None, shape)) * output.dtype.numpy.itemsize > MAX_TENSOR_BYTES:
        node.reject(f"an output of shape {list(shape)} is past the limit of {MAX_TENSOR_BYTES >> 30} GiB")
    return shape


def with_output_shapes(node: Node, shapes: Shapes) -> Node:
    outputs = (t if shape is None else t.with_shape(shape) for t, shape in zip(node.outputs, shapes, strict=True))
    return replace(node, outputs=tuple(outputs))
