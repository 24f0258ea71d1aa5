"""Between the numbers that people have and those that a tensor stores. Each change is described to the user."""

from dataclasses import dataclass

import numpy as np

from nnkiln.data.ports import Port
from nnkiln.graph import Array, DType, InputError, Tensor

_HALF_RANGE = 127.5


@dataclass(frozen=True)
class Scaling:
    """real = (given − mean) / std, with one pair of values or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    source: str

    def apply(self, values: Array, channel_axis: int) -> Array:
        channels = values.shape[channel_axis] if values.ndim else 1
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise InputError(f"{self} needs one value each, or one for each of the {channels} channel(s)")
        if not (np.isfinite(self.mean + self.std).all() and all(self.std)):
            raise InputError(f"{self} needs finite values, and no std of 0")
        along = (-1,) + (1,) * (-channel_axis - 1) if values.ndim else ()
        scaled: Array = (values - np.reshape(self.mean, along)) / np.reshape(self.std, along)
        return scaled

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return f"(x - {mean}) / {std} ({self.source})"


def real_values(array: Array, tensor: Tensor) -> Array:
    """What the stored elements `array` of `tensor` stand for."""
    if (quantization := tensor.quantization) is None or not _is_quantized(tensor) or quantization.block_size:
        return array
    along = [-1 if quantization.per_channel and axis == quantization.axis else 1 for axis in range(array.ndim)]
    real: Array = (array - quantization.zero_points.reshape(along)) * quantization.scales.reshape(along)
    return np.asarray(real)


def from_pixels(pixels: Array, port: Port, scaling: Scaling | None, channel_axis: int) -> tuple[Array, list[str]]:
    """`pixels` from 0 to 255 as the input `port`: scaled as asked, else as its metadata or its type suggests."""
    tensor, metadata = port.tensor, port.metadata
    integral = tensor.dtype.is_integer and not _is_quantized(tensor)  # the model then scales the pixels itself
    source = ""
    if scaling is None and metadata.mean and metadata.std and not integral:
        scaling = Scaling(metadata.mean, metadata.std, "from the model's metadata")
        if _fills_range(scaling, tensor):
            scaling, source = None, ", as the model's metadata implies"
    if scaling is None:
        # A quantised input's range is that of the pictures it was calibrated on, so pixels fill that range.
        if tensor.dtype is DType.INT8:
            return (pixels.astype(np.int16) - 128).astype(np.int8), [f"pixels less 128, to fill the int8 range{source}"]
        if tensor.dtype is DType.UINT8:
            return pixels, [f"pixels kept at 0 to 255{source}"]
        if integral or (_is_quantized(tensor) and tensor.scale * tensor.dtype.limits[1] > _HALF_RANGE):
            stored, steps = _store(pixels, tensor)
            return stored, ["pixels kept at 0 to 255", *steps]
        scaling = Scaling((_HALF_RANGE,), (_HALF_RANGE,), "a guess, as the model does not say; see --mean and --std")
    return _scaled(pixels, tensor, scaling, channel_axis)


def from_samples(samples: Array, tensor: Tensor, scaling: Scaling | None) -> tuple[Array, list[str]]:
    """`samples` run from −1 to 1. An integer input takes them as PCM, unless it is quantised to a small range."""
    if scaling is not None:
        return _scaled(samples, tensor, scaling, -1)
    if tensor.dtype.is_float or (_is_quantized(tensor) and tensor.scale * tensor.dtype.limits[1] < _HALF_RANGE / 2):
        stored, steps = _store(samples, tensor)
        return stored, ["scaled from -1 to 1", *steps]
    bits = 16 if _is_quantized(tensor) else min(tensor.dtype.bits, 16)
    half = 1 << bits - 1
    offset = half if tensor.dtype.numpy.kind == "u" and not _is_quantized(tensor) else 0
    stored, steps = _store(np.clip(np.rint(samples * half), -half, half - 1) + offset, tensor)
    return stored, [f"as {bits}-bit PCM", *steps]


def from_array(array: Array, tensor: Tensor, scaling: Scaling | None, channel_axis: int) -> tuple[Array, list[str]]:
    """`array` in the type of `tensor`. Floats are real values; integers are stored ones, unless they are scaled."""
    if tensor.dtype is DType.STRING and array.dtype.kind in "SU":
        return (np.strings.encode(array) if array.dtype.kind == "U" else array).astype(object), []
    wanted = tensor.dtype.numpy
    if array.dtype.kind not in ("biufc" if wanted.kind == "c" else "biuf") or wanted.hasobject:
        raise InputError(f"it holds {array.dtype}, which cannot become {tensor.dtype}")
    if scaling is not None:
        return _scaled(array, tensor, scaling, channel_axis)
    if array.dtype == wanted:
        return array, []
    if array.dtype.kind == "f" and _is_quantized(tensor):
        return _store(array, tensor)
    return _cast(array, tensor), [f"converted from {array.dtype} to {tensor.dtype}"]


def _is_quantized(tensor: Tensor) -> bool:
    return tensor.dtype.is_integer and 0 < tensor.scale < float("inf")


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
    if tensor.quantization is None or not _is_quantized(tensor):
        return _cast(real, tensor), []
    if tensor.quantization.per_channel or np.isnan(real).any():
        raise InputError(f"only numbers can be quantised, and only with one scale; give {tensor.dtype} values instead")
    least, greatest = tensor.dtype.limits
    with np.errstate(over="ignore"):
        stored = np.rint(real.astype(np.float64) / tensor.scale) + tensor.zero_point
    steps = [f"quantised to {tensor.dtype} (scale {tensor.scale:g}, zero point {tensor.zero_point})"]
    if clipped := np.count_nonzero((stored < least - 1) | (stored > greatest + 1)):  # one step is only rounding
        low, high = ((limit - tensor.zero_point) * tensor.scale for limit in (least, greatest))
        steps.append(f"{clipped} of {stored.size} values clipped to the input's range of {low:.4g} to {high:.4g}")
    return np.asarray(np.clip(stored, least, greatest)).astype(tensor.dtype.numpy), steps


def _cast(array: Array, tensor: Tensor) -> Array:
    """`array` in the type of `tensor`, which may round a float but never wraps or truncates."""
    with np.errstate(all="ignore"):
        cast = np.asarray(array).astype(tensor.dtype.numpy)
    kept = np.isfinite(cast) == np.isfinite(array) if cast.dtype.kind in "fc" else cast == array
    if not kept.all():
        raise InputError(f"it has the value {np.asarray(array)[~kept].flat[0]}, which {tensor.dtype} cannot hold")
    return cast
