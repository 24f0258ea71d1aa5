"""Each input is copied into its slice of the output. Fusion folds the copy into whatever computes that input."""

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Type, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.ops import Node
from nnkiln.ops.families.joining import join_axis, output_range, requantization


def _place(node: Node, lowering: Lowering, position: int, source: View, part: View) -> None:
    change, limits = requantization(node, position), output_range(node)

    def element(*at: Expr) -> Expr:
        x = source[at]
        if change:
            steps = ir.round_half_away((x + change.lift).cast(Type.F32) * change.scale + change.bias)
            x = ir.clamp(steps.cast(Type.I32) + node.output.zero_point, *node.output.dtype.limits)
        return x if limits is None else ir.clamp(x, *limits)

    lowering.map(part, element)


@lowers("CONCATENATION")
def _concatenation(node: Node, lowering: Lowering) -> None:
    output, axis, start = lowering.output(), join_axis(node), 0
    for position in range(len(node.inputs)):
        source = lowering.input(position)
        source = source if source.shape else source.broadcast_to([1])
        _place(node, lowering, position, source, output.sliced(axis, start, source.shape[axis]))
        start += source.shape[axis]


@lowers("PACK")
def _pack(node: Node, lowering: Lowering) -> None:
    for position in range(len(node.inputs)):
        lowering.copy(lowering.output().at(join_axis(node), position), lowering.input(position))
