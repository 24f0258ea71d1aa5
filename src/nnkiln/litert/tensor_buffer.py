"""LiteRT's `TensorBuffer`: host memory that a `CompiledModel` reads and writes in place."""

from typing import Any

import numpy as np

from nnkiln.graph import Array, ExecutionError, InputError
from nnkiln.runtime.arguments import is_dense, shared_array


class TensorBuffer:
    def __init__(self, capsule: Array, environment: object = None) -> None:
        """Programs get one from `create_from_host_memory`, or from a model."""
        self._array: Array | None = capsule

    @classmethod
    def create_from_host_memory(cls, data_array: Any) -> "TensorBuffer":
        """The buffer is the memory of that NumPy or DLPack array, wherever it lies."""
        array = _numbers(data_array)
        if not is_dense(array):
            raise InputError("data_array must be C-contiguous for zero-copy host-memory binding")
        return cls(array.reshape(-1))

    def write(self, data_array: Any) -> None:
        """Copy an array's bytes to the start of the buffer."""
        source, target = _numbers(data_array), self._memory()
        if source.nbytes > target.nbytes:
            raise ExecutionError(f"source buffer is larger than the tensor buffer: {source.nbytes} > {target.nbytes}")
        if not target.flags.writeable:
            raise ExecutionError("the tensor buffer lies in read-only memory")
        if source.shape == target.shape and source.dtype == target.dtype:
            target[...] = source
        else:
            target.reshape(-1).view(np.uint8)[: source.nbytes] = source.ravel().view(np.uint8)

    def read(self, num_elements: int, output_dtype: Any) -> Array:
        """A copy of the first bytes, as elements of that type."""
        try:
            dtype = np.dtype(output_dtype)
        except TypeError:
            raise InputError(f"Unsupported dtype: {output_dtype}") from None
        _check_type(dtype)
        source, nbytes = self._memory(), num_elements * dtype.itemsize
        if num_elements < 0:
            raise InputError("negative dimensions are not allowed")
        if nbytes > source.nbytes:
            raise ExecutionError(f"destination buffer is larger than the tensor buffer: {nbytes} > {source.nbytes}")
        return np.frombuffer(source, dtype, num_elements).copy()

    def get_tensor_details(self) -> dict[str, Any]:
        array = self._memory()
        return {"dtype": array.dtype.name, "shape": list(array.shape)}

    def destroy(self) -> None:
        self._array = None

    @property
    def capsule(self) -> Array:
        """The memory, as an array."""
        if self._array is None:
            raise InputError("TensorBuffer has been destroyed")
        return self._array

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.capsule.__dlpack_device__()

    def _memory(self) -> Array:
        if self._array is None:
            raise ExecutionError("TensorBuffer has been destroyed")
        return self._array


def _numbers(value: Any) -> Array:
    array = value if type(value) is np.ndarray else shared_array(value)
    if not isinstance(array, np.ndarray):
        raise InputError("data_array must be a NumPy array, or another that has `__dlpack__`")
    _check_type(array.dtype)
    return array


def _check_type(dtype: np.dtype[Any]) -> None:
    if dtype.hasobject or dtype.kind in "SUMm" or not dtype.isnative:
        raise InputError(f"Unsupported dtype: {dtype}")
