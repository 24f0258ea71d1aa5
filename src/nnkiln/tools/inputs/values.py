"""Between the numbers that people have and those that a tensor stores. Each change is described to the user."""

import numpy as np

from nnkiln.graph import Array, DType, InputError, Tensor
from nnkiln.tools.inputs.ports import Port
from nnkiln.tools.inputs.remarks import Remark
from nnkiln.tools.inputs.scaling import Scaling, is_quantized, range_needed

_SMALL_RANGE = 64  # an input that is quantised to less takes samples from −1 to 1, and one with more takes PCM


def real_values(array: Array, tensor: Tensor) -> Array:
    """What the stored elements `array` of `tensor` stand for."""
    if (quantization := tensor.quantization) is None or not is_quantized(tensor) or quantization.block_size:
        return array
    along = [-1 if quantization.per_channel and axis == quantization.axis else 1 for axis in range(array.ndim)]
    real: Array = (array - quantization.zero_points.reshape(along)) * quantization.scales.reshape(along)
    return np.asarray(real)


def from_pixels(pixels: Array, port: Port, scaling: Scaling | None, channel_axis: int) -> tuple[Array, list[str]]:
    """`pixels` from 0 to 255 as the input `port`: scaled as asked, or else as the model tells."""
    tensor, source = port.tensor, ""
    if scaling is not None:
        return _scaled(pixels, tensor, scaling, channel_axis)
    if not tensor.dtype.is_integer or is_quantized(tensor):  # otherwise the model scales the pixels itself
        if port.pixels is None:
            raise range_needed(tensor, pixels.shape[channel_axis])
        if not _fills_range(port.pixels, tensor):
            return _scaled(pixels, tensor, port.pixels, channel_axis)
        source = f" ({port.pixels.source})"
    if tensor.dtype is DType.INT8:
        return (pixels.astype(np.int16) - 128).astype(np.int8), [f"pixels less 128, to fill the int8 range{source}"]
    return _cast(pixels, tensor), [f"pixels kept at 0 to 255{source}"]


def takes_features(tensor: Tensor) -> bool:
    """Whether it is quantised for values that lie far to one side of 0, as a sound's samples do not."""
    if not is_quantized(tensor):
        return False
    least, greatest = tensor.dtype.limits
    return min(tensor.zero_point - least, greatest - tensor.zero_point) < (greatest - least) / 5


def from_samples(samples: Array, tensor: Tensor, scaling: Scaling | None) -> tuple[Array, list[str]]:
    """`samples` run from −1 to 1. An integer input takes them as PCM, unless it is quantised to a small range."""
    if scaling is not None:
        return _scaled(samples, tensor, scaling, -1)
    if tensor.dtype.is_float or (is_quantized(tensor) and tensor.scale * tensor.dtype.limits[1] < _SMALL_RANGE):
        stored, steps = _store(samples, tensor)
        return stored, ["scaled from -1 to 1", *steps]
    bits = 16 if is_quantized(tensor) else min(tensor.dtype.bits, 16)
    half = 1 << bits - 1
    offset = half if tensor.dtype.numpy.kind == "u" and not is_quantized(tensor) else 0
    stored, steps = _store(np.clip(np.rint(samples * half), -half, half - 1) + offset, tensor)
    if np.abs(samples).max() > 1:  # as floats may be
        steps.append(Remark("clipped to the range of PCM"))
    return stored, [f"as {bits}-bit PCM", *steps]


def from_array(array: Array, tensor: Tensor, scaling: Scaling | None, channel_axis: int) -> tuple[Array, list[str]]:
    """`array` in the type of `tensor`. Floats are real values; integers are stored ones, unless they are scaled."""
    if tensor.dtype is DType.STRING and array.dtype.kind in "SU":
        return (np.char.encode(array) if array.dtype.kind == "U" else array).astype(object), []
    wanted = tensor.dtype.numpy
    if array.dtype.kind not in ("biufc" if wanted.kind == "c" else "biuf") or wanted.hasobject:
        raise InputError(f"it holds {array.dtype}, which cannot become {tensor.dtype}")
    if scaling is not None:
        return _scaled(array, tensor, scaling, channel_axis)
    if array.dtype == wanted:
        return array, []
    if array.dtype.kind == "f" and is_quantized(tensor):
        return _store(array, tensor)
    return _cast(array, tensor), [f"converted from {array.dtype} to {tensor.dtype}"]


def _fills_range(scaling: Scaling, tensor: Tensor) -> bool:
    """Whether scaling and quantising cancel to within a step, so that doing both would only add rounding noise."""
    if tensor.dtype not in (DType.INT8, DType.UINT8):
        return False
    black_and_white = np.tile([[0], [255]], max(len(scaling.mean), len(scaling.std)))
    ends = scaling.apply(black_and_white, -1) / tensor.scale + tensor.zero_point
    return bool((np.abs(ends.T - tensor.dtype.limits) < 1.01).all())


def _scaled(values: Array, tensor: Tensor, scaling: Scaling, channel_axis: int) -> tuple[Array, list[str]]:
    stored, steps = _store(scaling.apply(values, channel_axis), tensor)
    return stored, [f"scaled as {scaling}", *steps]


def _store(real: Array, tensor: Tensor) -> tuple[Array, list[str]]:
    if tensor.quantization is None or not is_quantized(tensor):
        return _cast(real, tensor), []
    if tensor.quantization.per_channel or np.isnan(real).any():
        raise InputError(f"only numbers can be quantised, and only with one scale; give {tensor.dtype} values instead")
    least, greatest = tensor.dtype.limits
    with np.errstate(over="ignore"):
        stored = np.rint(real.astype(np.float64) / tensor.scale) + tensor.zero_point
    steps = [f"quantised to {tensor.dtype} (scale {tensor.scale:g}, zero point {tensor.zero_point})"]
    if clipped := np.count_nonzero((stored < least - 1) | (stored > greatest + 1)):  # one step is only rounding
        low, high = ((limit - tensor.zero_point) * tensor.scale for limit in (least, greatest))
        steps.append(
            Remark(f"{clipped} of {stored.size} values clipped to the input's range of {low:.4g} to {high:.4g}")
        )
    return np.asarray(np.clip(stored, least, greatest)).astype(tensor.dtype.numpy), steps


def _cast(array: Array, tensor: Tensor) -> Array:
    """`array` in the type of `tensor`, which may round a float but never wraps or truncates."""
    with np.errstate(all="ignore"):
        cast = np.asarray(array).astype(tensor.dtype.numpy)
    kept = np.isfinite(cast) == np.isfinite(array) if cast.dtype.kind in "fc" else cast == array
    if not kept.all():
        raise InputError(f"it has the value {np.asarray(array)[~kept].flat[0]}, which {tensor.dtype} cannot hold")
    return cast
