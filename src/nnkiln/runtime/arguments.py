"""Checks what a caller hands to `compile` and `run`, and turns it into the arrays that a run takes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from nnkiln.graph import Array, InputError, ModelError, Shape, Subgraph, Tensor
from nnkiln.graph.validation import check_shape

DENSE = 0x101  # NumPy's flags C_CONTIGUOUS and ALIGNED
OWNED = DENSE | 0x404  # and also OWNDATA and WRITEABLE


def spelled(tensor: Tensor) -> str:
    """Its type and shape, as a caller needs to know them."""
    sizes = ("any" if size < 0 else str(size) for size in tensor.shape_signature or tensor.shape)
    return f"{tensor.dtype}[{', '.join(sizes)}]"


def is_open(tensor: Tensor) -> bool:
    return -1 in (tensor.shape_signature or ()) or takes_any_rank(tensor)


def takes_any_rank(tensor: Tensor) -> bool:
    return not tensor.has_rank and not tensor.shape  # older files never set `has_rank`


def is_dense(array: Array) -> bool:
    return array.flags.num & DENSE == DENSE


def is_same_memory(one: Array, other: Array) -> bool:
    """Of two dense arrays of one size."""
    return one is other or ((one.base is not None or other.base is not None) and one.ctypes.data == other.ctypes.data)


def overlap(written: Sequence[Array], read: Sequence[Array]) -> bool:
    """Whether one of some dense arrays overlaps another, or one that is only read. A cache may be a hundred."""
    arrays = [*written, *read]
    if all(array.flags.owndata for array in arrays):
        ids = set(map(id, written))
        return len(ids) < len(written) or not ids.isdisjoint(map(id, read))
    end = written_end = 0
    for start, at in sorted((array.ctypes.data, at) for at, array in enumerate(arrays) if array.size):
        if start < (end if at < len(written) else written_end):
            return True
        end = max(end, start + arrays[at].nbytes)
        written_end = start + arrays[at].nbytes if at < len(written) else written_end
    return False


def given_for_both(subgraph: Subgraph, inputs: Sequence[Array], targets: Sequence[Array]) -> list[tuple[int, int]]:
    """The pairs of an output and an input that have the same dense array, which no other input overlaps."""
    places = {(x.ctypes.data, x.shape, x.dtype): at for at, x in enumerate(inputs) if is_dense(x)}
    pairs = []
    for number, y in zip(subgraph.outputs, targets, strict=True):
        at = places.get((y.ctypes.data, y.shape, y.dtype))
        if at is not None and is_dense(y) and inputs[at].flags.writeable:
            pairs += [(number, subgraph.inputs[at])] * (sum(np.may_share_memory(y, x) for x in inputs) == 1)
    return pairs


def describe(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def arrange(
    inputs: Sequence[Tensor], positions: Mapping[str, int], given: Sequence[Any], named: Mapping[str, Any]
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
    for position, tensor in enumerate(inputs):
        if position not in values:
            raise InputError(f"input {tensor.name!r} is missing; the model takes {_catalogue(inputs)}")
    return [_as_input(tensor, values[position]) for position, tensor in enumerate(inputs)]


def chosen_shapes(inputs: Sequence[Tensor], positions: Mapping[str, int], shapes: Any) -> dict[int, Shape]:
    """By position, the checked `shapes` argument of `compile`."""
    if not isinstance(shapes, Mapping):
        raise InputError(f"`shapes` must be a dict from input names to shapes; the model takes {_catalogue(inputs)}")
    chosen: dict[int, Shape] = {}
    for name, sizes in shapes.items():
        if name not in positions:
            raise InputError(f"the model has no input {name!r} to give a shape; it takes {_catalogue(inputs)}")
        if positions[name] in chosen:
            raise InputError(f"input {name!r} was given a shape twice")
        tensor, listed = inputs[positions[name]], sizes.tolist() if isinstance(sizes, np.ndarray) else sizes
        if not isinstance(listed, list | tuple) or not all(_is_size(size) for size in listed):
            raise InputError(f"the shape of input {name!r} must be a tuple of integers from 0 up, not {sizes!r:.100}")
        shape = chosen[positions[name]] = tuple(map(int, listed))
        if len(shape) != tensor.rank and not takes_any_rank(tensor):
            raise InputError(f"input {name!r} is {spelled(tensor)}, so it needs {tensor.rank} sizes, not {list(shape)}")
        try:
            check_shape(replace(tensor, shape=shape, shape_signature=None))
        except ModelError as error:
            raise InputError(f"input {name!r} cannot have the shape {list(shape)}: {error}") from None
    return chosen


def _is_size(size: object) -> bool:
    return isinstance(size, int | np.integer) and not isinstance(size, bool) and bool(size >= 0)


def _catalogue(inputs: Sequence[Tensor]) -> str:
    listed = ", ".join(f"{tensor.name!r} {spelled(tensor)}" for tensor in inputs)
    return f"{len(inputs)} input(s){': ' * bool(inputs)}{listed}"


def _as_input(tensor: Tensor, value: Any) -> Array:
    try:
        array = convert(value, tensor.dtype.numpy)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"input {tensor.name!r} must be {spelled(tensor)}, but this {type(value).__name__} is not: {error}"
        ) from None
    if array.dtype != tensor.dtype.numpy or (array.ndim != len(tensor.shape) and not takes_any_rank(tensor)):
        raise InputError(f"input {tensor.name!r} must be {spelled(tensor)}, but it is {describe(array)}")
    return array


def shared_array(value: Any) -> Any:
    """A NumPy array over the memory of a DLPack array, such as PyTorch's. Anything else comes back as it is."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return value
    try:
        array = np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        array, problem = None, error
    if (array is None or not array.flags.writeable) and hasattr(value, "__array__"):
        # Older NumPys take no booleans through DLPack, and make all else read-only.
        with suppress(RuntimeError, TypeError):
            other = np.asarray(value)
            return other if array is None or other.ctypes.data == array.ctypes.data else array
    if array is None:
        raise InputError(f"its memory cannot be shared: {problem}")
    return array


def shared_targets(out: Any) -> Any:
    """`out` of a run as a list, with NumPy's arrays in place of DLPack's."""
    if out is None:
        return None
    try:
        return list(map(shared_array, out if isinstance(out, list | tuple) else [out]))
    except InputError as error:
        raise InputError(f"`out` cannot take an output: {error}") from None


def convert(value: Any, dtype: np.dtype[Any]) -> Array:
    """`value` as an array. Text becomes `bytes`, and Python's numbers take `dtype` if they fit; arrays are not cast."""
    if dtype.hasobject:
        items = np.array(value, object)
        if not all(isinstance(item, str | bytes) for item in items.flat):
            raise TypeError("its elements are not all str or bytes")
        items.flat[:] = [item.encode() if isinstance(item, str) else bytes(item) for item in items.flat]
        return items
    array = np.asarray(shared_array(value))
    if not isinstance(value, int | float | complex | list | tuple) or isinstance(value, np.generic):
        return array
    if array.dtype.kind in {"f": "fiu", "c": "cfiu"}.get(dtype.kind, ""):
        return array.astype(dtype)
    if array.size == 0 or (array.dtype.kind in "iu" and dtype.kind in "iu" and (array.astype(dtype) == array).all()):
        return array.astype(dtype)
    return array


def check_targets(outputs: Sequence[Tensor], out: Any, shapes: Sequence[Shape] | None = None) -> list[Array]:
    """The arrays of `out`, once it is clear that they can take the outputs, whose `shapes` may be unknown yet."""
    targets = [out] if isinstance(out, np.ndarray) else out
    if not isinstance(targets, list | tuple) or len(targets) != len(outputs):
        raise InputError(f"`out` must be a list of {len(outputs)} array(s), one for each output")
    for position, (tensor, target) in enumerate(zip(outputs, targets, strict=True)):
        if not isinstance(target, np.ndarray) or not target.flags.writeable:
            raise InputError(
                f"out[{position}] must be a writeable NumPy array, or a DLPack one, for the output {tensor.name!r}"
            )
        shape = target.shape if shapes is None else shapes[position]
        if (target.dtype, target.shape) != (tensor.dtype.numpy, shape):
            raise InputError(
                f"out[{position}] must be {tensor.dtype.numpy}{list(shape)}, for the output {tensor.name!r}, "
                f"but it is {describe(target)}"
            )
    for (first, one), (second, other) in combinations(enumerate(targets), 2):
        if np.may_share_memory(one, other) and np.shares_memory(one, other):
            raise InputError(f"out[{first}] and out[{second}] overlap, so one output would overwrite the other")
    return list(targets)
