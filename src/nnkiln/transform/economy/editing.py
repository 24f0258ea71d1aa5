"""Makes nodes that take the place of others. Each still answers to the model's operators, in errors and profiles."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from nnkiln import ops
from nnkiln.graph import OMITTED, Array, DType, Operator, Tensor
from nnkiln.graph.frozen import frozen
from nnkiln.ops import Node
from nnkiln.ops.node import Constants

Port: TypeAlias = tuple[int, Tensor | None]  # a tensor with its number

_FIRST_NEW_NUMBER = 1 << 32  # past any tensor of a model


@frozen(eq=False)
class StandIn(Node):
    stands_for: tuple[tuple[int, str], ...] = ()  # the index and the name of each operator whose work it does


def operators_of(node: Node) -> tuple[tuple[int, str], ...]:
    return node.stands_for if isinstance(node, StandIn) else ((node.index, node.name),)


def inputs_of(node: Node) -> list[Port]:
    return list(zip(node.operator.inputs, node.inputs, strict=True))


def output_of(node: Node) -> tuple[int, Tensor]:
    return node.operator.outputs[0], node.output


def stand_in(
    originals: Sequence[Node],
    name: str,
    inputs: Sequence[Port],
    outputs: Sequence[tuple[int, Tensor]],
    options: Mapping[str, Any],
) -> Node:
    """Nothing is checked, and the outputs have the shapes that they are given."""
    first, tensors = originals[0], tuple(tensor for _, tensor in inputs)
    return StandIn(
        Operator(name, tuple(number for number, _ in inputs), tuple(number for number, _ in outputs), options),
        first.index,
        {**ops.definition_of(name).defaults, **options},
        tensors,
        tuple(tensor for _, tensor in outputs),
        Constants(tensors),
        subgraphs=first.subgraphs,
        subgraph=first.subgraph,
        stands_for=tuple(dict.fromkeys(each for node in originals for each in operators_of(node))),
    )


def with_ports(node: Node, inputs: Sequence[Port], output: tuple[int, Tensor], **options: Any) -> Node:
    return stand_in([node], node.name, inputs, [output], {**node.options, **options})


class Editor:
    def __init__(self, wanted: Collection[int]) -> None:
        self.wanted = frozenset(wanted)
        self._numbers = count(_FIRST_NEW_NUMBER)

    def new(self, tensor: Tensor) -> tuple[int, Tensor]:
        return next(self._numbers), tensor

    def integers(self, values: Sequence[Any]) -> Port:
        return self.new(Tensor("", DType.INT32, ()).with_value(np.array(values, np.int32)))

    def part(self, tensor: Tensor | None, masks: Mapping[int, Array]) -> Port:
        """Of a constant, the indices that a mask for each of some axes has."""
        if tensor is None or (value := tensor.value) is None:
            return OMITTED, None
        quantization = tensor.quantization
        for axis, mask in masks.items():
            value = value.compress(mask, axis)
            if (
                quantization
                and tensor.dtype.is_integer
                and quantization.per_channel
                and quantization.axis == axis % tensor.rank
            ):
                scales, zero_points = quantization.scales[mask], quantization.zero_points[mask]
                quantization = replace(quantization, scales=scales, zero_points=zero_points)
        return self.new(replace(tensor, quantization=quantization).with_value(value))

    def slicing(self, original: Node, source: Port, box: Sequence[range], output: tuple[int, Tensor]) -> Node:
        """The `output` has the elements in `box`, in any shape. An axis past the last range is taken whole."""
        vectors = ([getattr(each, field) for each in box] for field in ("start", "stop", "step"))
        return stand_in([original], "STRIDED_SLICE", [source, *map(self.integers, vectors)], [output], {})
