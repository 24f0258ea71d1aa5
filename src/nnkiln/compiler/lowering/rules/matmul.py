"""Batched matrix products, as one contraction."""

import math

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.registry import lowers
from nnkiln.compiler.lowering.weighted import multiply, prepare, reshape_weights
from nnkiln.graph.sizes import is_long
from nnkiln.ops import Node
from nnkiln.ops.families.matmul import TENSORFLOW_MATMUL, matmul_arithmetic, operand_axes


@lowers("BATCH_MATMUL", TENSORFLOW_MATMUL)
def _batch_matmul(node: Node, lowering: Lowering) -> None:
    left_axes, right_axes = operand_axes(node)
    *outer, columns = node.output.shape
    left = lowering.input(0).transposed(left_axes)
    operands = prepare(lowering, matmul_arithmetic(node), left, lowering.input(1))
    depth = left.shape[-1]
    # The innermost batch axes that share one right matrix only add rows to the left one.
    right = operands.weights.transposed(right_axes)
    right_batch = (1,) * (len(outer) + 1 - len(right.shape)) + right.shape[:-2]
    split = max((axis + 1 for axis, size in enumerate(right_batch) if is_long(size)), default=0)
    batch, rows = math.prod(outer[:split]), math.prod(outer[split:])
    right = right.broadcast_to((*outer[:split], *right_batch[split:], columns, depth))

    def finish(total: Expr, n: Expr, row: Expr, column: Expr) -> Expr:
        at = (*ir.unravel(n, outer[:split]), *ir.unravel(row, outer[split:]))[-len(left.shape) + 1 :]
        return operands.finish(total, [index % size for index, size in zip(at, left.shape, strict=False)], column)

    multiply(
        lowering,
        lowering.output(0, (batch, rows, columns)),
        lowering.reshape(operands.input.broadcast_to((*outer, depth)), (batch, rows, depth)),
        reshape_weights(lowering, right, (batch, columns, depth)),
        finish,
        operands.options,
    )
