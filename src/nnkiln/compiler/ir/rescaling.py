"""Rescaling as an expression. It stays one node, so that each back end can pick its own exact instructions."""

import numpy as np

from nnkiln.compiler.ir.buffers import Buffer
from nnkiln.compiler.ir.expr import Expr, Op, Type, Value, const, make
from nnkiln.compiler.ir.functions import clamp, load, round_half_away, select
from nnkiln.graph import Array
from nnkiln.ops.numerics.rescale import Rescale, Rounding


def rescale(x: Expr, factors: Rescale, channel: Value = 0) -> Expr:
    """`factors.apply` for one element, as an I32. `channel` picks the factor where there are several."""
    channel = const(channel if factors.factors.size > 1 else 0, Type.I32)
    usual = unguarded_rescale(x, factors, channel)
    if factors.rounding is Rounding.FLOAT64:
        return usual
    least, greatest = (np.clip(end, *x.type.limits) for end in factors.safe_inputs)
    if x.within(int(least.max()), int(greatest.min())):
        return usual
    is_safe = (per_channel(least, channel, x.type) <= x) & (x <= per_channel(greatest, channel, x.type))
    return select(is_safe, usual, unguarded_rescale(x, factors.in_float64, channel))


def unguarded_rescale(x: Expr, factors: Rescale, channel: Expr) -> Expr:
    """The RESCALE node. In fixed point it gives any integer where `x` is not among `factors.safe_inputs`."""
    assert x.type.is_integer and channel.within(0, factors.factors.size - 1)
    if x.op is channel.op is Op.CONST:
        return const(Rescale.of(factors.factors[channel.attr], factors.rounding).apply(np.array(x.attr)).item())
    # Rounding the multiplier and the product moves the result by less than this margin.
    reach = max(map(abs, x.bounds)) * float(np.abs(factors.factors).max()) * (1 + 2**-14) + 2
    bounds = (-int(reach), int(reach)) if reach < 2**31 else None
    return make(Op.RESCALE, Type.I32, (x, channel), factors, bounds)


def per_channel(values: Array, channel: Expr, type: Type) -> Expr:
    """`values[channel]`, which is a constant if they are all the same."""
    if (values == values[0]).all():
        return const(values[0], type)
    return load(Buffer.constant(values.astype(type.numpy)), channel)


def expand_rescale(node: Expr) -> Expr:
    """A RESCALE node in plain arithmetic: its definition, and what a back end uses when it knows nothing better."""
    x, channel = node.args
    factors: Rescale = node.attr
    if factors.rounding is Rounding.FLOAT64:
        product = round_half_away(x.cast(Type.F64) * per_channel(factors.factors, channel, Type.F64))
        return (clamp(product, *Type.I32.limits) if node.bounds == Type.I32.limits else product).cast(Type.I32)
    multiplier, shift = factors.fixed_point
    wide_multiplier = per_channel(multiplier, channel, Type.I32).cast(Type.I64)
    if factors.rounding is Rounding.TWICE:
        scaled_up = x.cast(Type.I32) * per_channel(1 << np.maximum(shift, 0), channel, Type.I32)
        high = (scaled_up.cast(Type.I64) * wide_multiplier + (1 << 30) >> 31).cast(Type.I32)
        right = np.maximum(-shift, 0)
        if not right.any():
            return high
        mask = per_channel((1 << right) - 1, channel, Type.I32)
        rounds_up = high & mask > (mask >> 1) + select(high < 0, 1, 0)
        return (high >> per_channel(right, channel, Type.I32)) + rounds_up.cast(Type.I32)
    total_shift = (31 if factors.rounding is Rounding.ONCE else 15) - shift
    product = x.cast(Type.I64) * wide_multiplier + per_channel((1 << total_shift) >> 1, channel, Type.I64)
    return (product >> per_channel(total_shift, channel, Type.I64)).cast(Type.I32)
