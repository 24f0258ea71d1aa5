"""Merges the loops of a Map that step through memory as one, so that its innermost loop is as long as it can be."""

from dataclasses import replace

from nnkiln.compiler.ir import Expr, Map, Op, View, const, loop_index
from nnkiln.compiler.ir.rewrite import substitute, walk


def merge_loops(kernel: Map) -> Map:
    """The same Map with no axis of size 1, and no two neighbouring axes that could be one."""
    kept = [axis for axis, size in enumerate(kernel.output.shape) if size > 1]
    indices, strides = [kernel.indices[axis] for axis in kept], [kernel.output.strides[axis] for axis in kept]
    value = substitute(kernel.value, {index: const(0) for index in kernel.indices if index.extent == 1})
    for axis in reversed(range(len(indices) - 1)):
        outer, inner = indices[axis : axis + 2]
        if strides[axis] == strides[axis + 1] * inner.extent and _always_together(value, outer, inner):
            merged = loop_index(outer.extent * inner.extent)
            value = substitute(value, {outer: const(0), inner: merged})
            indices[axis : axis + 2] = [merged]
            del strides[axis]
    output = View(kernel.output.buffer, tuple(index.extent for index in indices), tuple(strides), kernel.output.offset)
    return replace(kernel, output=output, indices=tuple(indices), value=value)


def _always_together(value: Expr, outer: Expr, inner: Expr) -> bool:
    """The two indices appear only as multiples of outer × the inner extent + inner."""
    for node in walk(value):
        if outer in node.args or inner in node.args:
            terms = node.linear()[0] if node.op is Op.LINEAR else {}
            if not terms or terms.get(outer, 0) != terms.get(inner, 0) * inner.extent:
                return False
    return value not in (outer, inner)
