"""Builtins that are right as they stand, but that one of LiteRT's paths gets wrong on what NNAPI allows.

A model from a file keeps them, as its author saw them behave. These rules run once, on a graph fresh from NNAPI.
"""

from dataclasses import replace
from typing import Any

from nnkiln.conversion.rewriting import Replacement, Site, assign, rewrites
from nnkiln.ops.families.suppression import BOX_WITH_NMS_LIMIT, SELECT_PROPOSALS
from nnkiln.ops.values import Value, is_static


@rewrites("LOCAL_RESPONSE_NORMALIZATION", targets=["nnapi"])
def _local_response_normalization(site: Site) -> Replacement:
    """LiteRT's reference kernel leaves the last channel out of each window."""
    x, radius = site[0], int(site.options["radius"])
    channels = (x.sizes or (None,))[-1]
    if channels is None or radius >= channels:
        return None
    span = 2 * radius + 1
    squares = (x * x).reshape(1, -1, channels, 1).apply("PAD", [[0, 0], [0, 0], [radius, radius], [0, 0]])
    window: dict[str, Any] = {
        "padding": "VALID",
        "stride_h": 1,
        "stride_w": 1,
        "filter_height": 1,
        "filter_width": span,
    }
    means = squares.apply("AVERAGE_POOL_2D", **window).apply("RESHAPE", x.shape())
    alpha, bias, beta = (float(site.options[name]) for name in ("alpha", "bias", "beta"))
    return x * (means * (alpha * span) + bias).apply("POW", -beta)


def _may_be_empty(x: Value) -> bool:
    """Whether suppression decides the first size. One that the caller decides is taken to be positive."""
    is_open = (x.sizes or (0,))[0] is None
    return is_open and any(op.name in (BOX_WITH_NMS_LIMIT, SELECT_PROPOSALS) for op in x.builder.needed([x]))


@rewrites("BATCH_MATMUL", "AVERAGE_POOL_2D", "MAX_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", targets=["nnapi"])
def _empty_batch(site: Site) -> Replacement:
    """On no regions at all, XNNPACK fails or gives a wrong shape. So these get a spare one."""
    rank, batched = site[0].tensor.rank, 1
    if not _may_be_empty(site[0]):
        return None
    if site.name == "BATCH_MATMUL":
        batched = 2 if rank > 2 else 1
        if site.options["adj_x"] or site[1].tensor.rank != rank or _may_be_empty(site[1]) != (rank > 2):
            return None
    spare = [1] + [0] * (rank - 1)
    padded = [x.apply("PAD", [[0, width] for width in spare]) for x in site.given[:batched]]
    return site.again([*padded, *site.inputs[batched:]])[0].crop([0] * rank, spare)


@rewrites("LSTM", targets=["nnapi"])
def _overwritten_state(site: Site) -> Replacement:
    """The BASIC kernel writes the new state over the old, which may be a constant or have other readers."""
    if site.options["kernel_type"] != "BASIC" or not all(is_static(x.tensor) for x in site.given):
        return None
    x, hidden, weights, bias, cell = site.given
    hidden, cell = (assign(Value(s.builder, s.builder.add(replace(s.tensor, data=None))), s) for s in (hidden, cell))
    return site.again([x, hidden, weights, bias, cell])
