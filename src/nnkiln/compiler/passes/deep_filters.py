"""A filter keeps one running total for each output, which drifts in float32 as `ir/sums.py` says. Deep ones are cut."""

import itertools
import math
from dataclasses import replace

from nnkiln.compiler.ir import Buffer, Contraction, Filter, Kernel, Map, Type, View
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.graph import DType

_MOST_PRODUCTS = 5000  # even if all are equal, their sum is then within 1e-4
_MOST_SLICES = 64


def with_short_sums(kernel: Kernel) -> list[Kernel]:
    """Filters over slices of the input's channels, each adding to the one before; or a Map, where that cannot be."""
    if not isinstance(kernel, Filter) or (isinstance(kernel, Contraction) and kernel.stored):
        return [kernel]
    taps = math.prod(kernel.taps)
    if kernel.accumulator.type is not Type.F32 or taps * kernel.depth <= _MOST_PRODUCTS:
        return [kernel]
    widest = _MOST_PRODUCTS // taps
    if not isinstance(kernel, Contraction) or kernel.groups > 1 or kernel.depth > _MOST_SLICES * widest:
        return [kernel.as_map()]
    count = -(-kernel.depth // widest)
    slices: list[Map] = []
    for start, end in itertools.pairwise(kernel.depth * k // count for k in range(count + 1)):
        total = kernel.accumulator + slices[-1].output[kernel.indices] if slices else kernel.accumulator
        part = replace(
            kernel,
            input=kernel.input.sliced(3, start, end - start),
            weights=kernel.weights.sliced(4, start, end - start),
        )
        if end < kernel.depth:
            so_far = View.dense(Buffer(DType.FLOAT32, kernel.output.size), kernel.output.shape)
            slices.append(replace(part, output=so_far, value=total))
        else:
            slices.append(replace(part, value=substitute(kernel.value, {kernel.accumulator: total})))
    return [*slices]
