"""LiteRT's view of one subgraph: numbered tensors that are resized, allocated, filled, and then invoked on.

LiteRT raises ValueError for a bad argument and RuntimeError for a failed step. InputError and ExecutionError are those.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnkiln.graph import Array, DType, Error, ExecutionError, InputError, Shape, Subgraph, Tensor, memory
from nnkiln.litert.details import Details, tensor_details
from nnkiln.runtime.arguments import convert
from nnkiln.runtime.direct import Direct
from nnkiln.runtime.engine import Engine

_MOST_REMEMBERED = 64  # sets of input sizes


def _blank(tensor: Tensor, shape: Shape) -> Array:
    memory.require(math.prod(shape) * tensor.dtype.numpy.itemsize, lambda: f"tensor {tensor.with_shape(shape)}")
    return np.full(shape, b"", object) if tensor.dtype is DType.STRING else np.zeros(shape, tensor.dtype.numpy)


class _Prepared(NamedTuple):
    """What the engine has made of some input sizes."""

    tensors: Sequence[Tensor]
    ends: dict[int, Shape]  # of the inputs and outputs
    is_fixed: bool  # the outputs have those shapes, and an array each
    direct: Direct


class Tensors:
    def __init__(self, subgraph: Subgraph, make_engine: Callable[[], Engine]) -> None:
        self._subgraph = subgraph
        self._make_engine = make_engine
        self._engine: Engine | None = None
        self._planned: Sequence[Tensor] = subgraph.tensors
        self._shapes = {n: subgraph.tensors[n].shape for n in (*subgraph.inputs, *subgraph.outputs)}  # over those
        self._prepared: dict[tuple[Shape, ...], _Prepared] = {}
        self._arrays: dict[int, Array] = {}
        self._is_allocated = False
        self._inputs: tuple[Array, ...] = ()
        self._outputs: list[Array] | None = None  # that the engine can write straight to
        self._variables = [number for number, tensor in enumerate(subgraph.tensors) if tensor.is_variable]

    def __len__(self) -> int:
        return len(self._subgraph.tensors)

    def details(self, index: int) -> Details:
        return tensor_details(self._tensor(index), index, self._shape(index))

    def resize(self, index: int, size: Any, strict: bool) -> None:
        tensor, sizes = self._tensor(index), np.array(size, np.int32)
        if sizes.ndim != 1:
            raise InputError(f"Shape should be 1D instead of {sizes.ndim}.")
        shape = tuple(sizes.tolist())
        if min(shape, default=0) < 0:
            raise InputError(f"Cannot resize tensor {index} to {list(shape)}: a size is negative.")
        allowed = tensor.shape_signature or self._shape(index)
        if strict and (
            len(shape) != len(allowed) or any(a not in (-1, s) for a, s in zip(allowed, shape, strict=True))
        ):
            raise ExecutionError(f"Cannot resize tensor {index} to {list(shape)}: its signature is {list(allowed)}.")
        if shape == self._shape(index):
            return
        if tensor.data is not None:
            raise ExecutionError(f"Cannot resize tensor {index}: it is a constant.")
        self._shapes[index], self._is_allocated = shape, False

    def allocate(self) -> None:
        if self._is_allocated:
            return
        subgraph, arrays = self._subgraph, self._arrays
        shapes = tuple([self._shapes[number] for number in subgraph.inputs])
        prepared = self._prepared.get(shapes) or self._prepare(shapes)
        assert self._engine is not None
        self._planned, self._shapes, self._engine.direct = prepared.tensors, dict(prepared.ends), prepared.direct
        for number, shape in prepared.ends.items():
            if number not in arrays or arrays[number].shape != shape:
                arrays[number] = _blank(subgraph.tensors[number], shape)
        self._inputs = tuple([arrays[number] for number in subgraph.inputs])
        self._outputs = [arrays[number] for number in subgraph.outputs] if prepared.is_fixed else None
        self._is_allocated = True
        self.reset_variables()

    def _prepare(self, shapes: tuple[Shape, ...]) -> _Prepared:
        subgraph = self._subgraph
        try:
            engine = self._engine = self._engine or self._make_engine()
            stage = engine.prepare(shapes)
        except Error as error:
            raise ExecutionError(str(error)) from error
        if stage is None:
            return _Prepared(
                self._planned, {n: self._shapes[n] for n in (*subgraph.inputs, *subgraph.outputs)}, False, engine.direct
            )
        tensors, counted = stage.walk.tensors, stage.pause.counted if stage.pause else ()
        ends = {
            n: (subgraph.tensors if n in counted else tensors)[n].shape for n in (*subgraph.inputs, *subgraph.outputs)
        }
        is_fixed = stage.unresolved is None and len({*subgraph.outputs}) == len(subgraph.outputs)
        if len(self._prepared) >= _MOST_REMEMBERED:
            self._prepared.clear()
        prepared = _Prepared(tensors, ends, is_fixed, engine.direct)
        if engine.turns is None:  # or the state may change the shapes
            self._prepared[shapes] = prepared
        return prepared

    def invoke(self) -> None:
        engine, arrays = self._engine, self._arrays
        if engine is None or not self._is_allocated:
            raise ExecutionError("Invoke called on model that is not ready. Call allocate_tensors() first.")
        try:
            results = engine.direct(self._inputs, self._outputs)
            if results is not None and self._outputs is not None:
                return
            results = results or engine.run(self._inputs)
        except ExecutionError:
            raise
        except Error as error:
            raise ExecutionError(str(error)) from error
        for number, result in zip(self._subgraph.outputs, results):  # noqa: B905 (`strict` takes a tenth of a small run)
            if arrays[number].shape == result.shape:
                arrays[number][...] = result
            else:
                arrays[number], self._shapes[number], self._outputs = result, result.shape, None

    def reset_variables(self) -> None:
        """Variable tensors only: LiteRT leaves resource variables as they are."""
        if self._engine is not None and self._variables:
            self._engine.state.forget([(self._engine.index, number) for number in self._variables])

    def array(self, index: int) -> Array:
        """The tensor's own storage."""
        array = self._arrays.get(index)
        if array is not None and self._is_allocated and not self._variables:
            return array
        tensor = self._tensor(index)
        if tensor.is_variable and self._engine is not None and index not in self._subgraph.inputs:
            return self._engine.state.array((self._engine.index, index), tensor)
        if array is not None and array.shape == self._shapes[index]:
            return array
        if tensor.value is not None:
            return tensor.value
        if not self._is_allocated:
            raise InputError(f"Tensor {index} {tensor.name!r} is unallocated. Call allocate_tensors() first.")
        raise InputError(
            f"Tensor {index} {tensor.name!r} is an intermediate result, which is not kept. "
            "Make the interpreter with experimental_preserve_all_tensors=True."
        )

    def get(self, index: int) -> Any:
        """A copy of the tensor; a NumPy scalar if it has no axis."""
        array = self.array(index)
        return array.copy() if array.ndim else array[()]

    def set(self, index: int, value: Any) -> None:
        target = self.array(index)
        if type(value) is not np.ndarray or value.dtype != target.dtype or target.dtype.hasobject:
            value = self._converted(index, value)
        if value.shape != target.shape:
            raise InputError(
                f"Cannot set tensor: Dimension mismatch. Got {list(value.shape)} but expected {list(target.shape)} "
                f"for input {index}, name: {self._tensor(index).name}"
            )
        try:
            target[...] = value
        except ValueError:
            raise InputError(f"Cannot set tensor {index}: it is a constant.") from None

    def _converted(self, index: int, value: Any) -> Array:
        tensor = self._tensor(index)
        try:
            array = convert(value, tensor.dtype.numpy) if tensor.dtype is DType.STRING else np.asarray(value)
        except (TypeError, ValueError) as error:
            raise InputError(f"Cannot set tensor {index}, name: {tensor.name}: {error}") from None
        if array.dtype != tensor.dtype.numpy:
            raise InputError(
                f"Cannot set tensor: Got value of type {array.dtype.name.upper()} but expected type "
                f"{tensor.dtype.name} for input {index}, name: {tensor.name}"
            )
        return array

    def _shape(self, index: int) -> Shape:
        return self._shapes[index] if index in self._shapes else self._planned[index].shape

    def _tensor(self, index: int) -> Tensor:
        if not 0 <= index < len(self._subgraph.tensors):
            raise InputError(f"Invalid tensor index {index} exceeds max tensor index {len(self) - 1}")
        return self._subgraph.tensors[index]
