"""Tensors, small models and random data for them, each in one expression."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from flatbuffers import flexbuffers

from nnkiln.graph import OMITTED, Array, DType, Error, Model, Operator, Quantization, Tensor
from nnkiln.ops.builder import GraphBuilder


@dataclass(frozen=True, eq=False)
class Sampled(Tensor):
    """A tensor that says what data a test should give it."""

    span: tuple[float, float] | None = None
    sample: Array | None = None


def tensor(dtype, *shape, scale=None, zero_point=0, axis=0, block_size=0, span=None, name="", **fields):
    quantization = None if scale is None else Quantization.of(scale, zero_point, axis, block_size)
    return Sampled(name, dtype, shape, quantization, span=span, **fields)


f16, f32, f64 = (partial(tensor, dtype) for dtype in (DType.FLOAT16, DType.FLOAT32, DType.FLOAT64))
i8, i16, i32, i64 = (partial(tensor, dtype) for dtype in (DType.INT8, DType.INT16, DType.INT32, DType.INT64))
u8, u16, u32, u64 = (partial(tensor, dtype) for dtype in (DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64))
boolean, c64, string = (partial(tensor, dtype) for dtype in (DType.BOOL, DType.COMPLEX64, DType.STRING))


def _described(value, like):
    array = np.asarray(value, like.dtype.numpy if like else None)
    if like is None and not isinstance(value, np.ndarray | np.generic):
        array = array.astype({"i": np.int32, "f": np.float32, "c": np.complex64}.get(array.dtype.kind, array.dtype))
    like = like or tensor(DType.of(array.dtype))
    return like.with_shape(array.shape), array.astype(like.dtype.numpy)


def const(value, like=None):
    described, array = _described(value, like)
    return described.with_value(array)


def given(value, like=None):
    described, array = _described(value, like)
    return replace(described, sample=array)


def weights(like, seed=0):
    return like.with_value(random_array(like, np.random.default_rng(seed)))


def variable(like):
    return replace(like, is_variable=True)


def random_array(like, rng):
    """Floats in ±2, integers that are narrow or quantised to 16 bits over their whole range, and others in ±100."""
    dtype, shape, span = like.dtype, like.shape, getattr(like, "span", None)
    if getattr(like, "sample", None) is not None:
        return like.sample
    if dtype is DType.STRING:
        words = [rng.bytes(length).hex().encode() for length in rng.integers(1, 4, like.size)]
        return np.array(words, object).reshape(shape)
    if dtype is DType.BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.is_integer:
        whole_range = dtype.bits <= 8 or (dtype.bits == 16 and like.quantization is not None)
        least, greatest = span or (dtype.limits if whole_range else (max(dtype.limits[0], -100), 100))
        return np.asarray(rng.integers(least, greatest, shape, dtype.numpy, endpoint=True))
    real, imaginary = rng.uniform(*(span or (-2, 2)), (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.numpy.kind == "c" else real, dtype.numpy)


def random_inputs(model, rng):
    main = model.subgraphs[0]
    return [random_array(main.tensors[number], rng) for number in main.inputs]


def model_of(*subgraphs, **fields):
    return Model(subgraphs, **fields)


def single_op(name, inputs, outputs, /, *, intermediates=(), custom_options=b"", version=1, **options):
    """A model of one operator. Inputs that are neither constant nor variable become the model's."""
    builder = GraphBuilder()

    def add(role, position, item):
        if item is None:
            return OMITTED
        item = replace(item, name=item.name or f"{role}_{position}")
        is_fed = role == "input" and item.data is None and not item.is_variable
        return builder.input(item) if is_fed else builder.add(item)

    def add_all(role, items):
        return tuple(add(role, position, item) for position, item in enumerate(items))

    operator = Operator(
        name,
        add_all("input", inputs),
        add_all("output", [outputs] if isinstance(outputs, Tensor) else outputs),
        options,
        custom_options if isinstance(custom_options, bytes) else bytes(flexbuffers.Dumps(custom_options)),
        add_all("intermediate", intermediates),
        version,
    )
    try:
        builder.append(operator)
    except Error:
        builder.operators = [operator]  # `compile` will say the same, where a test can expect it
    return model_of(builder.finish(*operator.outputs))
