"""How a filter slides over an image, one axis at a time: the geometry of convolution and pooling."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from nnkiln.graph import Array, Shape
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import is_symbolic, larger
from nnkiln.ops.node import Node

_LONGEST_STEP = (1 << 15) - 1  # LiteRT keeps strides and dilations in 16 bits
_LONGEST_SPAN = 1 << 29  # so that no index leaves 32 bits
_SHORT_SPAN = 128  # pixels. A longer filter that is mostly off the image needs the sizes themselves.


@frozen
class Slide:
    """At step s, tap t of the filter lies on pixel s × stride + t × dilation − padding, which may be off the image."""

    pixels: int
    steps: int
    taps: int
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    @property
    def live_taps(self) -> range:
        """The taps outside this range never lie on the image."""
        span = (self.taps - 1) * self.dilation
        if is_symbolic(self.pixels, self.steps, self.padding) and (span <= _SHORT_SPAN or span <= 2 * self.pixels):
            return range(self.taps)
        first = -((self.padding - (self.steps - 1) * self.stride) // -self.dilation)
        return range(max(first, 0), min((self.pixels - 1 + self.padding) // self.dilation + 1, self.taps))

    def contacts(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap that meets the image, with the steps at which it does and the pixels that it meets."""
        for tap in self.live_taps:
            shift = tap * self.dilation - self.padding
            first, last = max(-(shift // self.stride), 0), min((self.pixels - 1 - shift) // self.stride, self.steps - 1)
            if first <= last:
                pixels = slice(first * self.stride + shift, last * self.stride + shift + 1, self.stride)
                yield tap, slice(first, last + 1), pixels

    def counts(self) -> Array:
        """How many taps lie on the image at each step."""
        counts = np.zeros(self.steps, np.int64)
        for _, steps, _ in self.contacts():
            counts[steps] += 1
        return counts


def slide(node: Node, padding: str, pixels: int, taps: int, stride: int, dilation: int = 1) -> Slide:
    """The slide with TensorFlow's SAME or VALID padding, whose odd pixel goes after the image."""
    node.require(padding in ("SAME", "VALID"), f"the padding {padding} is neither SAME nor VALID")
    for name, size in (("filter size", taps), ("stride", stride), ("dilation", dilation)):
        node.require(size > 0, f"a {name} is {size}, but must be positive")
    span = (taps - 1) * dilation + 1
    if max(stride, dilation) > _LONGEST_STEP or span > _LONGEST_SPAN:
        node.refuse(f"a filter of {taps} with a stride of {stride} and a dilation of {dilation} is too large")
    reach = pixels + stride - (1 if padding == "SAME" else span)
    node.require(reach > -stride, f"a filter that spans {span} pixels does not fit an image of {pixels}")
    steps = max(reach // stride, 0)
    return Slide(pixels, steps, taps, stride, dilation, larger((steps - 1) * stride + span - pixels, 0) // 2)


def slides(node: Node, pixels: Sequence[int], taps: Sequence[int]) -> tuple[Slide, ...]:
    """The slides that the usual options give over height and width, or over depth, height and width."""
    options = node.options
    return tuple(
        slide(node, options["padding"], size, count, options[f"stride_{a}"], options.get(f"dilation_{a}_factor", 1))
        for a, size, count in zip("dhw"[-len(pixels) :], pixels, taps, strict=True)
    )


def contacts(window: Sequence[Slide]) -> Iterator[tuple[Shape, tuple[slice, ...], tuple[slice, ...]]]:
    """`Slide.contacts` over several axes. The slices index arrays that have a leading batch axis."""
    for contact in itertools.product(*(list(axis.contacts()) for axis in window)):
        tap, steps, pixels = zip(*contact, strict=True)
        yield tap, (slice(None), *steps), (slice(None), *pixels)


def stepped_shape(batch: int, window: Sequence[Slide], channels: int) -> Shape:
    return (batch, *(axis.steps for axis in window), channels)
