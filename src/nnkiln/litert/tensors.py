"""LiteRT's view of one subgraph: numbered tensors that are resized, allocated, filled, and then invoked on.

LiteRT raises ValueError for a bad argument and RuntimeError for a failed step. InputError and ExecutionError are those.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnkiln.graph import Array, DType, Error, ExecutionError, InputError, Shape, Subgraph, Tensor, memory
from nnkiln.litert.details import Details, tensor_details
from nnkiln.runtime.arguments import convert
from nnkiln.runtime.engine import Engine


def _blank(tensor: Tensor, shape: Shape) -> Array:
    memory.require(tensor.with_shape(shape).nbytes, lambda: f"tensor {tensor.with_shape(shape)}")
    return np.full(shape, b"", object) if tensor.dtype is DType.STRING else np.zeros(shape, tensor.dtype.numpy)


class Tensors:
    def __init__(self, subgraph: Subgraph, make_engine: Callable[[], Engine]) -> None:
        self._subgraph = subgraph
        self._make_engine = make_engine
        self._engine: Engine | None = None
        self._shapes = [tensor.shape for tensor in subgraph.tensors]
        self._arrays: dict[int, Array] = {}
        self._is_allocated = False
        self._inputs: list[Array] = []
        self._outputs: list[Array] | None = None  # that the engine can write straight to

    def __len__(self) -> int:
        return len(self._shapes)

    def details(self, index: int) -> Details:
        return tensor_details(self._tensor(index), index, self._shapes[index])

    def resize(self, index: int, size: Any, strict: bool) -> None:
        tensor, sizes = self._tensor(index), np.array(size, np.int32)
        if sizes.ndim != 1:
            raise InputError(f"Shape should be 1D instead of {sizes.ndim}.")
        shape = tuple(sizes.tolist())
        if min(shape, default=0) < 0:
            raise InputError(f"Cannot resize tensor {index} to {list(shape)}: a size is negative.")
        allowed = tensor.shape_signature or self._shapes[index]
        if strict and (
            len(shape) != len(allowed) or any(a not in (-1, s) for a, s in zip(allowed, shape, strict=True))
        ):
            raise ExecutionError(f"Cannot resize tensor {index} to {list(shape)}: its signature is {list(allowed)}.")
        if shape == self._shapes[index]:
            return
        if tensor.data is not None:
            raise ExecutionError(f"Cannot resize tensor {index}: it is a constant.")
        self._shapes[index], self._is_allocated = shape, False

    def allocate(self) -> None:
        if self._is_allocated:
            return
        subgraph, shapes = self._subgraph, self._shapes
        try:
            self._engine = self._engine or self._make_engine()
            stage = self._engine.prepare([shapes[number] for number in subgraph.inputs])
        except Error as error:
            raise ExecutionError(str(error)) from error
        if stage is not None:
            shapes[:] = [tensor.shape for tensor in stage.walk.tensors]
        for number in (*subgraph.inputs, *subgraph.outputs):
            if number not in self._arrays or self._arrays[number].shape != shapes[number]:
                self._arrays[number] = _blank(subgraph.tensors[number], shapes[number])
        self._inputs = [self._arrays[number] for number in subgraph.inputs]
        is_fixed = stage is not None and stage.unresolved is None and len({*subgraph.outputs}) == len(subgraph.outputs)
        self._outputs = [self._arrays[number] for number in subgraph.outputs] if is_fixed else None
        self._is_allocated = True
        self.reset_variables()

    def invoke(self) -> None:
        if self._engine is None or not self._is_allocated:
            raise ExecutionError("Invoke called on model that is not ready. Call allocate_tensors() first.")
        if self._outputs is not None and self._engine.direct(tuple(self._inputs), self._outputs) is not None:
            return
        try:
            results = self._engine.run(self._inputs)
        except Error as error:
            raise ExecutionError(str(error)) from error
        for number, result in zip(self._subgraph.outputs, results, strict=True):
            if self._arrays[number].shape == result.shape:
                self._arrays[number][...] = result
            else:
                self._arrays[number], self._shapes[number], self._outputs = result, result.shape, None

    def reset_variables(self) -> None:
        """Variable tensors only: LiteRT leaves resource variables as they are."""
        if self._engine is not None:
            variables = (number for number, tensor in enumerate(self._subgraph.tensors) if tensor.is_variable)
            self._engine.state.forget([(self._engine.index, number) for number in variables])

    def array(self, index: int) -> Array:
        """The tensor's own storage."""
        tensor, array = self._tensor(index), self._arrays.get(index)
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

    def _tensor(self, index: int) -> Tensor:
        if not 0 <= index < len(self._shapes):
            raise InputError(f"Invalid tensor index {index} exceeds max tensor index {len(self) - 1}")
        return self._subgraph.tensors[index]
