"""Rounding to an MX type: each block's power of two, and then each element."""

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, Type
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.symbolic import Symbolic
from nnkiln.graph import DType
from nnkiln.ops import Node
from nnkiln.ops.families.microscaling import BLOCK_SIZE, EXPONENT_BITS, MX_ROUND, block_axis, on_grid


@lowers(MX_ROUND)
def _mx_round(node: Node, lowering: Lowering) -> None:
    x, axis, m = lowering.input(0), block_axis(node), Symbolic(node, lowering, ())
    length = x.shape[axis]

    def greatest(*at: Expr) -> Expr:
        def exponent_bits(offset: Expr) -> Expr:
            place = ir.minimum(at[axis] * BLOCK_SIZE + offset, length - 1)  # a short block repeats its last element
            return x[(*at[:axis], place, *at[axis + 1 :])].bitcast(Type.I32) & EXPONENT_BITS

        return ir.reduce(Op.MAX, [BLOCK_SIZE], exponent_bits)

    blocks = (*x.shape[:axis], (length + BLOCK_SIZE - 1) // BLOCK_SIZE, *x.shape[axis + 1 :])
    powers = lowering.compute(DType.INT32, blocks, greatest)
    lowering.map(
        lowering.output(), lambda *at: on_grid(m, x[at], powers[(*at[:axis], at[axis] // BLOCK_SIZE, *at[axis + 1 :])])
    )
