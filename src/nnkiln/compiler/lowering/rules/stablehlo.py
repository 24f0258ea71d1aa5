"""The StableHLO operators that are no formula. Only scatter, whose updates may meet, needs more than maps."""

import operator
from collections.abc import Callable
from contextlib import ExitStack

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, Type, Value, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.movement import only_element
from nnkiln.compiler.lowering.symbolic import Symbolic
from nnkiln.ops import Node
from nnkiln.ops.families.stablehlo_arithmetic import combine
from nnkiln.ops.families.stablehlo_indexing import Windows, last_starts, scatter_function
from nnkiln.ops.families.stablehlo_random import block_count, block_size, random_block
from nnkiln.ops.families.stablehlo_windows import padded_shape, spreads, sweeps, window_function

_REDUCTIONS: dict[str, tuple[Op, Callable[[Expr, Expr], Expr]]] = {
    "ADD": (Op.ADD, operator.add),
    "MUL": (Op.MUL, operator.mul),
    "MAXIMUM": (Op.MAX, ir.maximum),
    "MINIMUM": (Op.MIN, ir.minimum),
}


@lowers("STABLEHLO_GATHER")
def _gather(node: Node, lowering: Lowering) -> None:
    operand, indices, windows = lowering.input(0), lowering.input(1), Windows.of(node)

    def element(*at: Expr) -> Expr:
        places = zip(windows.locate(indices, at), last_starts(node), strict=True)
        return operand[
            [i if start is None else ir.clamp(start, 0, last).cast(Type.I32) + i for (start, i), last in places]
        ]

    lowering.map(lowering.output(), element)


@lowers("STABLEHLO_SCATTER")
def _scatter(node: Node, lowering: Lowering) -> None:
    output, updates, name = (
        lowering.copy(lowering.output(), lowering.input(0)),
        lowering.input(2),
        scatter_function(node),
    )
    if not updates.size:
        return
    with lowering.routine() as routine, ExitStack() as nest:
        at = [nest.enter_context(routine.loop(size)) for size in updates.shape]
        inside, point = ir.const(True), []
        for (start, offset), extent in zip(Windows.of(node).locate(lowering.input(1), at), output.shape, strict=True):
            index = ir.const(offset).cast(Type.I64) + (0 if start is None else start.cast(Type.I64))
            inside &= (index >= 0) & (index < extent)
            point.append(ir.clamp(index, 0, extent - 1).cast(Type.I32))
        with routine.when(inside):
            value = combine(Symbolic(node, lowering), name, output[point], updates[at]) if name else updates[at]
            routine.store(output, point, value)


def _padded(node: Node, lowering: Lowering) -> View:
    source, axes = lowering.input(0), spreads(node)
    for number, axis in enumerate(axes):
        source = source.sliced(number, axis.first, axis.count)
    if source.shape == padded_shape(node):
        return source
    fill = only_element(node, lowering, 1)
    padded = target = lowering.compute(source.dtype, padded_shape(node), lambda *_: fill)
    for number, axis in enumerate(axes):
        target = target.sliced(number, axis.start, axis.count, axis.step)
    lowering.copy(target, source)
    return padded


@lowers("STABLEHLO_PAD")
def _pad(node: Node, lowering: Lowering) -> None:
    lowering.bind(_padded(node, lowering))


@lowers("REDUCE_WINDOW", "STABLEHLO_REDUCE_WINDOW")
def _reduce_window(node: Node, lowering: Lowering) -> None:
    source, axes, function = _padded(node, lowering), sweeps(node), window_function(node)
    type = source.type
    if type is Type.BOOL or function in ("ALL", "ANY"):
        type, function = Type.BOOL, "MAXIMUM" if function in ("ADD", "MAXIMUM", "ANY") else "MINIMUM"
    reduction, join = _REDUCTIONS[function]
    initial = only_element(node, lowering, 1).cast(type)

    def element(*at: Expr) -> Value:
        def tap(*taps: Expr) -> Expr:
            return source[[i * a.stride + t * a.dilation for i, t, a in zip(at, taps, axes, strict=True)]].cast(type)

        return join(ir.reduce(reduction, [axis.taps for axis in axes], tap), initial).cast(source.type)

    lowering.map(lowering.output(), element)


@lowers("STABLEHLO_RNG_BIT_GENERATOR")
def _random_bits(node: Node, lowering: Lowering) -> None:
    state, bits, size = lowering.input(0), lowering.output(1, [node.outputs[1].size]), block_size(node)

    def element(index: Expr) -> Expr:
        chosen, *others = random_block(node, [state[i] for i in range(state.size)], (index // size).cast(Type.I64))
        for place, other in enumerate(others, 1):
            chosen = ir.select((index % size).equals(place), other, chosen)
        return ir.const(chosen).cast(bits.type)

    lowering.map(bits, element)
    lowering.map(lowering.output(0), lambda i: ir.select(i.equals(1), state[i] + block_count(node), state[i]))
