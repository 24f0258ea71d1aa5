"""Inputs that noise hides faults behind: silence, flat and saturated pictures, tones and outliers."""

import numpy as np

KINDS = ("silence", "flat", "saturated", "tone", "outliers")


def signal(kind, like, rng, reach=1.0):
    """For a float tensor, within ±`reach` but for outliers; for a quantised one, over all its codes."""
    shape, size = like.shape, int(np.prod(like.shape))
    match kind:
        case "silence":
            levels = np.zeros(size)
        case "flat":
            levels = np.full(size, rng.uniform(-1, 1))
        case "saturated":  # long runs at either end
            levels = np.where(np.arange(size) < rng.uniform(0.5, 1.5) * size, 1.0, -1.0) * rng.choice([1, -1])
        case "tone":
            levels = np.sin(np.arange(size) * rng.uniform(0.01, 1))
        case "outliers":
            levels = rng.uniform(-1, 1, size)
            levels[rng.integers(size, size=2)] = rng.choice([-9999, 300, 1e6], 2)
    dtype = np.dtype(getattr(like.dtype, "numpy", like.dtype))
    if dtype.kind == "f":
        return (levels * reach).reshape(shape).astype(dtype)
    limits, zero_point = np.iinfo(dtype), like.quantization.zero_point if like.quantization else 0
    room = np.where(levels > 0, limits.max - zero_point, zero_point - limits.min)
    codes = zero_point + levels * room * (0.05 if kind == "outliers" else 1)
    return np.clip(codes.round(), limits.min, limits.max).reshape(shape).astype(dtype)
