"""A model, ready to run."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nnkiln import ops
from nnkiln.formats import Source, load
from nnkiln.graph import OMITTED, Array, Model, Quantization, Shape


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    quantization: Quantization | None


class Network:
    def __init__(self, model: Model) -> None:
        main = self._main = model.subgraphs[0]
        self.inputs, self.outputs = (
            [TensorInfo(t.name, t.shape, t.dtype.numpy, t.quantization) for t in (main.tensors[n] for n in numbers)]
            for numbers in (main.inputs, main.outputs)
        )
        self._state = {
            n: np.full(t.shape, t.zero_point if t.dtype.numpy == np.int8 else 0, t.dtype.numpy)
            for n, t in enumerate(main.tensors)
            if t.is_variable
        }
        for index, operator in enumerate(main.operators[:1]):
            try:
                ops.output_shapes(ops.bind(operator, index, main.tensors))
            except ops.ValueNeeded:
                break

    def run(self, *inputs: Array) -> list[Array]:
        main = self._main
        values = {n: t.value for n, t in enumerate(main.tensors) if t.value is not None}
        values |= self._state | dict(zip(main.inputs, inputs, strict=True))
        for index, operator in enumerate(main.operators):
            tensors = [t.with_shape(values[n].shape) if n in values else t for n, t in enumerate(main.tensors)]
            arrays = [None if n == OMITTED else values[n] for n in operator.inputs]
            values.update(zip(operator.outputs, ops.evaluate(ops.bind(operator, index, tensors, arrays)), strict=True))
        return [values[n].copy() for n in main.outputs]


def compile(model: Model | Source, backend: str = "cpu", threads: int | None = None, strict: bool = False) -> Network:
    return Network(model if isinstance(model, Model) else load(model))
