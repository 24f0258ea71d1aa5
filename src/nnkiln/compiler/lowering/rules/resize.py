"""Resizing, as reads through tables of rows and columns: constants, or computed where a size comes at run time."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Type, View
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.registry import lowers
from nnkiln.graph import Array, DType
from nnkiln.graph.sizes import is_symbolic, same
from nnkiln.ops import Node
from nnkiln.ops.families.resize import FRACTION_BITS, Blend, blend, nearest, ratio

_Table: TypeAlias = Callable[[Expr], Expr]
_EXACT_IN_FLOAT32 = 1 << 22  # positions, with their halves


class _Ends(NamedTuple):
    """The two pixels that are blended at each position, and their shares."""

    lower: _Table
    upper: _Table
    lower_share: _Table
    upper_share: _Table

    @staticmethod
    def of(tables: Blend, type: Type) -> "_Ends":
        shares = (partial(_share, table, type) for table in (tables.lower_share, tables.upper_share))
        return _Ends(_looked_up(tables.lower), _looked_up(tables.upper), *shares)

    def at(self, index: Expr) -> list[tuple[Expr, Expr]]:
        return [(self.lower(index), self.lower_share(index)), (self.upper(index), self.upper_share(index))]


def _share(table: Array, type: Type, index: Expr) -> Expr:
    return ir.per_channel(table, index, type)


def _looked_up(table: Array) -> _Table:
    """A division where the table only repeats each pixel."""
    repeats = int(np.count_nonzero(table == 0))
    if repeats and np.array_equal(table, np.arange(table.size) // repeats):
        return lambda index: index // repeats
    return lambda index: ir.per_channel(table, index, Type.I32)


def _varies(node: Node, axis: int) -> bool:
    return is_symbolic(node.input(0).shape[axis], node.output.shape[axis])


def _position(node: Node, axis: int, index: Expr) -> Expr:
    pixels, count = (ir.const(size, Type.F32) for size in ratio(node, axis))
    return (index.cast(Type.F32) + (0.5 if node.options["half_pixel_centers"] else 0.0)) * (pixels / count)


def _pixels(node: Node, lowering: Lowering, axis: int, element: _Table) -> _Table:
    table = lowering.compute(DType.INT32, [node.output.shape[axis]], lambda at: element(at).cast(Type.I32))
    return lambda index: ir.clamp(table[index], 0, node.input(0).shape[axis] - 1)


def _nearest(node: Node, lowering: Lowering, axis: int) -> _Table:
    if not _varies(node, axis):
        return _looked_up(nearest(node, axis))
    count, aligns = node.output.shape[axis], node.options["align_corners"]
    for repeats in () if aligns else (1, 2, 4, 8):
        if same(count, repeats * node.input(0).shape[axis]) and count < _EXACT_IN_FLOAT32:
            return lambda index: index // repeats
    return _pixels(
        node, lowering, axis, lambda at: (ir.round_half_away if aligns else ir.floor)(_position(node, axis, at))
    )


def _ends(node: Node, lowering: Lowering, axis: int, type: Type) -> _Ends:
    """`ops.families.resize.blend`, as kernels where it must be."""
    if not _varies(node, axis):
        return _Ends.of(blend(node, axis), type)
    last, centred, one = node.input(0).shape[axis] - 1, node.options["half_pixel_centers"], 1 << FRACTION_BITS

    def parts(index: Expr) -> tuple[Expr, Expr, Expr]:
        if type.is_float:
            position = _position(node, axis, index) - 0.5 * centred
            lower = ir.clamp(ir.floor(position), 0, last)
            return lower, ir.ceil(position), position - lower
        pixels, count = ratio(node, axis)
        step = (one * pixels + count // 2) // count
        position = ir.clamp(index.cast(Type.I64) * step + (step // 2 - one // 2) * centred, 0, last * one)
        return position >> FRACTION_BITS, position + (one - 1) >> FRACTION_BITS, (position & one - 1).cast(type)

    shares = lowering.temporary(DType.of(type.numpy), [node.output.shape[axis]], None if type.is_float else (0, one))
    lowering.map(shares, lambda at: parts(at)[2])
    lower = _pixels(node, lowering, axis, lambda at: parts(at)[0])
    upper = _pixels(node, lowering, axis, lambda at: parts(at)[1])
    return _Ends(lower, upper, lambda index: (1 if type.is_float else one) - shares[index], shares.__getitem__)


@lowers("RESIZE_NEAREST_NEIGHBOR")
def _resize_nearest_neighbor(node: Node, lowering: Lowering) -> None:
    x, rows, columns = lowering.input(0), _nearest(node, lowering, 1), _nearest(node, lowering, 2)
    lowering.map(lowering.output(), lambda n, row, column, c: x[n, rows(row), columns(column), c])


@lowers("RESIZE_BILINEAR")
def _resize_bilinear(node: Node, lowering: Lowering) -> None:
    (_in_reference_order if node.output.dtype is DType.UINT8 else _axis_by_axis)(node, lowering, lowering.input(0))


def _blended(ends: _Ends, index: Expr, type: Type, element: _Table) -> Expr:
    lower, upper = (element(pixel).cast(type) * share.cast(type) for pixel, share in ends.at(index))
    return lower + upper


def _axis_by_axis(node: Node, lowering: Lowering, x: View) -> None:
    """Widen the rows that are needed, then blend whole rows: that pass is one long vector, whatever the channels."""
    batch, height, width, channels = node.output.shape
    columns = _ends(node, lowering, 2, x.type)
    source_row: _Table
    if _varies(node, 1):
        rows, count, source_row = _ends(node, lowering, 1, x.type), x.shape[1], ir.const
    else:
        tables = blend(node, 1)
        needed, renumbered = np.unique([tables.lower, tables.upper], return_inverse=True)
        lower, upper = renumbered.reshape(2, height)
        rows = _Ends.of(replace(tables, lower=lower, upper=upper), x.type)
        count, source_row = needed.size, _looked_up(needed)
    wide = lowering.compute(
        DType.of(x.type.numpy),
        (batch, count, width, channels),
        lambda n, row, column, c: _blended(columns, column, x.type, lambda at: x[n, source_row(row), at, c]),
    )
    wide = lowering.reshape(wide, (batch, count, width * channels))

    def element(n: Expr, row: Expr, k: Expr) -> Expr:
        total = _blended(
            rows, row, Type.I64 if x.dtype.bits > 8 and x.type.is_integer else x.type, lambda at: wide[n, at, k]
        )
        if x.type.is_float:
            return total
        half = 1 << 2 * FRACTION_BITS - 1
        return (total + ir.select(total < 0, half - 1, half).cast(total.type) >> 2 * FRACTION_BITS).cast(Type.I32)

    lowering.map(lowering.output(0, (batch, height, width * channels)), element)


def _in_reference_order(node: Node, lowering: Lowering, x: View) -> None:
    rows, columns = (_ends(node, lowering, axis, Type.F32) for axis in (1, 2))

    def element(n: Expr, row: Expr, column: Expr, c: Expr) -> Expr:
        first, *others = (
            x[n, source_row, source_column, c].cast(Type.F32) * row_share * column_share
            for source_column, column_share in columns.at(column)
            for source_row, row_share in rows.at(row)
        )
        return (sum(others, first) + 0.5).cast(Type.I32)

    lowering.map(lowering.output(), element)
