"""Another shape or order of axes is another view of the same buffer."""

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.ops import Node
from nnkiln.ops.families.reshaping import TENSORFLOW_BROADCAST, measurement, permutation


@lowers("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "DENSIFY")
def _reshape(node: Node, lowering: Lowering) -> None:
    lowering.bind(lowering.input(0))


@lowers("TRANSPOSE")
def _transpose(node: Node, lowering: Lowering) -> None:
    lowering.bind(lowering.input(0).transposed(permutation(node)))


@lowers("BROADCAST_TO", TENSORFLOW_BROADCAST)
def _broadcast_to(node: Node, lowering: Lowering) -> None:
    lowering.bind(lowering.input(0).broadcast_to(node.output.shape))


@lowers("BROADCAST_ARGS")
def _broadcast_args(node: Node, lowering: Lowering) -> None:
    shapes = lowering.input(0), lowering.input(1)

    def size(axis: Expr) -> Expr:
        a, b = (sizes.get([axis - (node.output.size - sizes.size)], 1) for sizes in shapes)
        fits = a.equals(b) | a.equals(1) | b.equals(1)
        return ir.require(fits, ir.select(a.equals(1), b, a), "the shapes do not broadcast")

    lowering.map(lowering.output(), size)


@lowers("SHAPE", "RANK")
def _measure(node: Node, lowering: Lowering) -> None:
    lowering.bind(View.constant(measurement(node)))
