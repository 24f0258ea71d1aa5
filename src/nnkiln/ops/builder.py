"""Builds a subgraph one operator at a time, with output shapes from the operators' own rules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnkiln.graph import OMITTED, DType, ModelError, Operator, Quantization, Subgraph, Tensor
from nnkiln.ops.node import ValueNeeded
from nnkiln.ops.registry import bind, output_shapes


class GraphBuilder:
    """Tensors are named by their indices, which the methods return."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.tensors: list[Tensor] = []
        self.operators: list[Operator] = []
        self.inputs: list[int] = []
        self._unsettled: set[int] = set()  # tensors whose shapes are placeholders, since only a run can tell

    def add(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def input(self, tensor: Tensor) -> int:
        self.inputs.append(self.add(tensor))
        return self.inputs[-1]

    def constant(self, value: ArrayLike, dtype: DType | None = None, quantization: Quantization | None = None) -> int:
        array = np.asarray(value, dtype.numpy if dtype else None)
        tensor = Tensor(f"constant_{len(self.tensors)}", dtype or DType.of(array.dtype), (), quantization)
        return self.add(tensor.with_value(array))

    def append(self, operator: Operator) -> None:
        """Add `operator`, check it, and give its outputs their shapes where those can be known."""
        node = bind(operator, len(self.operators), self.tensors)
        self.operators.append(operator)
        is_settled = self._unsettled.isdisjoint(operator.inputs)
        try:
            shapes = output_shapes(node)
        except (ValueNeeded, ModelError) as error:
            if isinstance(error, ModelError) and is_settled:
                raise
            shapes = [None] * len(operator.outputs)
        for number, shape in zip(operator.outputs, shapes, strict=True):
            tensor = self.tensors[number] if shape is None else self.tensors[number].with_shape(shape)
            if shape is None or not is_settled:
                self._unsettled.add(number)
                tensor = replace(tensor, shape_signature=(-1,) * tensor.rank or None)
            self.tensors[number] = tensor

    def apply_many(
        self, name: str, /, inputs: Sequence[int | None], like: Sequence[Tensor], **options: Any
    ) -> list[int]:
        """Add an operator whose outputs have the types and quantisation of the tensors `like`."""
        outputs = [
            self.add(Tensor(f"{name.lower()}_{len(self.tensors)}", tensor.dtype, tensor.shape, tensor.quantization))
            for tensor in like
        ]
        numbers = tuple(OMITTED if number is None else number for number in inputs)
        self.append(Operator(name, numbers, tuple(outputs), options))
        return outputs

    def apply(self, name: str, first: int, *others: int | None, like: Tensor | None = None, **options: Any) -> int:
        """Add an operator with one output, which is like the first input unless `like` is given."""
        return self.apply_many(name, [first, *others], [like or self.tensors[first]], **options)[0]

    def finish(self, *outputs: int) -> Subgraph:
        return Subgraph(tuple(self.tensors), tuple(self.operators), tuple(self.inputs), outputs, self.name)
