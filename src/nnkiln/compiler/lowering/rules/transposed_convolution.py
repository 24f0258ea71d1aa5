"""Transposed convolutions, as plain ones.

Output pixels that lie a whole number of strides apart are in one phase: they meet the same taps, one stride apart.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, View
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.registry import lowers
from nnkiln.compiler.lowering.weighted import Operands, prepare, reshape_weights
from nnkiln.compiler.lowering.windows import convolve
from nnkiln.ops import Node
from nnkiln.ops.families.transposed_convolution import WITH_BIAS, transposed
from nnkiln.ops.windows import Slide, stepped_shape

_FEWEST_CHANNELS = 8  # that fill a vector
_MOST_KERNELS = 9
_MOST_PHASES = 256  # that are compiled one by one


def _has_few_phases(node: Node) -> bool:
    return math.prod(min(slide.stride, slide.pixels) for slide in transposed(node).window) <= _MOST_PHASES


def _merges_phases(node: Node) -> bool:
    layer = transposed(node)
    shares_zero_point = np.unique(layer.arithmetic.weights.quantization.zero_points).size == 1
    if not (node.input(1).size and shares_zero_point and all(slide.dilation == 1 for slide in layer.window)):
        return False
    if not _has_few_phases(node):  # the filled filter is then no larger than the filter or the output
        return all(slide.stride <= max(slide.taps, slide.pixels) for slide in layer.window)
    phases = math.prod(slide.stride for slide in layer.window)
    merging_pays = phases > _MOST_KERNELS or (phases > 1 and node.output.shape[-1] < _FEWEST_CHANNELS)
    has_no_gaps = all(slide.taps >= slide.stride for slide in layer.window)
    return node.constant(1) is not None and merging_pays and has_no_gaps


def _has_few_kernels(node: Node) -> bool:
    return _has_few_phases(node) or _merges_phases(node)


@lowers("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", WITH_BIAS, when=_has_few_kernels)
def _transposed_convolution(node: Node, lowering: Lowering) -> None:
    layer = transposed(node)
    x, _, bias = layer.positions
    operands = prepare(lowering, layer.arithmetic, lowering.input(x), lowering.input(1), lowering.optional(bias))
    operands = replace(operands, weights=operands.weights.transposed(layer.weight_axes))
    if _merges_phases(node):
        _phases_as_channels(lowering, operands, layer.window)
    else:
        _phase_by_phase(lowering, operands, layer.window)


def _phase_by_phase(lowering: Lowering, operands: Operands, window: Sequence[Slide]) -> None:
    for phases in itertools.product(*(range(min(slide.stride, slide.pixels)) for slide in window)):
        output, weights, slides = lowering.output(), operands.weights, []
        for axis, (slide, phase) in enumerate(zip(window, phases, strict=True), start=1):
            taps, forward = _phase(slide, phase)
            output = output.sliced(axis, phase, forward.steps, slide.stride)
            weights = weights.sliced(axis, taps.start, len(taps), taps.step)
            slides.append(forward)
        convolve(lowering, output, replace(operands, weights=weights), slides)


def _phase(slide: Slide, phase: int) -> tuple[range, Slide]:
    """The taps that reach the output pixels phase, phase + stride and so on, last first, and their slide."""
    stride, dilation, reach = slide.stride, slide.dilation, phase + slide.padding
    common = math.gcd(stride, dilation)
    last = next((tap for tap in reversed(range(slide.taps)) if (reach - tap * dilation) % stride == 0), -1)
    taps, count = range(last, -1, -stride // common), -((phase - slide.pixels) // stride)
    return taps, Slide(slide.steps, count, len(taps), 1, dilation // common, (last * dilation - reach) // stride)


def _filters_by_phase(lowering: Lowering, weights: View, strides: Sequence[int], zero_point: int) -> View:
    """Each phase's taps, last first, one set of channels after another. The filter is filled up to whole strides."""
    channels, *sizes, depth = weights.shape
    counts = [-(-size // stride) for size, stride in zip(sizes, strides, strict=True)]
    if weights.value is not None:
        borders = [(0, 0), *((0, -size % stride) for size, stride in zip(sizes, strides, strict=True)), (0, 0)]
        filled = np.pad(weights.value, borders, constant_values=zero_point)
        by_phase = [
            filled[(slice(None), *(slice(at - step, None, -step) for at, step in zip(phases, strides, strict=True)))]
            for phases in np.ndindex(*strides)
        ]
        return View.constant(np.concatenate(by_phase))

    def element(merged: Expr, *at: Expr) -> Expr:
        axes = zip(counts, at, strides, ir.unravel(merged // channels, strides), strict=False)
        taps = [(count - 1 - tap) * stride + phase for count, tap, stride, phase in axes]
        return weights.get([merged % channels, *taps, at[-1]], zero_point)

    return lowering.compute(weights.dtype, (math.prod(strides) * channels, *counts, depth), element)


def _phase_groups(slide: Slide, is_float: bool) -> list[tuple[range, int]]:
    """Phases that share a convolution, and how many filled taps they skip: NaN times a filled zero would spread."""
    complete = slide.taps % slide.stride
    if not (is_float and complete):
        return [(range(slide.stride), 0)]
    return [(range(complete), 0), (range(complete, slide.stride), 1)]


def _phases_as_channels(lowering: Lowering, operands: Operands, window: Sequence[Slide]) -> None:
    """One convolution has a set of channels for each phase."""
    output, channels, strides = lowering.output(), operands.weights.shape[0], [slide.stride for slide in window]
    slides = []
    for slide in window:
        taps, steps = -(-slide.taps // slide.stride), -(-(slide.pixels + slide.padding) // slide.stride)
        slides.append(Slide(slide.steps, steps, taps, padding=taps - 1))
    zero_point = np.ravel(operands.options.get("weight_zero_points", 0))[:1]
    filters = _filters_by_phase(lowering, operands.weights, strides, int(zero_point[0]))
    filters = reshape_weights(lowering, filters, (*strides, channels, *filters.shape[1:]))
    merged = replace(
        operands,
        finish=lambda total, at, channel: operands.finish(total, at, channel % channels),
        options={**operands.options, "weight_zero_points": zero_point},
    )
    blocks = lowering.temporary(output.dtype, stepped_shape(output.shape[0], slides, math.prod(strides) * channels))
    rank, is_float = len(window), operands.input.type.is_float
    for group in itertools.product(*(_phase_groups(slide, is_float) for slide in window)):
        weights, part, forward = filters, lowering.reshape(blocks, (*blocks.shape[:-1], *strides, channels)), []
        for axis, (slide, (phases, skipped)) in enumerate(zip(slides, group, strict=True)):
            weights = weights.sliced(axis, phases.start, len(phases))
            weights = weights.sliced(rank + 1 + axis, skipped, slide.taps - skipped)
            part = part.sliced(rank + 1 + axis, phases.start, len(phases))
            forward.append(replace(slide, taps=slide.taps - skipped, padding=slide.padding - skipped))
        count = math.prod(weights.shape[: rank + 1])
        weights = reshape_weights(lowering, weights, (count, *weights.shape[rank + 1 :]))
        in_place = part.reshaped((*blocks.shape[:-1], count))
        sums = in_place or lowering.temporary(output.dtype, (*blocks.shape[:-1], count))
        convolve(lowering, sums, replace(merged, weights=weights), forward)
        if not in_place:
            lowering.copy(part, lowering.reshape(sums, part.shape))

    def element(n: Expr, *at: Expr) -> Expr:
        places = [(pixel + slide.padding, slide.stride) for pixel, slide in zip(at, window, strict=False)]
        phase = ir.ravel([place % stride for place, stride in places], strides)
        return blocks[(n, *(place // stride for place, stride in places), phase * channels + at[-1])]

    lowering.map(output, element)
