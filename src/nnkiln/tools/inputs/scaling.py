"""How a picture's pixels become a model's numbers, and the few ways that models are usually trained with."""

from dataclasses import dataclass

import numpy as np

from nnkiln.graph import Array, InputError, Tensor

_SLACK = 0.02  # of a range: quantising shifts its ends by a step or two


class Unstated(InputError):
    """The model does not say how a file is to be prepared, so the user must."""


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

    @property
    def flags(self) -> str:
        return f"--mean {_listed(self.mean)} --std {_listed(self.std)}"

    def __str__(self) -> str:
        return f"(x - {_listed(self.mean)}) / {_listed(self.std)} ({self.source})"


def _listed(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:g}" for value in values)


@dataclass(frozen=True)
class PixelRange:
    name: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    least_share: float  # that calibration must have seen of it, for no other range to be as likely

    @property
    def ends(self) -> tuple[float, float]:
        values = (np.array([[0], [255]]) - self.mean) / self.std
        return float(values.min()), float(values.max())

    def scaling(self, source: str) -> Scaling:
        return Scaling(self.mean, self.std, source)


PIXEL_RANGES = (
    PixelRange("0 to 1", (0,), (255,), 0.7),
    PixelRange("-1 to 1", (127.5,), (127.5,), 0.9),
    PixelRange("0 to 255", (0,), (1,), 0.7),
    PixelRange("-128 to 127", (128,), (1,), 0.98),
    PixelRange("ImageNet's mean and std, as in PyTorch", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375), 0.97),
)


def covering(low: float, high: float, least_share: float | None = None) -> PixelRange | None:
    """The usual range that values from `low` to `high` lie in, and nearly fill."""
    for usual in PIXEL_RANGES:
        start, stop = usual.ends
        slack = _SLACK * (stop - start)
        is_filled = high - low >= (least_share or usual.least_share) * (stop - start)
        if is_filled and start - slack <= low and high <= stop + slack:
            return usual
    return None


def is_quantized(tensor: Tensor) -> bool:
    return tensor.dtype.is_integer and 0 < tensor.scale < float("inf")


def real_range(tensor: Tensor) -> tuple[float, float] | None:
    """The least and the greatest values that a quantised tensor was made for, if the file tells.

    A float tensor's `calibration` does not: MobileNetV1 takes −1 to 1, and states 0 to 255 there.
    """
    if tensor.quantization and is_quantized(tensor) and not tensor.quantization.per_channel:
        low, high = ((limit - tensor.zero_point) * tensor.scale for limit in tensor.dtype.limits)
        if tensor.dtype.bits <= 8 or tensor.zero_point:
            return low, high
        # 16 bits are symmetric whatever the data was, so ±1 may hold 0 to 1 as well as −1 to 1.
        if 200 < high < 300:
            return 0, min(high, 255)
        return PIXEL_RANGES[-1].ends if abs(high / PIXEL_RANGES[-1].ends[1] - 1) < _SLACK else None
    return None


def range_needed(tensor: Tensor, channels: int) -> Unstated:
    choices = [usual for usual in PIXEL_RANGES if len(usual.mean) in (1, channels)]
    if is_quantized(tensor) and tensor.dtype.bits == 8:
        mean, std = tensor.zero_point - tensor.dtype.limits[0], 1 / tensor.scale
        choices.append(PixelRange(f"the whole range of {tensor.dtype}", (mean,), (std,), 1))
    width = max(len(usual.scaling("").flags) for usual in choices)
    lines = (f"  {usual.scaling('').flags:{width}}  for {usual.name}" for usual in choices)
    opening = "the model does not say what range its pixels have. Pass the one that it was trained with, usually"
    return Unstated("\n".join([opening, *lines]))
