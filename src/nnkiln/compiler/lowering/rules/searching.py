"""Top-k keeps a heap of the best so far, and a bucket is found by halving."""

import math

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.heap import first_in_order, greatest_first
from nnkiln.compiler.lowering.movement import count_up_to
from nnkiln.graph import DType
from nnkiln.ops import Node
from nnkiln.ops.families.searching import boundaries


@lowers("TOPK_V2")
def _top_k(node: Node, lowering: Lowering) -> None:
    length, count = node.input(0).shape[-1], node.output.shape[-1]
    rows = node.output.size // count
    source = lowering.reshape(lowering.input(0), (rows, length))
    values, indices = lowering.output(0, (rows, count)), lowering.output(1, (rows, count))
    with lowering.routine() as routine, routine.loop(rows) as row:

        def key(index: Expr) -> Expr:
            return ir.maximum(-math.inf, source[row, index]) if source.type.is_float else source[row, index]

        ranked = first_in_order(routine, lowering.temporary(DType.INT32, [count]), length, greatest_first(key))
        with routine.loop(count) as rank:
            routine.store(values, [row, rank], source[row, ranked(rank)])
            routine.store(indices, [row, rank], ranked(rank).cast(indices.type))


@lowers("BUCKETIZE")
def _bucketize(node: Node, lowering: Lowering) -> None:
    limits = View.constant(boundaries(node))
    lowering.elementwise(lambda x: count_up_to(x.cast(limits.type), limits.__getitem__, limits.size), lowering.input(0))
