"""FULLY_CONNECTED, as one matrix product."""

from nnkiln.compiler.ir import View
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.registry import lowers
from nnkiln.compiler.lowering.stored_products import multiply_stored
from nnkiln.compiler.lowering.weighted import as_signed, multiply, multiply_by_blocks, prepare, reshape_weights
from nnkiln.graph.sizes import at_most
from nnkiln.ops import Node
from nnkiln.ops.families.fully_connected import SHUFFLED_TILE, fully_connected_arithmetic, is_shuffled, row_count
from nnkiln.ops.weighted import Fixed, Hybrid

# With few rows, a float for each row and block is less to move than the weights as floats would be.
_BLOCK_ELEMENTS_PER_ROW = 4


@lowers("FULLY_CONNECTED")
def _fully_connected(node: Node, lowering: Lowering) -> None:
    rows, (channels, depth) = row_count(node), node.input(1).shape
    x = lowering.reshape(lowering.input(0), (rows, depth))
    arithmetic, output = fully_connected_arithmetic(node), lowering.output(0, (rows, channels))
    if not isinstance(arithmetic, Fixed) and multiply_stored(lowering, arithmetic, output, x, lowering.optional(2)):
        return
    weights = lowering.input(1)
    if is_shuffled(node):
        weights = _unshuffled(lowering, weights)
        strips = lowering.reshape(x, (rows, depth // SHUFFLED_TILE[1], SHUFFLED_TILE[1])).transposed((1, 0, 2))
        lowering.map(lowering.output(1, strips.shape), lambda *at: strips[at] ^ 0x80)
    if isinstance(arithmetic, Hybrid) and at_most(
        _BLOCK_ELEMENTS_PER_ROW * rows, arithmetic.weights.quantization.block_size
    ):
        multiply_by_blocks(lowering, arithmetic, output, x, weights, lowering.optional(2))
        return
    operands = prepare(lowering, arithmetic, x, weights, lowering.optional(2))
    multiply(
        lowering,
        output,
        operands.input,
        operands.weights,
        lambda total, row, channel: operands.finish(total, [row], channel),
        operands.options,
    )


def _unshuffled(lowering: Lowering, weights: View) -> View:
    (channels, depth), (height, width) = weights.shape, SHUFFLED_TILE
    tiles = lowering.reshape(as_signed(lowering, weights), (channels // height, depth // width, height, width))
    return reshape_weights(lowering, tiles.transposed((0, 2, 1, 3)), weights.shape)
