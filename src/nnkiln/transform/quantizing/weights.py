"""The stored form of weights, and biases that make up for it."""

from dataclasses import replace

import numpy as np

from nnkiln.graph import OMITTED, Array, DType, Quantization, Tensor
from nnkiln.graph.frozen import frozen
from nnkiln.ops.weighted import Weights
from nnkiln.transform.quantizing import rounding
from nnkiln.transform.quantizing.editing import retyped
from nnkiln.transform.quantizing.kinds import Precision
from nnkiln.transform.quantizing.layers import Layer
from nnkiln.transform.quantizing.ranges import snapped
from nnkiln.transform.quantizing.study import Study

BLOCK = 32
_FEWEST = 256  # weights that are worth their scales, where activations stay float
_TABLES = ("EMBEDDING_LOOKUP", "GATHER", "BATCH_MATMUL", "CONV_3D", "CONV_3D_TRANSPOSE", "SVDF", "GRU")


def stored_positions(study: Study, index: int, precision: Precision) -> list[int]:
    """The inputs that an operator which computes in floats would keep in fewer bits."""
    op, tensors = study.graph.operators[index], study.graph.tensors
    if index in study.layers and precision != "float16":
        return [1] if study.layers[index].weights.size >= _FEWEST else []
    is_half = precision == "float16"
    if not (index in study.layers or op.name in _TABLES or op.name.endswith(("LSTM", "RNN"))):
        return []

    def suits(tensor: Tensor) -> bool:
        if tensor.dtype is not DType.FLOAT32 or tensor.is_variable or tensor.rank < 2 or tensor.sparsity:
            return False
        if (value := tensor.value) is None or tensor.size < (BLOCK if is_half else _FEWEST):
            return False
        return bool(max(-value.min(), value.max()) <= (DType.FLOAT16 if is_half else DType.FLOAT32).finite_limits[1])

    return [at for at, number in enumerate(op.inputs) if number != OMITTED and suits(tensors[number])]


@frozen(eq=False)
class Rounded:
    weights: Tensor
    bias: Array  # real
    noise: float  # the power that the rounding adds to an output, where samples tell


def real(tensor: Tensor) -> Array:
    assert tensor.value is not None
    return Weights(tensor, tensor.quantization.axis if tensor.quantization else 0).dequantized(tensor.value)


def rounded_layer(
    layer: Layer, like: Tensor, precision: Precision, patches: Array | None, guide: Array | None, x: Tensor | None
) -> Rounded:
    """`x` is the form of its input, if that is quantised. `guide` has the patches of all layers with these weights.

    Each output channel has one scale: LiteRT's reference kernels take no blocks.
    """
    weights = layer.matrices.reshape(layer.groups, -1, layer.depth * layer.taps)
    inputs = None if guide is None else layer.columns(guide)
    dtype = DType.INT4 if precision == "int4" else DType.INT8
    powers = None if inputs is None or dtype is DType.INT8 else np.square(inputs).mean(1, keepdims=True)
    scales = rounding.scales_for(weights, dtype, None if powers is None else powers + powers.mean() / 10)
    if x:  # a dead channel's weights may be so small that its bias would overflow
        room = np.float32(x.scale * 2.0 ** (22 + x.dtype.bits))
        scales = np.maximum(scales, np.abs(layer.bias).reshape(scales.shape) / room)
    codes = rounding.compensated(weights, scales, dtype, inputs, layer.taps)
    quantization = Quantization.of(scales, 0, layer.axis)
    tensor = retyped(like, dtype, quantization).with_value(layer.arranged(codes))
    if patches is None:
        return Rounded(tensor, layer.bias, 0)
    inputs = inputs if inputs is not None and guide is patches else layer.columns(patches)
    return Rounded(
        tensor, layer.bias + drift(weights, codes * scales, inputs, x), _noise(weights - codes * scales, inputs)
    )


def drift(exact: Array, rounded: Array, inputs: Array, x: Tensor | None) -> Array:
    """How far the mean of each output falls short, through the rounding of weights and of inputs."""
    lost = inputs - snapped(inputs, x.dtype, x.quantization) if x and x.quantization else np.zeros_like(inputs)
    average = np.full(inputs.shape[1], 1 / inputs.shape[1], np.float32)
    mean, shift = (average @ inputs)[..., None], (average @ lost)[..., None]
    return np.asarray(((exact - rounded) @ mean + rounded @ shift).reshape(-1), np.float32)


def _noise(errors: Array, inputs: Array) -> float:
    return float(np.var(inputs[:, :: -(-inputs.shape[1] // 32)] @ errors.swapaxes(1, 2), axis=1).mean())


def rounded_table(tensor: Tensor, axis: int, dtype: DType, in_blocks: bool = False) -> Tensor:
    """To the nearest codes, with a scale for each index along `axis` or for each block."""
    assert tensor.value is not None
    turned = tensor.value.swapaxes(0, axis)
    runs = turned.reshape(-1, BLOCK) if in_blocks else turned.reshape(len(turned), -1)
    parts = np.array_split(runs, min(-(-runs.size >> 18), len(runs)))  # each stays in the cache
    scales = [rounding.scales_for(part, dtype) for part in parts]
    scales = list(map(_in_half_precision, scales)) if in_blocks else scales
    codes = np.concatenate([rounding.nearest(*pair, dtype).astype(np.int8) for pair in zip(parts, scales, strict=True)])
    quantization = Quantization.of(np.concatenate(scales), 0, axis, BLOCK * in_blocks)
    return retyped(tensor, dtype, quantization).with_value(codes.reshape(turned.shape).swapaxes(0, axis))


def halved(tensor: Tensor) -> Tensor:
    assert tensor.value is not None
    return replace(tensor, dtype=DType.FLOAT16, quantization=None).with_value(tensor.value)


def _in_half_precision(scales: Array) -> Array:
    """As a file holds the scales of blocks. XNNPACK refuses subnormal ones."""
    half = np.finfo(np.float16)
    return np.asarray(np.clip(scales, half.tiny, half.max).astype(np.float16), np.float32)
