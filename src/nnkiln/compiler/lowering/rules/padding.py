"""Each element of a padded tensor is read from its place in the input, or is the fill."""

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op
from nnkiln.compiler.lowering import Lowering, Padded, lowers
from nnkiln.compiler.lowering.movement import only_element
from nnkiln.graph.sizes import same
from nnkiln.ops import Node
from nnkiln.ops.families.padding import borders, dilations, mirror_skip
from nnkiln.ops.movement import stored_zero


@lowers("PAD", "PADV2")
def _pad(node: Node, lowering: Lowering) -> None:
    source = lowering.input(0)
    if same(source.shape, node.output.shape):
        lowering.bind(source)
        return
    before = borders(node, 1, len(source.shape))[0]
    fill = only_element(node, lowering, 2) if node.optional(2) else ir.const(stored_zero(node.output), source.type)
    output = lowering.map(
        lowering.output(), lambda *at: source.get([i - width for i, width in zip(at, before, strict=True)], fill)
    )
    if fill.op is Op.CONST and source.buffer.role is not ir.Role.STATE:
        lowering.padded[output] = Padded(source, before, fill.attr)


@lowers("MIRROR_PAD")
def _mirror_pad(node: Node, lowering: Lowering) -> None:
    source, repeat = lowering.input(0), 1 - mirror_skip(node)
    before = borders(node, 1, len(source.shape))[0]

    def mirrored(index: Expr, width: int, extent: int) -> Expr:
        index = ir.maximum(index - width, width - repeat - index) if width else index
        return ir.clamp(ir.minimum(index, 2 * (extent - 1) + repeat - index), 0, extent - 1)

    lowering.map(lowering.output(), lambda *at: source[list(map(mirrored, at, before, source.shape))])


@lowers("DILATE")
def _dilate(node: Node, lowering: Lowering) -> None:
    source, fill = lowering.input(0), only_element(node, lowering, 2)
    spread = lowering.map(lowering.output(), lambda *_: fill)
    for axis, step in enumerate(dilations(node)):
        spread = spread.sliced(axis, 0, source.shape[axis], step)
    lowering.copy(spread, source)
