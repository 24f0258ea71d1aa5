"""Builtins that are right as they stand, but that one of LiteRT's paths gets wrong on what NNAPI allows.

A model from a file keeps them, as its author saw them behave. These rules run once, on a graph fresh from NNAPI.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nnkiln import ops
from nnkiln.graph import ModelError
from nnkiln.ops.families.suppression import BOX_WITH_NMS_LIMIT, SELECT_PROPOSALS
from nnkiln.transform.litert.table import ANY, Replacement, Site, assign, rewrites
from nnkiln.transform.values import Value, is_static


@rewrites("LOCAL_RESPONSE_NORMALIZATION", targets=["nnapi"])
def _local_response_normalization(site: Site) -> Replacement:
    """LiteRT's reference kernel leaves the last channel out of each window."""
    x, radius = site[0], int(site.options["radius"])
    channels = (x.sizes or (None,))[-1]
    if channels is not None and radius >= channels:
        return None
    span, spare = 2 * radius + 1, int(_may_be_empty(x))
    rows = (x * x).apply("RESHAPE", x.shape().take([3]) * [0, 0, 1, 0] + [1, -1, 0, 1])
    squares = rows.apply("PAD", [[0, 0], [0, spare], [radius, radius], [0, 0]])
    window: dict[str, Any] = {
        "padding": "VALID",
        "stride_h": 1,
        "stride_w": 1,
        "filter_height": 1,
        "filter_width": span,
    }
    means = squares.apply("AVERAGE_POOL_2D", **window).crop([0] * 4, [0, spare, 0, 0]).apply("RESHAPE", x.shape())
    alpha, bias, beta = (float(site.options[name]) for name in ("alpha", "bias", "beta"))
    return x * (means * (alpha * span) + bias).apply("POW", -beta)


def _may_be_empty(x: Value) -> bool:
    """Whether suppression decides the first size. One that the caller decides is taken to be positive."""
    is_open = x.sizes is None or (x.sizes or (0,))[0] is None
    return is_open and any(op.name in (BOX_WITH_NMS_LIMIT, SELECT_PROPOSALS) for op in x.builder.needed([x]))


def _with_a_spare_region(site: Site, rank: int, positions: Sequence[int]) -> Value:
    """The operator with one more element along the first axis of the inputs at `positions`, which is cut off again."""
    spare, inputs = [1] + [0] * (rank - 1), list(site.inputs)
    for at in positions:
        inputs[at] = site[at].apply("PAD", [[0, width] for width in spare])
    return site.again(inputs)[0].crop([0] * rank, spare)


@rewrites("AVERAGE_POOL_2D", "MAX_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", targets=["nnapi"])
@rewrites("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", targets=["nnapi"])
def _no_images(site: Site) -> Replacement:
    """On no regions at all, XNNPACK fails or gives a wrong shape."""
    return _with_a_spare_region(site, 4, [0]) if _may_be_empty(site[0]) else None


@rewrites("BATCH_MATMUL", targets=["nnapi"])
def _no_matrices(site: Site) -> Replacement:
    """XNNPACK fails on no rows, and on no matrices."""
    rank = site[0].tensor.rank
    if rank == 2:
        return _with_a_spare_region(site, rank, [0]) if _may_be_empty(site[0]) and not site.options["adj_x"] else None
    empty = [at for at in (0, 1) if _may_be_empty(site[at])]
    others_broadcast = all(at in empty or (site[at].sizes or ())[:1] == (1,) for at in (0, 1))
    is_alike = rank == site[1].tensor.rank > 2
    return _with_a_spare_region(site, rank, empty) if empty and others_broadcast and is_alike else None


@rewrites("MIRROR_PAD", targets=["nnapi"])
def _nothing_to_mirror(site: Site) -> Replacement:
    """LiteRT wants an element along each axis, even one that it does not pad."""
    widths = site[1].tensor.value
    if widths is None or widths[0].any() or not _may_be_empty(site[0]):
        return None
    return _with_a_spare_region(site, len(widths), [0])


@rewrites(ANY, targets=["nnapi"])
def _empty_output(site: Site) -> Replacement:
    """LiteRT's `get_tensor` refuses an empty output that its operator sized while running, which CAST never does."""
    if not site.is_last or all(map(is_static, site.outputs)) or not _is_sized_by_data(site):
        return None
    operator = replace(site.operator, outputs=tuple(map(site.builder.add, site.outputs)))
    site.builder.record(operator)
    results = [Value(site.builder, number) for number in operator.outputs]
    return [x if is_static(x.tensor) else x.apply("CAST") for x in results]


def _is_sized_by_data(site: Site) -> bool:
    if site.name in ("IF", "WHILE") or any(map(_may_be_empty, site.given)):
        return True
    try:
        ops.output_shapes(site.node)
    except (ops.ValueNeeded, ModelError):  # the sizes that an error is about are guesses
        return True
    return False


@rewrites("LSTM", targets=["nnapi"])
def _overwritten_state(site: Site) -> Replacement:
    """The BASIC kernel writes the new state over the old, which may be a constant or have other readers."""
    if site.options["kernel_type"] != "BASIC" or not all(is_static(x.tensor) for x in site.given):
        return None
    x, hidden, weights, bias, cell = site.given
    hidden, cell = (assign(Value(s.builder, s.builder.add(replace(s.tensor, data=None))), s) for s in (hidden, cell))
    return site.again([x, hidden, weights, bias, cell])
