"""Philox gives any block of its stream from that block's number, so random tensors are Maps like any other."""

import math

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, Type, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.movement import count_up_to
from nnkiln.compiler.lowering.numerics import transcendental
from nnkiln.compiler.lowering.numerics.double_exp import double_exp
from nnkiln.graph import DType
from nnkiln.ops import Node
from nnkiln.ops.families.sampling import (
    LEAST_UNIFORM,
    blocks_per_run,
    float32_steps,
    float64_steps,
    generator_at_start,
)
from nnkiln.ops.numerics.hashes import philox


def _draw(node: Node, lowering: Lowering, pairs: int) -> View:
    """The next 32-bit numbers, as [`pairs` or one more, 2]."""
    generator, blocks = lowering.memory(generator_at_start(node)), -(-pairs // 2)

    def number(block: Expr, place: Expr) -> Expr:
        a, b, c, d = philox(generator[0] + block.cast(Type.I64), generator[1], generator[2])
        return ir.select(place < 2, ir.select(place < 1, a, b), ir.select(place < 3, c, d)).cast(Type.I32)

    numbers = lowering.compute(DType.INT32, (blocks, 4), number)
    lowering.map(generator.at(0, 0), lambda: generator[0] + blocks_per_run(node))
    return lowering.reshape(numbers, (2 * blocks, 2))


@lowers("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def _random(node: Node, lowering: Lowering) -> None:
    numbers = _draw(node, lowering, -(-node.output.size // 2))

    def uniform(pair: Expr, side: ir.Value) -> Expr:
        steps: Expr = float32_steps(numbers[pair, side])
        return steps.cast(Type.F32) * 2.0**-23

    def normal(pair: Expr, side: Expr) -> Expr:
        radius = ir.sqrt(transcendental.log(ir.maximum(uniform(pair, 0), LEAST_UNIFORM)) * -2)
        angle = uniform(pair, 1) * (2 * math.pi)
        return ir.select(side < 1, transcendental.sin(angle), transcendental.cos(angle)) * radius

    values = lowering.compute(DType.FLOAT32, numbers.shape, uniform if node.name == "RANDOM_UNIFORM" else normal)
    lowering.bind(lowering.reshape(values, [values.size]).sliced(0, 0, node.output.size))


@lowers("MULTINOMIAL")
def _multinomial(node: Node, lowering: Lowering) -> None:
    logits, output, numbers = lowering.input(0), lowering.output(), _draw(node, lowering, node.output.size)
    if not output.size:
        return
    rows, classes = logits.shape

    def finite(row: Expr, column: Expr) -> Expr:
        return ir.select(abs(logits[row, column]) < math.inf, logits[row, column], -math.inf)

    def weight(row: Expr, column: Expr) -> Expr:
        greatest = ir.maximum(ir.reduce(Op.MAX, [classes], lambda other: finite(row, other)), np.finfo(np.float32).min)
        return double_exp(finite(row, column).cast(Type.F64) - greatest.cast(Type.F64))

    weights = lowering.compute(DType.FLOAT64, logits.shape, weight)
    totals = lowering.temporary(DType.FLOAT64, logits.shape)
    with lowering.routine() as routine, routine.loop(rows) as row:
        total = routine.local(ir.const(0, Type.F64))
        with routine.loop(classes) as column:
            routine.assign(total, total + weights[row, column])
            routine.store(totals, [row, column], total)

    def sample(row: Expr, column: Expr) -> Expr:
        high, low = (numbers[ir.ravel([row, column], output.shape), side].cast(Type.I64) for side in range(2))
        target = float64_steps(high, low & 0xFFFFFFFF).cast(Type.F64) * 2.0**-52 * totals[row, classes - 1]
        return count_up_to(target, lambda index: totals[row, index], classes).cast(output.type)

    lowering.map(output, sample)
