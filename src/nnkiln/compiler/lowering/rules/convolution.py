"""Convolutions, as contractions and depthwise filters."""

from collections.abc import Sequence
from dataclasses import replace

from nnkiln.compiler.ir import View
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.registry import lowers
from nnkiln.compiler.lowering.weighted import prepare
from nnkiln.compiler.lowering.windows import convolve
from nnkiln.graph.sizes import same
from nnkiln.ops import Node
from nnkiln.ops.families.convolution import convolution_arithmetic, convolution_window, volume_arithmetic, volume_window
from nnkiln.ops.windows import Slide


@lowers("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(node: Node, lowering: Lowering) -> None:
    zero = node.input(0).zero_point if node.input(0).dtype.is_integer else 0
    x, slides = _without_border(lowering, lowering.input(0), convolution_window(node), zero)
    operands = prepare(lowering, convolution_arithmetic(node), x, lowering.input(1), lowering.optional(2))
    convolve(lowering, lowering.output(), operands, slides, depthwise=node.name == "DEPTHWISE_CONV_2D")


def _without_border(lowering: Lowering, x: View, slides: Sequence[Slide], zero: int) -> tuple[View, Sequence[Slide]]:
    """The image from before a PAD, with the slides moved to suit, if the border is one that adds nothing to a sum."""
    padded = lowering.padded.get(x)
    if padded is None or padded.fill != zero or not same(padded.source.shape[::3], x.shape[::3]):
        return x, slides
    borders = zip(slides, padded.source.shape[1:3], padded.before[1:3], strict=True)
    return padded.source, [
        replace(slide, pixels=size, padding=slide.padding + before) for slide, size, before in borders
    ]


@lowers("CONV_3D")
def _conv_3d(node: Node, lowering: Lowering) -> None:
    operands = prepare(lowering, volume_arithmetic(node), lowering.input(0), lowering.input(1), lowering.optional(2))
    operands = replace(operands, weights=operands.weights.transposed((4, 0, 1, 2, 3)))
    convolve(lowering, lowering.output(), operands, volume_window(node))
