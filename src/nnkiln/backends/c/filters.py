"""Convolutions and dense layers, in the vectors that GCC and Clang have for any CPU.

Inputs are stored as float32, or as int32 less their zero point, with their padding around them.
"""

import math

import numpy as np

from nnkiln.backends.c.function import Function
from nnkiln.compiler import ir
from nnkiln.compiler.ir import Buffer, Contraction, Depthwise, Expr, Filter, Map, Type, View
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.compiler.target import InputFormat
from nnkiln.compiler.zero_points import centred_weights, sum_type
from nnkiln.graph import Array, DType

_PIXELS = 6  # of a tile, whose two vectors each then fill 12 of 16 registers
_FEWEST_LANES = 4
_MOST_TAPS = 64  # to spell out

_MULTIPLY = """FUSED static void {name}(const {t} *const *pixels, const int32_t *taps, int count, int depth,
                       const {t} *weights, {t} *sums) {{
  typedef {t} vector __attribute__((vector_size({size}), aligned(4)));
  FUSE
  vector {zeros}, *out = (vector *)sums;
  for (int tap = 0; tap < count; ++tap) {{
    const {t} {starts};
    for (int k = 0; k < depth; ++k, weights += {width}) {{
      vector low = ((const vector *)weights)[0], high = ((const vector *)weights)[1];
{steps}
    }}
  }}
{stores}
}}"""


def input_format(kernel: Filter) -> InputFormat | None:
    """None leaves it a plain Map. That suits a few pixels, for which narrow weights are best read as they are."""
    is_float = kernel.accumulator.type is Type.F32 and kernel.input.type is Type.F32
    is_narrow = kernel.input.type is Type.I32 and kernel.input.dtype.bits <= 16 and sum_type(kernel) is Type.I32
    if isinstance(kernel, Contraction):
        has_many_pixels = math.prod(kernel.output.shape[:3]) >= _PIXELS
        is_suited = kernel.weights.shape[0] == 1 and (has_many_pixels or kernel.weights.dtype is DType.FLOAT32)
    else:
        is_suited = math.prod(kernel.taps) <= _MOST_TAPS
    if not (is_suited and kernel.weights.is_constant and kernel.weights.size and (is_float or is_narrow)):
        return None
    return InputFormat(DType.FLOAT32 if is_float else DType.INT32, kernel.input_zero_point, halo=True)


def spelled_out(kernel: Depthwise) -> Map:
    """A depthwise filter as a Map with no loop over its taps, so that channels are its innermost one."""
    batch, y, x, channel = kernel.indices
    weights = View.constant(centred_weights(kernel).astype(kernel.input.dtype.numpy))
    row, column = _corner(kernel, y, x)
    (down, across), source = kernel.window.dilation, channel // kernel.multiplier
    first, *others = (
        kernel.input[batch, row + i * down, column + j * across, source] * weights[i, j, channel]
        for i, j in np.ndindex(*kernel.taps)
    )
    value = substitute(kernel.value, {kernel.accumulator: sum(others, first).cast(kernel.accumulator.type)})
    return Map(output=kernel.output, indices=kernel.indices, value=value)


def _corner(kernel: Filter, y: Expr, x: Expr) -> tuple[Expr, Expr]:
    (down, across), (above, left) = kernel.window.stride, kernel.window.padding
    return y * down - above, x * across - left


def print_contraction(f: Function, kernel: Contraction, lanes: int) -> None:
    """A few pixels at a time meet each panel of weights in turn."""
    source, shape, type = kernel.input, kernel.output.shape, kernel.input.type
    pixels, channels = math.prod(shape[:3]), shape[3] // kernel.groups
    while lanes > _FEWEST_LANES and channels <= lanes:
        lanes //= 2
    width = 2 * lanes
    rows, panels = _PIXELS if pixels > 2 else 1, -(-channels // width)
    (down, across), products = kernel.window.dilation, math.prod(kernel.taps) * kernel.depth
    steps = [i * down * source.strides[1] + j * across * source.strides[2] for i, j in np.ndindex(*kernel.taps)]
    taps, weights = Buffer.constant(np.array(steps, np.int32)), Buffer.constant(_in_panels(kernel, width))
    f.line(f"const {f.dialect.type_name(type)} *pixels[{rows}];")
    f.line(f"{f.dialect.type_name(type)} sums[{rows * width}];")

    with f.loop(kernel.groups) as group, f.loop(-(-pixels // rows)) as tile:
        with f.loop(rows) as row:
            batch, y, x = ir.unravel(ir.minimum(tile * rows + row, pixels - 1), shape[:3])
            start = source.offset_of((batch, *_corner(kernel, y, x), group * kernel.depth))
            f.line(f"pixels[{f.value(row)}] = {f.pointer(source.buffer)} + {f.value(start)};")
        with f.loop(panels) as panel:
            first = f"{f.pointer(weights)} + {f.value((group * panels + panel) * (products * width))}"
            arguments = "pixels", f.pointer(taps), str(len(steps)), str(kernel.depth), first, "sums"
            f.line(f"{f.dialect.helper(*_multiply(f.dialect.type_name(type), rows, lanes), *arguments)};")
            f.uncounted += 8 * rows * products
            with f.loop(rows) as row, f.when(tile * rows + row < pixels):
                pixel = f.variable(Type.I32, f.value(tile * rows + row), (0, pixels - 1))
                place = ir.unravel(pixel, shape[:3])
                left = width if channels % width == 0 else f.value(ir.minimum(channels - panel * width, width))
                with f.block(f"for (int lane = 0; lane < {left}; ++lane)"):
                    lowest, total = f.value(group * channels + panel * width), f"sums[{f.value(row * width)} + lane]"
                    channel = f.variable(Type.I32, f"{lowest} + lane", (0, shape[3] - 1))
                    f.known[kernel.accumulator] = f.declare(kernel.accumulator.type, total)
                    known = dict(zip(kernel.indices, (*place, channel), strict=True))
                    f.store(kernel.output.buffer, substitute(kernel.offset, known), substitute(kernel.value, known))


def _in_panels(kernel: Contraction, width: int) -> Array:
    """[group, panel, tap and input channel, lane]"""
    by_group = centred_weights(kernel).reshape(kernel.groups, kernel.output.shape[3] // kernel.groups, -1)
    filled = np.pad(by_group, [(0, 0), (0, -by_group.shape[1] % width), (0, 0)])
    panels = filled.reshape(kernel.groups, -1, width, filled.shape[2]).swapaxes(2, 3)
    return np.ascontiguousarray(panels, kernel.input.dtype.numpy)


def _multiply(element: str, rows: int, lanes: int) -> tuple[str, str]:
    """Its name and its definition."""
    name, each = f"multiply_{element}_{rows}x{2 * lanes}", range(rows)
    return name, _MULTIPLY.format(
        name=name,
        t=element,
        size=4 * lanes,
        width=2 * lanes,
        zeros=", ".join(f"low{r} = {{0}}, high{r} = {{0}}" for r in each),
        starts=", ".join(f"*x{r} = pixels[{r}] + taps[tap]" for r in each),
        steps="\n".join(f"      low{r} += low * x{r}[k], high{r} += high * x{r}[k];" for r in each),
        stores="\n".join(f"  *out++ = low{r}, *out++ = high{r};" for r in each),
    )
