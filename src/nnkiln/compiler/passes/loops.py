"""Merges the loops of a Map, so that its innermost loop is as long as it can be."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnkiln.compiler.ir import Expr, Map, View, const, load, loop_index
from nnkiln.compiler.ir.rewrite import are_always_together, constants_along, rewrite, substitute
from nnkiln.graph.sizes import at_most, is_long, is_one, is_symbolic, same, typical

_MOST_REPEATS = 1024


def merge_loops(kernel: Map) -> Map:
    """The same Map with no axis of size 1, and no two neighbouring axes that could be one."""
    kept = [axis for axis, size in enumerate(kernel.output.shape) if is_long(size)]
    indices, strides = [kernel.indices[axis] for axis in kept], [kernel.output.strides[axis] for axis in kept]
    value = substitute(kernel.value, {index: const(0) for index in kernel.indices if is_one(index.extent)})
    indices, value, strides = merge_indices(indices, value, strides)
    output = View(kernel.output.buffer, tuple(index.extent for index in indices), tuple(strides), kernel.output.offset)
    return replace(kernel, output=output, indices=tuple(indices), value=value)


def merge_indices(
    indices: Sequence[Expr], value: Expr, strides: Sequence[int] | None = None
) -> tuple[list[Expr], Expr, list[int]]:
    """Each two neighbours become one, where `value` and an output with those `strides` allow it."""
    merged, steps = list(indices), list(strides or [0] * len(indices))
    for axis in reversed(range(len(merged) - 1)):
        outer, inner = merged[axis : axis + 2]
        if same(steps[axis], steps[axis + 1] * inner.extent) and are_always_together(value, outer, inner):
            merged[axis : axis + 2] = [loop_index(outer.extent * inner.extent)]
            value = substitute(value, {outer: const(0), inner: merged[axis]})
            del steps[axis]
    return merged, value, steps


def lengthen_short_rows(original: Map, least: int) -> Map:
    """Constants that vary along a short last axis, such as an image's mean colour, are repeated along the axis before
    it, if the two can then be one loop."""
    if all(buffer.source is None for buffer in original.loaded):
        return original
    kernel = merge_loops(original)
    if len(kernel.indices) < 2 or not at_most(kernel.output.shape[-1], least - 1):
        return original
    outer, inner = kernel.indices[-2:]
    if is_symbolic(outer.extent):
        return original
    period = next(count for count in range(min(outer.extent, _MOST_REPEATS), 0, -1) if outer.extent % count == 0)
    rounds, within = loop_index(outer.extent // period), loop_index(period)

    def repeated(node: Expr) -> Expr | None:
        if (row := constants_along(node, inner)) is None:
            return None
        return load(replace(node.attr, source=np.tile(row, period), size=period * row.size), within * row.size + inner)

    *strides, step, last = kernel.output.strides
    indices = (*kernel.indices[:-2], rounds, within, inner)
    shape = tuple(index.extent for index in indices)
    output = replace(kernel.output, shape=shape, strides=(*strides, step * period, step, last))
    value = rewrite(substitute(kernel.value, {outer: rounds * period + within}), repeated)
    longer = merge_loops(replace(kernel, output=output, indices=indices, value=value))
    return longer if typical(longer.output.shape[-1]) > max(inner.extent, period) else original
