"""Resizing, as reads through constant tables of rows and columns."""

from collections.abc import Callable

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Type, View
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.registry import lowers
from nnkiln.graph import Array, DType
from nnkiln.ops import Node
from nnkiln.ops.families.resize import FRACTION_BITS, Blend, blend, nearest


def _looked_up(table: Array, index: Expr) -> Expr:
    """`table[index]`, as a division where the table only repeats each pixel."""
    repeats = int(np.count_nonzero(table == 0))
    if repeats and np.array_equal(table, np.arange(table.size) // repeats):
        return index // repeats
    return ir.per_channel(table, index, Type.I32)


@lowers("RESIZE_NEAREST_NEIGHBOR")
def _resize_nearest_neighbor(node: Node, lowering: Lowering) -> None:
    x, rows, columns = lowering.input(0), nearest(node, 1), nearest(node, 2)
    lowering.map(
        lowering.output(), lambda n, row, column, c: x[n, _looked_up(rows, row), _looked_up(columns, column), c]
    )


@lowers("RESIZE_BILINEAR")
def _resize_bilinear(node: Node, lowering: Lowering) -> None:
    resize = _in_reference_order if node.output.dtype is DType.UINT8 else _axis_by_axis
    resize(lowering, lowering.input(0), blend(node, 1), blend(node, 2))


def _ends(table: Blend, index: Expr, type: Type) -> list[tuple[Expr, Expr]]:
    """The two pixels that are blended, each with its share."""
    ends = (table.lower, table.lower_share), (table.upper, table.upper_share)
    return [(_looked_up(pixels, index), ir.per_channel(shares, index, type)) for pixels, shares in ends]


def _blended(table: Blend, index: Expr, type: Type, element: Callable[[Expr], Expr]) -> Expr:
    (lower, lower_share), (upper, upper_share) = _ends(table, index, type)
    return element(lower).cast(type) * lower_share + element(upper).cast(type) * upper_share


def _axis_by_axis(lowering: Lowering, x: View, rows: Blend, columns: Blend) -> None:
    """Widen the rows that are needed, then blend whole rows: that pass is one long vector, whatever the channels."""
    batch, height, width, channels = lowering.output().shape
    needed, renumbered = np.unique([rows.lower, rows.upper], return_inverse=True)
    lower, upper = renumbered.reshape(2, height)
    rows = Blend(lower, upper, rows.lower_share, rows.upper_share)
    wide = lowering.compute(
        DType.of(x.type.numpy),
        (batch, needed.size, width, channels),
        lambda n, row, column, c: _blended(columns, column, x.type, lambda at: x[n, _looked_up(needed, row), at, c]),
    )
    wide = lowering.reshape(wide, (batch, needed.size, width * channels))

    def element(n: Expr, row: Expr, k: Expr) -> Expr:
        total = _blended(
            rows, row, Type.I64 if x.dtype.bits > 8 and x.type.is_integer else x.type, lambda at: wide[n, at, k]
        )
        if x.type.is_float:
            return total
        half = 1 << 2 * FRACTION_BITS - 1
        return (total + ir.select(total < 0, half - 1, half).cast(total.type) >> 2 * FRACTION_BITS).cast(Type.I32)

    lowering.map(lowering.output(0, (batch, height, width * channels)), element)


def _in_reference_order(lowering: Lowering, x: View, rows: Blend, columns: Blend) -> None:
    def element(n: Expr, row: Expr, column: Expr, c: Expr) -> Expr:
        first, *others = (
            x[n, source_row, source_column, c].cast(Type.F32) * row_share * column_share
            for source_column, column_share in _ends(columns, column, Type.F32)
            for source_row, row_share in _ends(rows, row, Type.F32)
        )
        return (sum(others, first) + 0.5).cast(Type.I32)

    lowering.map(lowering.output(), element)
