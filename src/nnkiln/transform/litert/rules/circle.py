"""Circle's own operators, and the custom one that onert-micro runs. GRU is among the recurrent ones."""

import numpy as np

from nnkiln.graph import DType
from nnkiln.ops.families.circle_attention import CACHES, Attention, context_length, pair_distance
from nnkiln.ops.families.microscaling import BLOCK_SIZE, LEAST_POWER, MX_ROUND, STEPS, block_axis
from nnkiln.ops.families.reshaping import TENSORFLOW_BROADCAST
from nnkiln.transform.litert.table import Site, assign, rewrites
from nnkiln.transform.values import FLOAT, INTEGER, Value


@rewrites(TENSORFLOW_BROADCAST)
def _broadcast_to(site: Site) -> Value:
    return site[0].apply("BROADCAST_TO", site[1], like=site.output)


@rewrites(MX_ROUND)
def _mx_round(site: Site) -> Value:
    site.check()
    axis, sizes = block_axis(site.node), site[0].sizes or ()
    if not (length := sizes[axis]):
        site.node.refuse(f"TFLite can hold MX blocks only along an axis of a fixed size, unlike {site.output}")
    order = [*range(axis), *range(axis + 1, len(sizes)), axis]
    lines, spare = site[0].transpose(*order), -length % BLOCK_SIZE
    x = lines.reshape(-1, length)
    x = (x.apply("PAD", [[0, 0], [0, spare]]) if spare else x).reshape(-1, BLOCK_SIZE)
    bits = abs(x).reduce("REDUCE_MAX", 1, keep=True).apply("BITCAST", like=INTEGER)
    power = (bits.apply("FLOOR_DIV", 1 << 23) * (1 << 23)).apply("BITCAST", like=FLOAT)
    per_power, most = STEPS[site.options["type"]]
    step = power.maximum(LEAST_POWER) * (1 / per_power)
    steps = abs(x) / step

    def to_multiples(spacing: int) -> Value:
        """ROUND takes ties to even, and adding a half first would round twice."""
        whole = (steps / spacing).apply("FLOOR")
        return whole.where((steps / spacing - whole).compare("LESS", 0.5), whole + 1) * spacing

    rounded = to_multiples(1)
    for spacing in (2, 4) if site.options["type"] is DType.MXFP4 else ():
        rounded = rounded.where(steps.compare("LESS", 2 * spacing), to_multiples(spacing))
    y = (rounded.minimum(most) * step * x.apply("SIGN")).reshape(-1, length + spare).crop((0, 0), (0, spare))
    return y.apply("RESHAPE", lines.shape()).transpose(*map(order.index, range(len(order))))


def _real_parameter(parameter: Value) -> Value:
    """Quantised, gamma and beta may be of types that DEQUANTIZE does not take."""
    quantization = parameter.tensor.quantization
    if quantization is None or parameter.dtype.is_float:
        return parameter
    return (parameter.cast(DType.FLOAT32).reshape(-1) - quantization.zero_points) * quantization.scales


@rewrites("INSTANCE_NORM", "RMS_NORM")
def _normalization(site: Site) -> Value:
    site.check()
    x, axes, along = site[0].real(), [-1], [-1]
    if site.name == "INSTANCE_NORM":
        axes, along = ([1, 2], [-1]) if x.tensor.rank == 4 else ([2], [-1, 1])
        x -= x.reduce("MEAN", *axes, keep=True)
    gamma, *beta = (_real_parameter(parameter).reshape(*along) for parameter in site.given[1:])
    normal = x * ((x * x).reduce("MEAN", *axes, keep=True) + site.options["epsilon"]).apply("RSQRT")
    y, activation = sum(beta, normal * gamma), site.options["fused_activation_function"]
    return (y if activation == "NONE" else y.apply(activation)).quantized(site.output)


def _rotated(site: Site, x: Value, sines: Value, cosines: Value) -> Value:
    width = x.tensor.shape[-1]
    pairs = np.arange(width).reshape(-1, 2, pair_distance(site.node, width))
    signs = np.broadcast_to([[-1], [1]], pairs.shape).reshape(-1)
    return x * cosines + x.take(pairs[:, ::-1].reshape(-1), axis=x.tensor.rank - 1) * (sines * signs)


@rewrites("ROPE")
def _rope(site: Site) -> Value:
    site.check()
    return _rotated(site, site[0], site[1], site[2])


@rewrites("ATTENTION")
def _attention(site: Site) -> Value:
    site.check()
    token, context = site[Attention.TOKEN], context_length(site.node)
    _, positions, heads, depth = site[Attention.KEYS].tensor.shape
    sines, cosines = (site[at].reshape(-1) for at in (Attention.SINES, Attention.COSINES))

    def projected(x: Value, weights: Attention) -> Value:
        return x.apply("FULLY_CONNECTED", site[weights], None)

    query, key, value = (
        projected(token, weights).reshape(heads, depth)
        for weights in (Attention.QUERY_WEIGHTS, Attention.KEY_WEIGHTS, Attention.VALUE_WEIGHTS)
    )
    start, caches = site[Attention.POSITION].cast(DType.INT32).reshape(1) * [0, 1, 0, 0], []
    for at, newest in zip(CACHES, (_rotated(site, key, sines, cosines), value), strict=True):
        cache = site[at].apply("DYNAMIC_UPDATE_SLICE", newest.reshape(1, 1, heads, depth), start)
        if site[at].tensor.is_variable:
            assign(site[at], cache)
        seen = cache.reshape(positions, heads, depth).crop((0, 0, 0), (positions - context, 0, 0))
        caches.append(seen.transpose(1, 0, 2))
    mask = site[Attention.MASK].reshape(-1).take(np.arange(context))
    query = _rotated(site, query, sines, cosines).reshape(heads, 1, depth)
    shares = (query.apply("BATCH_MATMUL", caches[0], adj_y=True) * depth**-0.5 + mask).apply("SOFTMAX", beta=1.0)
    return projected(shares.apply("BATCH_MATMUL", caches[1]), Attention.OUTPUT_WEIGHTS).reshape(*token.tensor.shape)
