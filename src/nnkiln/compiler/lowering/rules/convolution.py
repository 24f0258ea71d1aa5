"""Convolutions, as contractions and depthwise filters."""

from collections.abc import Sequence
from dataclasses import replace

from nnkiln.compiler.ir import View, Window
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.registry import lowers
from nnkiln.compiler.lowering.weighted import prepare
from nnkiln.ops import Node
from nnkiln.ops.families.convolution import convolution_arithmetic, convolution_window
from nnkiln.ops.windows import Slide


def live_window(window: Sequence[Slide], weights: View) -> tuple[Window, View]:
    """The window of OHWI `weights`, and those weights, less the taps at the edges that only ever meet padding."""
    paddings = []
    for axis, slide in enumerate(window, start=1):
        first = min(slide.live_taps.start, slide.padding // slide.dilation)
        weights = weights.sliced(axis, first, max(slide.live_taps.stop - first, 0))
        paddings.append(slide.padding - first * slide.dilation)
    rows, columns = window
    return Window((rows.stride, columns.stride), (rows.dilation, columns.dilation), (paddings[0], paddings[1])), weights


def _without_border(lowering: Lowering, x: View, window: Sequence[Slide], zero: int) -> tuple[View, Sequence[Slide]]:
    """The image from before a PAD, with the window moved to suit, if the border is one that adds nothing to a sum."""
    padded = lowering.padded.get(x)
    if padded is None or padded.fill != zero or padded.source.shape[::3] != x.shape[::3]:
        return x, window
    borders = zip(window, padded.source.shape[1:3], padded.before[1:3], strict=True)
    return padded.source, [
        replace(slide, pixels=size, padding=slide.padding + before) for slide, size, before in borders
    ]


@lowers("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(node: Node, lowering: Lowering) -> None:
    zero = node.input(0).zero_point if node.input(0).dtype.is_integer else 0
    x, slides = _without_border(lowering, lowering.input(0), convolution_window(node), zero)
    operands = prepare(lowering, convolution_arithmetic(node), x, lowering.input(1), lowering.optional(2))
    window, weights = live_window(slides, operands.weights)
    emit, weights = (
        (lowering.contraction, weights) if node.name == "CONV_2D" else (lowering.depthwise, weights.at(0, 0))
    )
    emit(
        lowering.output(),
        operands.input,
        weights,
        lambda total, *at: operands.finish(total, at, at[3]),
        window=window,
        **operands.options,
    )
