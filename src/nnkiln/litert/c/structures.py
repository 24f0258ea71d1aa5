"""The structures of `library.c`. ctypes keeps alive what is assigned to a pointer field, but for a plain address."""

from collections.abc import Sequence
from ctypes import POINTER, Structure, c_bool, c_char_p, c_float, c_int32, c_size_t, c_void_p, pointer
from typing import Any

from nnkiln.graph import Array, DType, Shape, Tensor

LAYOUT = 1  # counts the changes to this file, after which a library that was built before must be refused

_TYPES = (
    "FLOAT32 INT32 UINT8 INT64 STRING BOOL INT16 COMPLEX64 INT8 FLOAT16 FLOAT64 COMPLEX128 UINT64 RESOURCE VARIANT "
    "UINT32 UINT16 INT4 BFLOAT16"
)
_TYPE_CODES = {DType[name]: code for code, name in enumerate(_TYPES.split(), 1)}
_READ_ONLY, _IN_ARENA = 1, 2
_Sizes = POINTER(c_int32)  # their number, and then they


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class _Affine(Structure):
    _fields_ = _fields(scales=POINTER(c_float), zero_points=_Sizes, axis=c_int32)


class _Quantization(Structure):
    _fields_ = _fields(is_affine=c_int32, params=POINTER(_Affine))


class CTensor(Structure):
    """TensorFlow's TfLiteTensor."""

    _fields_ = _fields(
        type=c_int32,
        data=c_void_p,
        dims=_Sizes,
        scale=c_float,
        zero_point=c_int32,
        allocation_type=c_int32,
        bytes=c_size_t,
        allocation=c_void_p,
        name=c_char_p,
        delegate=c_void_p,
        buffer_handle=c_int32,
        data_is_stale=c_bool,
        is_variable=c_bool,
        quantization=_Quantization,
        sparsity=c_void_p,
        dims_signature=_Sizes,
    )

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(_TYPE_CODES.get(tensor.dtype, 0), buffer_handle=-1, is_variable=tensor.is_variable)
        self.name, self.allocation_type = text(tensor.name), _IN_ARENA if tensor.data is None else _READ_ONLY
        self.dims_signature = _counted(tensor.shape_signature or ())
        self._tensor = tensor
        self._shape: Shape | None = None
        if quantization := tensor.quantization:
            scales = array_of(c_float, [0, *quantization.scales])
            c_int32.from_buffer(scales).value = len(quantization.scales)
            affine = _Affine(scales, _counted(list(map(int, quantization.zero_points))), quantization.axis)
            self.quantization = _Quantization(1, pointer(affine))
            if not quantization.per_channel:
                self.scale, self.zero_point = tensor.scale, tensor.zero_point

    def show(self, shape: Shape, array: Array | None) -> None:
        """`array` is None while it has no memory."""
        if shape != self._shape:
            self._shape, self.dims, self.bytes = shape, _counted(shape), self._tensor.with_shape(shape).nbytes
        self._array = array if array is not None and has_c_form(self._tensor) else None
        self.data = None if self._array is None else self._array.ctypes.data


class Copy(Structure):
    _fields_ = _fields(target=c_void_p, source=c_void_p, bytes=c_size_t)


class CSubgraph(Structure):
    _fields_ = _fields(self=c_void_p, run=c_void_p, context=c_void_p, copies=POINTER(Copy))


class Ends(Structure):
    _fields_ = _fields(count=c_int32, indices=POINTER(c_int32), names=POINTER(c_char_p), tensors=POINTER(c_void_p))


class CRunner(Structure):
    _fields_ = _fields(key=c_char_p, interpreter=c_void_p, subgraph=c_void_p, inputs=Ends, outputs=Ends)


class CInterpreter(Structure):
    _fields_ = _fields(
        self=c_void_p,
        main=CRunner,
        signature_count=c_int32,
        signatures=POINTER(CRunner),
        reporter=c_void_p * 2,
        is_cancellable=c_int32,
        is_cancelled=c_int32,
    )


class CModel(Structure):
    _fields_ = _fields(self=c_void_p, reporter=c_void_p * 2)


def has_c_form(tensor: Tensor) -> bool:
    """Whether its array holds the bytes that C expects. Strings and the narrow types are decoded."""
    return tensor.dtype.bits == 8 * tensor.dtype.numpy.itemsize and not tensor.sparsity


def array_of(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def text(name: str) -> bytes:
    return name.encode("utf-8", "replace")


def _counted(numbers: Sequence[int]) -> Any:
    return array_of(c_int32, [len(numbers), *numbers])
