"""Turns slides over two or three axes into the two-dimensional filters that back ends implement."""

from collections.abc import Sequence
from dataclasses import replace

from nnkiln.compiler.ir import Expr, View, Window
from nnkiln.compiler.lowering.emitter import Emitter
from nnkiln.compiler.lowering.weighted import Operands, reshape_weights
from nnkiln.graph.sizes import larger
from nnkiln.ops.windows import Slide


def convolve(
    emitter: Emitter, output: View, operands: Operands, slides: Sequence[Slide], depthwise: bool = False
) -> None:
    """The weights are [output channels, *taps, input channels], or [1, *taps, output channels] if `depthwise`."""
    operands, slides = _trimmed(operands, slides)
    if len(slides) == 3:
        _convolve_volume(emitter, output, operands, slides)
        return
    rows, columns = slides
    emit = emitter.depthwise if depthwise else emitter.contraction
    emit(
        output,
        operands.input,
        operands.weights.at(0, 0) if depthwise else operands.weights,
        lambda total, *at: operands.finish(total, at[:1], at[3]),
        window=Window(
            (rows.stride, columns.stride), (rows.dilation, columns.dilation), (rows.padding, columns.padding)
        ),
        **operands.options,
    )


def _trimmed(operands: Operands, slides: Sequence[Slide]) -> tuple[Operands, list[Slide]]:
    """The same sums without the outer taps that meet only padding, and with no negative padding."""
    x, weights, trimmed = operands.input, operands.weights, []
    for axis, slide in enumerate(slides, start=1):
        live = slide.live_taps
        padding = slide.padding - live.start * slide.dilation if live else 0
        skipped = larger(-padding, 0)
        x, weights = x.sliced(axis, skipped, slide.pixels - skipped), weights.sliced(axis, live.start, len(live))
        trimmed.append(replace(slide, pixels=x.shape[axis], taps=len(live), padding=padding + skipped))
    return replace(operands, input=x, weights=weights), trimmed


def _convolve_volume(emitter: Emitter, output: View, operands: Operands, slides: Sequence[Slide]) -> None:
    """The planes that an output plane sums over are laid side by side as channels, and output planes become a batch."""
    x, planes = operands.input, slides[0]
    batch, _, height, width, depth = x.shape

    def stacked(n: Expr, step: Expr, row: Expr, column: Expr, tap: Expr, channel: Expr) -> Expr:
        plane = step * planes.stride + tap * planes.dilation - planes.padding
        return x.get((n, plane, row, column, channel), operands.options.get("input_zero_point", 0))

    images = emitter.compute(x.dtype, (batch, planes.steps, height, width, planes.taps, depth), stacked)
    images = emitter.reshape(images, (*images.shape[:4], planes.taps * depth))
    weights = operands.weights.transposed((0, 2, 3, 1, 4))
    weights = reshape_weights(emitter, weights, (*weights.shape[:3], planes.taps * depth))

    def emit(output: View, images: View, first: int) -> None:
        def finish(total: Expr, at: Sequence[Expr], channel: Expr) -> Expr:
            return operands.finish(total, [at[0] // planes.steps + first], channel)

        convolve(emitter, output, Operands(images, weights, finish, operands.options), slides[1:])

    if merged := output.reshaped((batch * planes.steps, *output.shape[2:])):
        emit(merged, emitter.reshape(images, (merged.shape[0], *images.shape[2:])), 0)
    else:
        for n in range(batch):
            emit(output.at(0, n), images.at(0, n), n)
