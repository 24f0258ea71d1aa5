"""Operators that cut boxes out of a tensor, or write one into it."""

import operator
from itertools import accumulate

import numpy as np

from nnkiln.graph import Array, Tensor
from nnkiln.graph.frozen import frozen
from nnkiln.graph.limits import MAX_RANK
from nnkiln.graph.sizes import larger, smaller, whole
from nnkiln.ops.movement import MOVABLE, box, index_vector, integer, integers, moved, moved_unscaled, with_size
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define


def _is_known(tensor: Tensor) -> bool:
    return tensor.data is not None or tensor.sizes is not None


def _slice_shapes(node: Node) -> Shapes:
    source = moved(node)
    begin, sizes = index_vector(node, 1, source.rank), integers(node, 2, source.rank)
    # Otherwise only the run can tell where the box lies, and the shape does not depend on it.
    starts = integers(node, 1) if -1 in sizes or _is_known(begin) else [0] * source.rank
    shape = []
    for start, size, extent in zip(starts, sizes, source.shape, strict=True):
        shape.append(extent - start if size == -1 else size)
        node.require(0 <= start <= start + shape[-1] <= extent, f"the size {sizes} from {starts} leaves {source}")
    return [tuple(shape)]


@define("SLICE", _slice_shapes, types=MOVABLE, inputs=3)
def _slice(node: Node, x: Array, begin: Array, _: Array) -> Array:
    cuts = [Cut(count, start=start) for start, count in zip(begin.tolist(), node.output.shape, strict=True)]
    return _cut(node, x, cuts)


@frozen
class Cut:
    """The indices that are taken along one axis."""

    count: int
    step: int = 1
    start: int = 0
    begin_entry: int | None = None  # of STRIDED_SLICE's `begin`, where that gives the start but not the count

    def starts(self, extent: int) -> tuple[int, int]:
        """The first and the last place where a cut that is not empty may start."""
        reach = (self.count - 1) * self.step
        return (0, extent - 1 - reach) if self.step > 0 else (-reach, extent - 1)

    def fits(self, extent: int) -> bool:
        first, last = self.starts(extent)
        return first <= self.start <= last


def _cut(node: Node, x: Array, cuts: list[Cut]) -> Array:
    if not node.output.size:
        return np.empty(node.output.shape, x.dtype)
    index = []
    for cut, extent in zip(cuts, x.shape, strict=True):
        if not cut.fits(extent):
            node.fail(f"{cut.count} element(s) from the index {cut.start} on are out of range for an axis of {extent}")
        stop = cut.start + cut.count * cut.step
        index.append(slice(cut.start, stop if stop >= 0 else None, cut.step))
    return x[(*index, ...)].reshape(node.output.shape)


def _clamped(index: int, extent: int, step: int) -> int:
    """As in Python's slices: negative counts from the end, and anything past either end stops just there."""
    backward = int(step < 0)
    return smaller(larger(index + extent if index < 0 else index, -backward), extent - backward)


def _is_set(node: Node, mask: str, entry: int) -> bool:
    return bool(node.options[mask] >> entry & 1)


def _strided_cut(node: Node, entry: int, extent: int, step: int) -> Cut:
    """Asks only for the values that the count depends on, so that a loop can index by a counter."""
    has_begin, has_end = not _is_set(node, "begin_mask", entry), not _is_set(node, "end_mask", entry)
    shrinks = _is_set(node, "shrink_axis_mask", entry)
    node.require(step, "a stride is zero")
    first = 0 if step > 0 else extent - 1
    if shrinks or node.options["offset"]:
        count = 1 if shrinks else len(range(0, int(node.value(2)[entry]), step))
        if has_begin and not _is_known(node.input(1)):
            cut = Cut(count, step, first, entry)
        else:
            cut = Cut(count, step, _clamped(whole(node.value(1)[entry]), extent, step) if has_begin else first)
        fits = not count or cut.fits(extent)
        node.require(fits, f"entry {entry} of the slice is out of range for an axis of {extent}")
        return cut
    start = _clamped(whole(node.value(1)[entry]), extent, step) if has_begin else first
    stop = _clamped(whole(node.value(2)[entry]), extent, step) if has_end else extent if step > 0 else -1
    return Cut(max(-((start - stop) // step), 0), step, start)


def strided_cuts(node: Node) -> tuple[list[Cut], list[int]]:
    """The cut along each axis of the input, and the output's shape. Each entry is one item of a NumPy index."""
    source, entries = node.input(0), index_vector(node, 1).size
    node.require(entries <= MAX_RANK, f"a slice has at most {MAX_RANK} entries")
    index_vector(node, 2, entries)
    steps = integers(node, 3)
    node.require(len(steps) >= entries, f"{node.input(3)} must have {entries} element(s)")
    if not (node.options["ellipsis_mask"] or node.options["new_axis_mask"]):
        entries = min(entries, source.rank)  # LiteRT ignores the rest
    ellipses = [entry for entry in range(entries) if _is_set(node, "ellipsis_mask", entry)]
    node.require(len(ellipses) <= 1, "the slice has more than one ellipsis")
    ellipsis = ellipses[0] if ellipses else entries  # the axes that no entry names are taken whole
    new_axes = [entry for entry in range(entries) if _is_set(node, "new_axis_mask", entry) and entry != ellipsis]
    unnamed = source.rank - (entries - len(ellipses) - len(new_axes))
    node.require(unnamed >= 0, f"the slice has more entries than {source} has axes")
    cuts: list[Cut] = []
    shape: list[int] = []
    for entry in range(entries + (not ellipses)):
        if entry == ellipsis:
            extents = source.shape[len(cuts) : len(cuts) + unnamed]
            cuts += map(Cut, extents)
            shape += extents
        elif entry in new_axes:
            shape.append(1)
        else:
            cuts.append(_strided_cut(node, entry, source.shape[len(cuts)], steps[entry]))
            if not _is_set(node, "shrink_axis_mask", entry):
                shape.append(cuts[-1].count)
    return cuts, shape


def _strided_slice_shapes(node: Node) -> Shapes:
    moved(node)
    return [tuple(strided_cuts(node)[1])]


@define(
    "STRIDED_SLICE",
    _strided_slice_shapes,
    types=MOVABLE,
    inputs=4,
    defaults={f"{name}_mask": 0 for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}
    | {"offset": False},
)
def _strided_slice(node: Node, x: Array, begin: Array, *_: Array) -> Array:
    cuts = strided_cuts(node)[0]
    for axis, cut in enumerate(cuts):
        if cut.begin_entry is not None:
            cuts[axis] = Cut(cut.count, cut.step, _clamped(int(begin[cut.begin_entry]), x.shape[axis], cut.step))
    return _cut(node, x, cuts)


@frozen
class Parts:
    """How SPLIT, SPLIT_V or UNPACK divides the input at `position` along `axis`."""

    position: int
    axis: int
    sizes: list[int]

    @property
    def starts(self) -> list[int]:
        return list(accumulate(self.sizes[:-1], initial=0))


def parts(node: Node) -> Parts:
    position, count = int(node.name == "SPLIT"), len(node.outputs)
    source = moved_unscaled(node) if node.name == "UNPACK" else moved(node, position)
    stated = node.options["num" if node.name == "UNPACK" else "num_splits"]
    node.require(stated == count, f"it has {count} output(s) but its options say {stated}")
    given_axis = node.options["axis"] if node.name == "UNPACK" else integer(node, 0 if node.name == "SPLIT" else 2)
    axis = node.axis(given_axis, source.rank)
    extent = source.shape[axis]
    if node.name == "SPLIT_V":
        sizes = integers(node, 1, count)
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = extent - (sum(sizes) + 1)
    else:
        sizes = [extent // count if node.name == "SPLIT" else 1] * count
    node.require(
        all(size >= 0 for size in sizes) and sum(sizes) == extent,
        f"axis {axis} of {source} does not split into {sizes}",
    )
    return Parts(position, axis, sizes)


def _split_shapes(node: Node) -> Shapes:
    split = parts(node)
    shape = node.input(split.position).shape
    return [with_size(shape, split.axis, *([] if node.name == "UNPACK" else [size])) for size in split.sizes]


@define("SPLIT", _split_shapes, types=MOVABLE, inputs=2, typed_input=1, defaults={"num_splits": 0})
@define("SPLIT_V", _split_shapes, types=MOVABLE, inputs=3, defaults={"num_splits": 0})
@define("UNPACK", _split_shapes, types=MOVABLE, defaults={"num": 0, "axis": 0})
def _split(node: Node, *inputs: Array) -> list[Array]:
    split = parts(node)
    pieces = np.split(inputs[split.position], split.starts[1:], split.axis)
    return [piece.reshape(output.shape) for piece, output in zip(pieces, node.outputs, strict=True)]


def _update_slice_shapes(node: Node) -> Shapes:
    source, update = moved(node), moved(node, 1)
    index_vector(node, 2, source.rank)
    node.require_rank(update, source.rank)
    node.require(all(map(operator.le, update.shape, source.shape)), f"{update} does not fit into {source}")
    return [source.shape]


@define("DYNAMIC_UPDATE_SLICE", _update_slice_shapes, types=MOVABLE, inputs=3)
def _update_slice(node: Node, x: Array, update: Array, begin: Array) -> Array:
    """An update that would stick out is moved back in."""
    starts = np.clip(begin, 0, np.array(x.shape, np.int64) - np.array(update.shape, np.int64))
    result = x.copy()
    result[box(starts, update.shape)] = update[()]
    return result
