"""Finds the float channels that weight decay has left at 1e-30 or so, rather than at zero.

A tensor's *reach* bounds the magnitude of each channel, for any finite input of the model. Where even that much adds
far less to each of a layer's sums than the rounding of its bias does, the layer does not need the channel.
"""

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.ops import Node
from nnkiln.ops.fused_activation import activation_range
from nnkiln.transform.economy.constant_channels import FAINT, GLANCE, filters_of

_LARGEST = DType.FLOAT32.finite_limits[1]
_UNNOTICED = 2.0**-48  # of a bias, whose own last bit is 2^-24


def layer_reach(node: Node, given: Array | None) -> Array:
    """`given` is the input's. Only faint filters are looked at, and those of a depthwise layer."""
    filters, bias = filters_of(node), node.constant(2)
    given = np.full(node.input(0).shape[-1], _LARGEST) if given is None else given
    reach = np.full(len(filters), np.inf)
    with np.errstate(all="ignore"):
        if node.name == "DEPTHWISE_CONV_2D":
            reach = np.abs(filters).sum((1, 2), np.float64) * given
        else:
            rows = np.flatnonzero((np.abs(filters[:, :, :GLANCE]) < FAINT).all((1, 2)))
            reach[rows] = np.abs(filters[rows]).sum(1, np.float64) @ given
        reach += 0 if bias is None else np.abs(bias.reshape(-1))
    return np.asarray(np.fmin(reach, min(max(map(abs, activation_range(node))), _LARGEST)))


def unnoticed(node: Node, rows: Array, reach: Array) -> Array:
    """The input channels that the filters `rows` of a layer could do without."""
    filters, bias, found = filters_of(node), node.constant(2), np.zeros(len(reach), bool)
    columns = np.flatnonzero((np.abs(filters[rows[:GLANCE]]) < FAINT).all((0, 1)))
    if bias is not None and columns.size:
        most = np.abs(filters[:, :, columns][rows]).sum(1, np.float64) * reach[columns]
        found[columns] = (most <= _UNNOTICED * np.abs(bias.reshape(-1, 1)[rows].astype(np.float64))).all(0)
    return found
