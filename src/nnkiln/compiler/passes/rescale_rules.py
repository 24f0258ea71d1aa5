"""A FLOAT64 rescale as (x·M + A) >> S in integers, proved at compile time.

Both the rescale and the rule never fall as x grows. So if they agree, once clamped, on either side of each x at which
the rescale steps up, they agree everywhere. Where no such rule is found, float64 is emulated.
"""

import math

import numpy as np

from nnkiln.compiler.ir import Expr, Op, Type, per_channel
from nnkiln.compiler.ir.expr import Bounds
from nnkiln.compiler.ir.rewrite import substitute, walk
from nnkiln.compiler.passes.integer_rescale import integer_rescale
from nnkiln.ops.numerics.rescale import Rescale, Rounding

_MOST_STEPS = 1 << 12  # with more, 31 bits of multiplier hardly ever hit them all


def without_doubles(value: Expr) -> Expr:
    while found := [node for node in walk(value) if node.op is Op.RESCALE and node.attr.rounding is Rounding.FLOAT64]:
        node = found[0]
        by_rule = _by_rule(node, _clamped_to(node, value))
        value = substitute(value, {node: integer_rescale(node) if by_rule is None else by_rule})
    return value


def _clamped_to(node: Expr, root: Expr) -> Bounds:
    """The range outside which `root` does not tell the values of `node` apart."""
    least, greatest = node.bounds
    while len(users := [user for user in walk(root) if node in user.args]) == 1:
        node = users[0]
        if node.op not in (Op.MIN, Op.MAX) or node.args[1].op is not Op.CONST:
            break
        limit = min(max(node.args[1].attr, least), greatest)
        least, greatest = (limit, greatest) if node.op is Op.MAX else (least, limit)
    return least, greatest


def _by_rule(node: Expr, outputs: Bounds) -> Expr | None:
    x, channel = node.args
    if not x.within(*Type.I32.limits) or node.bounds == Type.I32.limits or outputs[1] - outputs[0] > _MOST_STEPS:
        return None
    rules = [find_rule(factor, x.bounds, outputs) for factor in node.attr.factors.tolist()]
    if None in rules:
        return None
    multipliers, addends, shifts = np.array(rules, np.int64).T
    total = x.cast(Type.I64) * per_channel(multipliers, channel, Type.I32).cast(Type.I64)
    total += per_channel(addends, channel, Type.I64)
    if shifts.min() >= 32:
        return (total >> 32).cast(Type.I32) >> per_channel(shifts - 32, channel, Type.I32)
    return (total >> per_channel(shifts, channel, Type.I64)).cast(Type.I32)


def find_rule(factor: float, inputs: Bounds, outputs: Bounds) -> tuple[int, int, int] | None:
    """M, A and S that are right for all `inputs`, with the result clamped to `outputs`."""
    if not 2**-60 < factor < 2**29:
        return None
    shift = min(31 - math.frexp(factor)[1], 61)
    crossings = np.clip((np.arange(outputs[0], outputs[1]) + 0.5) / factor, *inputs).astype(np.int64)
    points = np.clip(np.append(crossings[:, None] + np.arange(-2, 3), inputs), *inputs)
    wanted = np.clip(Rescale.of(factor, Rounding.FLOAT64).apply(points).astype(np.int64), *outputs)
    if int(np.abs(wanted).max()) << shift >= 1 << 62:
        return None
    nearest = round(math.ldexp(factor, shift))
    for multiplier in (nearest, nearest + 1, nearest - 1):
        needed = ((wanted << shift) - points * multiplier)[wanted > outputs[0]]
        addend = max(int(needed.max(initial=0)), 0)
        fits = 0 <= multiplier < 1 << 31 and addend < 1 << shift
        if fits and np.array_equal(np.clip(points * multiplier + addend >> shift, *outputs), wanted):
            return multiplier, addend, shift
    return None
