"""Rows of a table, through an index that is checked or searched for."""

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Type, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.movement import checked_point
from nnkiln.graph import Array, DType, Shape
from nnkiln.ops import Node
from nnkiln.ops.families.lookup import row_scales


@lowers("EMBEDDING_LOOKUP")
def _embedding_lookup(node: Node, lowering: Lowering) -> None:
    ids, rows, scales = lowering.input(0), node.input(1).shape[0], row_scales(node)
    runs = 1 if scales is None else scales.shape[1]
    row_shape = runs, node.input(1).size // rows // runs
    stored = node.input(1)
    if (
        scales is not None
        and stored.dtype.bits < 8
        and stored.data is not None
        and not (stored.sparsity or stored.is_variable)
    ):
        _look_up_fields(
            lowering, ids, View.constant(stored.data, stored.name), stored.dtype.bits, scales, (rows, *row_shape)
        )
        return
    table = lowering.reshape(lowering.input(1), (rows, *row_shape))

    def element(entry: Expr, run: Expr, column: Expr) -> Expr:
        row = ir.checked_index(ids[entry], rows)
        if scales is None:
            return table[row, run, column]
        scale = View.constant(scales).broadcast_to((rows, runs))[row, run]
        return ir.as_stored(table[row, run, column], DType.INT8).cast(Type.F32) * scale

    lowering.map(lowering.output(shape=(ids.size, *row_shape)), element)


def _look_up_fields(lowering: Lowering, ids: View, table: View, bits: int, scales: Array, shape: Shape) -> None:
    """From the model's own bytes, as a vocabulary is large and few of its rows are ever read."""
    factors, each = View.constant(scales).broadcast_to(shape[:2]), 8 // bits

    def element(entry: Expr, run: Expr, column: Expr) -> Expr:
        row = ir.checked_index(ids[entry], shape[0])
        at = ir.ravel((row, run, column), shape)
        return (table[at // each] << 32 - bits - at % each * bits >> 32 - bits).cast(Type.F32) * factors[row, run]

    lowering.map(lowering.output(shape=(ids.size, *shape[1:])), element)


@lowers("EMBEDDING_LOOKUP_SPARSE")
def _sparse_embedding_lookup(node: Node, lowering: Lowering) -> None:
    ids, places, weights, combiner = lowering.input(0), lowering.input(1), lowering.input(3), node.options["combiner"]
    lowering.map(lowering.output(), lambda *_: 0)
    if not ids.size:
        return
    rows, bags = node.input(4).shape[0], node.output.shape[: places.shape[1] - 1]
    width = node.input(4).size // rows
    table = lowering.reshape(lowering.input(4), (rows, width))
    sums = lowering.output(shape=(node.output.size // width, width))

    def bag_of(entry: Expr) -> Expr:
        return ir.ravel(checked_point(places, [entry], bags), bags)

    with lowering.routine() as routine:
        total = routine.local(0.0)
        with routine.loop(ids.size) as entry:
            bag = routine.local(bag_of(entry), (0, sums.shape[0] - 1))
            row, weight = routine.local(ir.checked_index(ids[entry], rows), (0, rows - 1)), weights[entry]
            with routine.loop(width) as column:
                routine.store(sums, [bag, column], sums[bag, column] + table[row, column] * weight)
            if combiner != "SUM":
                routine.assign(total, total + (weight * weight if combiner == "SQRTN" else weight))
                with routine.when(
                    entry.equals(ids.size - 1) | ~bag_of(ir.minimum(entry + 1, ids.size - 1)).equals(bag)
                ):
                    divisor = routine.local(ir.sqrt(total) if combiner == "SQRTN" else total)
                    with routine.loop(width) as column:
                        routine.store(sums, [bag, column], sums[bag, column] / divisor)
                    routine.assign(total, 0.0)


@lowers("HASHTABLE_LOOKUP")
def _hashtable_lookup(node: Node, lowering: Lowering) -> None:
    wanted, keys, table = lowering.input(0), lowering.input(1), lowering.input(2)

    def search(entry: Expr) -> Expr:
        key, low, high = wanted[entry], ir.const(0), ir.const(keys.size)
        for _ in range(keys.size.bit_length()):
            middle = ir.minimum((low >> 1) + (high >> 1) + (low & high & 1), keys.size - 1)  # their sum may overflow
            is_later = (low < high) & (keys[middle] < key)
            low, high = ir.select(is_later, middle + 1, low), ir.select(is_later, high, middle)
        found = ir.minimum(low, keys.size - 1)
        return ir.select(keys[found].equals(key), found, -1)

    rows = lowering.compute(DType.INT32, wanted.shape, search)
    lowering.map(lowering.output(0), lambda entry, *at: table.get([rows[entry], *at]))
    lowering.map(lowering.output(1), lambda entry: (rows[entry] >= 0).cast(Type.I32))
