"""Gives a filter to the kind of kernel that fills a vector's lanes."""

from dataclasses import replace

from nnkiln.compiler.ir import Buffer, Contraction, Depthwise, Filter, Kernel, Map, View
from nnkiln.compiler.ir.kernels import fields_of
from nnkiln.graph.sizes import is_one, same


def as_depthwise(kernel: Kernel) -> list[Kernel]:
    """Also leaves no depth multiplier, but on a single channel."""
    if isinstance(kernel, Contraction) and is_one(kernel.depth) and same(kernel.weights.shape[:2], (1, kernel.groups)):
        weights = kernel.weights.at(4, 0).at(0, 0).transposed((1, 2, 0))
        kernel = replace(Depthwise(**fields_of(kernel, Filter)), weights=weights)
    if not isinstance(kernel, Depthwise) or kernel.input.shape[3] == 1 or kernel.multiplier == 1:
        return [kernel]
    source = kernel.input
    bounds = source.buffer.bounds if source.dtype.is_integer else None
    repeated = Buffer(source.dtype, source.size * kernel.multiplier, promised_bounds=bounds)
    repeat = Map.of(
        View.dense(repeated, (*source.shape, kernel.multiplier)), lambda *at: source[at[:4]], kernel.origins
    )
    return [repeat, replace(kernel, input=View.dense(repeated, (*source.shape[:3], kernel.output.shape[3])))]


def as_convolution(kernel: Kernel) -> list[Kernel]:
    if not isinstance(kernel, Depthwise) or kernel.input.shape[3] != 1:
        return [kernel]
    weights = kernel.weights.broadcast_to((1, 1, *kernel.weights.shape)).transposed((0, 4, 2, 3, 1))
    return [replace(Contraction(**fields_of(kernel, Filter)), weights=weights)]
