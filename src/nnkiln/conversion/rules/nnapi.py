"""Builtins that are right as they stand, but that one of LiteRT's paths gets wrong on what NNAPI allows.

A model from a file keeps them, as its author saw them behave. These rules run once, on a graph fresh from NNAPI.
"""

import numpy as np

from nnkiln.conversion.rewriting import Replacement, Site, rewrites
from nnkiln.ops.values import Value


@rewrites("LOCAL_RESPONSE_NORMALIZATION", targets=["nnapi"])
def _local_response_normalization(site: Site) -> Replacement:
    """LiteRT's reference kernel leaves the last channel out of each window."""
    x, radius = site[0], int(site.options["radius"])
    channels = (x.sizes or (None,))[-1]
    if channels is None or radius >= channels:
        return None
    span = 2 * radius + 1
    squares = (x * x).reshape(1, -1, channels, 1).apply("PAD", [[0, 0], [0, 0], [radius, radius], [0, 0]])
    window = {"padding": "VALID", "stride_h": 1, "stride_w": 1, "filter_height": 1, "filter_width": span}
    means = squares.apply("AVERAGE_POOL_2D", **window).apply("RESHAPE", x.shape())
    alpha, bias, beta = (float(site.options[name]) for name in ("alpha", "bias", "beta"))
    return x * (means * (alpha * span) + bias).apply("POW", -beta)


def _may_be_empty(x: Value) -> bool:
    return (x.sizes or (0,))[0] is None


def _with_spare_row(x: Value) -> Value:
    widths = np.zeros((x.tensor.rank, 2), np.int32)
    widths[0, 1] = 1
    return x.apply("PAD", widths)


@rewrites("BATCH_MATMUL", targets=["nnapi"])
def _product_of_nothing(site: Site) -> Replacement:
    """XNNPACK fails on a product without rows, which is what ROI_ALIGN makes of no regions."""
    left, right = site[0], site[1]
    rank, is_batched = left.tensor.rank, right.tensor.rank > 2
    if not _may_be_empty(left) or right.tensor.rank != rank:
        return None
    if site.options["adj_x"] or (is_batched and not _may_be_empty(right)):
        return None
    (product,) = site.again([_with_spare_row(left), _with_spare_row(right) if is_batched else right])
    return product.crop([0] * rank, [1] + [0] * (rank - 1))
