"""Checks what a caller hands to `run`, and turns it into the arrays that a run takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np

from nnkiln.graph import Array, InputError, Quantization, Shape, Tensor

DENSE = 0x101  # NumPy's flags C_CONTIGUOUS and ALIGNED
OWNED = DENSE | 0x404  # and also OWNDATA and WRITEABLE


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output of a network, with its shape at the input sizes that the model was saved with."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    quantization: Quantization | None
    _index: int = field(repr=False)  # in its subgraph
    _tensor: Tensor = field(repr=False, compare=False)

    def __str__(self) -> str:
        shape = self._tensor.shape_signature or self.shape
        return f"{self._tensor.dtype}[{', '.join('any' if size < 0 else str(size) for size in shape)}]"


def takes_any_rank(tensor: Tensor) -> bool:
    return not tensor.has_rank and not tensor.shape  # older files never set `has_rank`


def is_dense(array: Array) -> bool:
    return array.flags.num & DENSE == DENSE


def describe(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def arrange(
    inputs: Sequence[TensorInfo], positions: Mapping[str, int], given: Sequence[Any], named: Mapping[str, Any]
) -> list[Array]:
    """One checked array for each input, from those given by position and by name."""
    if len(given) == 1 and isinstance(given[0], Mapping):
        named = {**given[0], **named}
        given = ()
    if len(given) > len(inputs):
        raise InputError(f"the model takes {_catalogue(inputs)}, but {len(given)} were given")
    values = dict(enumerate(given))
    for name, value in named.items():
        if name not in positions:
            raise InputError(f"the model has no input {name!r}; it takes {_catalogue(inputs)}")
        if positions[name] in values:
            raise InputError(f"input {name!r} was given twice")
        values[positions[name]] = value
    for position, info in enumerate(inputs):
        if position not in values:
            raise InputError(f"input {info.name!r} is missing; the model takes {_catalogue(inputs)}")
    return [_as_input(info, values[position]) for position, info in enumerate(inputs)]


def _catalogue(inputs: Sequence[TensorInfo]) -> str:
    return f"{len(inputs)} input(s){': ' * bool(inputs)}{', '.join(f'{info.name!r} {info}' for info in inputs)}"


def _as_input(info: TensorInfo, value: Any) -> Array:
    try:
        array = convert(value, info.dtype)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"input {info.name!r} must be {info}, but this {type(value).__name__} is not: {error}"
        ) from None
    if array.dtype != info.dtype or (array.ndim != len(info.shape) and not takes_any_rank(info._tensor)):
        raise InputError(f"input {info.name!r} must be {info}, but it is {describe(array)}")
    return array


def convert(value: Any, dtype: np.dtype[Any]) -> Array:
    """`value` as an array. Text becomes `bytes`, and Python's numbers take `dtype` if they fit; arrays are not cast."""
    if dtype.hasobject:
        items = np.array(value, object)
        if not all(isinstance(item, str | bytes) for item in items.flat):
            raise TypeError("its elements are not all str or bytes")
        items.flat[:] = [item.encode() if isinstance(item, str) else bytes(item) for item in items.flat]
        return items
    array = np.asarray(value)
    if not isinstance(value, int | float | complex | list | tuple) or isinstance(value, np.generic):
        return array
    if array.dtype.kind in {"f": "fiu", "c": "cfiu"}.get(dtype.kind, ""):
        return array.astype(dtype)
    if array.size == 0 or (array.dtype.kind in "iu" and dtype.kind in "iu" and (array.astype(dtype) == array).all()):
        return array.astype(dtype)
    return array


def check_targets(outputs: Sequence[TensorInfo], out: Any, shapes: Sequence[Shape] | None = None) -> list[Array]:
    """The arrays of `out`, once it is clear that they can take the outputs, whose `shapes` may be unknown yet."""
    targets = [out] if isinstance(out, np.ndarray) else out
    if not isinstance(targets, list | tuple) or len(targets) != len(outputs):
        raise InputError(f"`out` must be a list of {len(outputs)} array(s), one for each output")
    for position, (info, target) in enumerate(zip(outputs, targets, strict=True)):
        if not isinstance(target, np.ndarray) or not target.flags.writeable:
            raise InputError(f"out[{position}] must be a writeable NumPy array, for the output {info.name!r}")
        shape = target.shape if shapes is None else shapes[position]
        if (target.dtype, target.shape) != (info.dtype, shape):
            raise InputError(
                f"out[{position}] must be {info.dtype}{list(shape)}, for the output {info.name!r}, "
                f"but it is {describe(target)}"
            )
    for (first, one), (second, other) in combinations(enumerate(targets), 2):
        if np.may_share_memory(one, other) and np.shares_memory(one, other):
            raise InputError(f"out[{first}] and out[{second}] overlap, so one output would overwrite the other")
    return list(targets)
