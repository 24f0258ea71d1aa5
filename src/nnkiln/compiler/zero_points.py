"""The algebra that takes zero points and biases out of a filter's inner loop.

With z the input's zero point and c a channel's, a filter's sum is

    bias + Σ (x − z)(w − c)  =  Σ x·(w − c)  +  (bias − z Σ (w − c))

So a kernel multiplies inputs as they are stored by centred weights, and starts each sum from a constant. A tap off the
image must then read z. Where the centred weights fit the instruction only as w − c + r, it also takes off r Σ x.
"""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from nnkiln.compiler.ir import Depthwise, Filter, Op, Type, variable
from nnkiln.compiler.ir.rewrite import constants_along, substitute, walk
from nnkiln.graph import Array
from nnkiln.graph.sizes import is_symbolic

_FilterT = TypeVar("_FilterT", bound=Filter)


def sum_type(kernel: Filter) -> Type:
    """The narrowest that holds every whole sum."""
    accumulator = kernel.accumulator
    return Type.I32 if accumulator.type is Type.I64 and accumulator.within(*Type.I32.limits) else accumulator.type


def weight_bounds(kernel: Filter) -> tuple[int, int]:
    """Of centred integer weights."""
    least, greatest = kernel.weights.buffer.bounds
    return least - int(kernel.weight_zero_points.max()), greatest - int(kernel.weight_zero_points.min())


def centred_weights(kernel: Filter) -> Array:
    """w − c, for constant weights."""
    weights = kernel.weights.value
    assert weights is not None
    if not kernel.weight_zero_points.any() or weights.dtype.kind == "f":
        return weights
    points = kernel.weight_zero_points.astype(np.int32)
    return np.asarray(
        weights.astype(np.int32) - (points if isinstance(kernel, Depthwise) else points.reshape(-1, 1, 1, 1))
    )


def input_share(kernel: Filter, centred: Array, zero_point: int) -> Array:
    """−z Σ (w − c), for each channel of each set of weights. `zero_point` is z as the kernel reads its input."""
    return np.asarray(-zero_point * centred.sum((0, 1) if isinstance(kernel, Depthwise) else (2, 3, 4), np.int64))


def initial_sums(kernel: _FilterT, centred: Array | None) -> tuple[_FilterT, Array]:
    """What each channel's sum starts from, and `kernel` with an accumulator that includes the bias.

    `centred` is None if the weights come at run time, and the input must then be stored centred.
    """
    initial = np.zeros(kernel.output.shape[3], np.int32)
    if kernel.accumulator.type is not Type.I64:
        kernel, initial = split_bias(kernel)
    if kernel.input_zero_point and centred is not None:
        initial = (initial + input_share(kernel, centred, kernel.input_zero_point)).astype(np.int32)
    return kernel, initial


def split_bias(kernel: _FilterT) -> tuple[_FilterT, Array]:
    """`kernel` with each channel's sum starting from its constant bias, which saves an add; and those biases."""
    channel, total = kernel.indices[3], kernel.accumulator
    biases = np.zeros(channel.extent, total.type.numpy)
    users = [node for node in walk(kernel.value) if total in node.args]
    if len(users) != 1 or (biased := users[0]).op not in (Op.ADD, Op.LINEAR):
        return kernel, biases
    terms, offset = biased.linear() if biased.op is Op.LINEAR else (dict.fromkeys(biased.args, 1), 0)
    if is_symbolic(offset, *terms.values()):
        return kernel, biases
    if terms.pop(total) != 1 or list(terms.values()) not in ([], [1]) or not (terms or offset):
        return kernel, biases
    for term in terms:
        if (row := constants_along(term, channel)) is None:
            return kernel, biases
        biases += row.astype(biases.dtype)
    accumulator = variable(total.type, biased.bounds)
    value = substitute(kernel.value, {biased: accumulator})
    return replace(kernel, accumulator=accumulator, value=value), biases + offset
