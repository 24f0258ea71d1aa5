"""The recurrent cells' algebra on expressions, so that running a cell's code emits its kernels.

A matrix is the expression for its element at one free index for the row and one for the column; there is a column
index for each width. Only products and what a cell stores or updates become kernels, so all else is fused into them.
"""

from collections.abc import Sequence

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, Type, View
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.numerics.hybrid import quantize_rows
from nnkiln.compiler.lowering.symbolic import Symbolic
from nnkiln.compiler.lowering.weighted import as_signed
from nnkiln.graph import DType
from nnkiln.graph.sizes import is_long
from nnkiln.ops.recurrent.algebra import CellAlgebra
from nnkiln.ops.recurrent.layer import Layer


def _index(extent: int) -> Expr:
    return ir.loop_index(extent) if is_long(extent) else ir.const(0)


class SymbolicCells(Symbolic, CellAlgebra):
    """It starts with a row for each step of each sample."""

    def __init__(self, layer: Layer, lowering: Lowering, states: dict[int, View]) -> None:
        super().__init__(layer.node, lowering)
        self.layer, self.lowering, self.states = layer, lowering, states
        self._row_count = layer.steps * layer.batch
        self._row = _index(self._row_count)
        self._columns: dict[int, Expr] = {}
        self._sources: dict[tuple[Expr, int], View] = {}  # of the matrices that are plain reads

    def enter_step(self, time: Expr, matrices: Sequence[Expr]) -> list[Expr]:
        """Go on with a row for each sample, and return the rows of `matrices` that belong to the step `time`."""
        every_row, self._row_count, self._row = self._row, self.layer.batch, _index(self.layer.batch)
        row = ir.ravel((self._row, time) if self.layer.time_axis else (time, self._row), self.layer.grid)
        return [_replaced(x, {every_row: row}) for x in matrices]

    def read_rows(self, view: View) -> Expr:
        x = view[self._row, self.column_numbers(view.shape[1])]
        self._sources[x, view.shape[1]] = view
        return x

    def write_rows(self, view: View, x: Expr) -> View:
        column = self.column_numbers(view.shape[1])
        return self.lowering.map(view, lambda row, at: _replaced(x, {self._row: row, column: at}))

    def view_of(self, x: Expr, width: int, dtype: DType) -> View:
        """Memory that holds `x` for now."""
        return self._sources.get((x, width)) or self._stored(x, width, dtype)

    def _stored(self, x: Expr, width: int, dtype: DType) -> View:
        bounds = x.bounds if dtype.is_integer and x.within(*dtype.limits) else None
        return self.write_rows(self.lowering.temporary(dtype, (self._row_count, width), bounds), x)

    def rows(self, position: int, width: int) -> Expr:
        return self.read_rows(self.lowering.reshape(self.lowering.input(position), (self._row_count, width)))

    def vector(self, position: int) -> Expr:
        view = self.lowering.input(position)
        return view[ir.unravel(self.column_numbers(view.size), view.shape)]

    def state(self, position: int) -> Expr:
        return self.read_rows(self.states[position])

    def update(self, position: int, x: Expr) -> Expr:
        return self.read_rows(self.write_rows(self.states[position], x))

    def store(self, x: Expr, width: int, dtype: DType) -> Expr:
        return self.read_rows(self._stored(x, width, dtype))

    def row_numbers(self) -> Expr:
        return self._row

    def column_numbers(self, width: int) -> Expr:
        return self._columns.setdefault(width, _index(width))

    def take(self, x: Expr, width: int, columns: Expr) -> Expr:
        assert columns.within(0, width - 1)
        return _replaced(x, {self.column_numbers(width): columns})

    def totals(self, x: Expr, width: int, run: int) -> Expr:
        first = self.column_numbers(width // run) * run
        return ir.reduce(Op.ADD, [run], lambda k: self.take(x, width, first + k))

    def total_in_order(self, x: Expr, width: int) -> Expr:
        totals = self.lowering.temporary(DType.FLOAT32, (self._row_count, 1))
        with self.lowering.routine() as routine, routine.loop(self._row_count) as row:
            total = routine.local(0.0)
            with routine.loop(width) as column:
                routine.assign(total, total + _replaced(x, {self._row: row, self.column_numbers(width): column}))
            routine.store(totals, (row, 0), total)
        return self.read_rows(totals)

    def products(self, x: Expr, weights: Sequence[int], zero_point: int = 0, wide: bool = False) -> list[Expr]:
        node, lowering = self.node, self.lowering
        width, depth = node.input(weights[0]).shape
        left, row_scales = self.view_of(x, depth, DType.of(x.type.numpy)), None
        if x.type.is_float and not node.input(weights[0]).dtype.is_float:
            left, row_scales = quantize_rows(lowering, left, node.options["asymmetric_quantize_inputs"])
        sum_type = Type.I64 if wide else left.type
        products: list[Expr] = []
        for matrix in self._stacked(weights):
            sums = lowering.matmul(
                lowering.temporary(DType.of(sum_type.numpy), (self._row_count, matrix.shape[0])),
                left,
                matrix,
                lambda total, *_: total,
                input_zero_point=zero_point,
                weight_zero_points=self.weight_format(weights[0])[1],
                accumulate=sum_type,
            )
            products += [self.read_rows(sums.sliced(1, start, width)) for start in range(0, matrix.shape[0], width)]
        if row_scales is None:
            return products
        scales = (row_scales[self._row] * node.input(at).scale for at in weights)
        return [product.cast(Type.F32) * scale for product, scale in zip(products, scales, strict=True)]

    def _stacked(self, positions: Sequence[int]) -> list[View]:
        """Constant weights become one matrix, so that all gates share one pass over the input."""
        views = list(map(self.lowering.input, positions))
        if self.weight_format(positions[0])[0] is DType.INT8:
            views = [as_signed(self.lowering, view) for view in views]
        values = [value for view in views if (value := view.value) is not None]
        return [View.constant(np.concatenate(values), views[0].buffer.name)] if len(values) == len(views) > 1 else views


def _replaced(x: Expr, indices: dict[Expr, Expr]) -> Expr:
    """An axis of size 1 has the constant 0 for its index, which must stay."""
    return substitute(x, {old: new for old, new in indices.items() if old.op is Op.VAR})
